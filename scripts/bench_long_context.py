"""An engine against float at the far end of a long context: KL on its last positions, and facts from early in it.

uv run scripts/bench_long_context.py BUNDLE wiki.test.raw [--engine cpu]

The text fills the bundle's longest context. Ten codes are planted in its first half, and asked for after it.
"""

import json
import random
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import typer

import qnn_llama
from qnn_llama.evaluation.quality.metrics import compare
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.runner.session.model import HostModel

DOORS = ("cellar", "garage", "attic", "office", "garden", "kitchen", "library", "stable", "chapel", "studio")
SCORED, QUESTION_ROOM = 512, 32


def planted(model: HostModel, text: str, codes: dict[str, int]) -> list[int]:
    tokenizer, length = model.tokenizer, model.plan.shapes[-1].context - QUESTION_ROOM
    ids = tokenizer.encode(text[: 8 * length])[:length]
    for number, (door, code) in reversed(list(enumerate(codes.items(), 1))):
        at = number * length // (2 * len(codes))
        ids[at:at] = tokenizer.encode_rendered(f"\nThe secret code of the {door} door is {code}.\n")
    return ids[:length]


def run(model: HostModel, ids: list[int], codes: dict[str, int]) -> tuple[torch.Tensor, list[str]]:
    """The last positions' logits, and the doors whose code greedy decoding gives."""
    with closing(CachedSequence(model.engine, model.policy)) as sequence:
        logits, recalled = np.concatenate([*sequence.prefill(ids, read=SCORED)]), []
        for door, code in codes.items():
            opening = f"\nThe secret code of the {door} door is"
            asked, whole = (model.tokenizer.encode_rendered(opening + end) for end in ("", f" {code}"))
            rows = np.concatenate([*sequence.prefill(ids + whole[:-1], read=len(whole) - len(asked))])
            recalled += [door] * (rows.argmax(1).tolist() == whole[len(asked) :])
    return torch.from_numpy(logits), recalled


def main(bundle: str, text: Path, engine: str = "sim") -> None:
    codes, results = (
        dict(zip(DOORS, random.Random(0).sample(range(10_000, 100_000), len(DOORS)), strict=True)),
        {},
    )
    for name in ("float", engine):
        with qnn_llama.load(bundle, name) as model:
            results[name] = run(model, ids := planted(model, text.read_text("utf-8"), codes), codes)
        print(
            f"{name} recalls {len(results[name][1])} of {len(codes)}: {', '.join(results[name][1])}",
            flush=True,
        )
    print(json.dumps(asdict(compare([(ids[-SCORED:], results["float"][0], results[engine][0])]))))


if __name__ == "__main__":
    typer.run(main)
