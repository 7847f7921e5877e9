"""The KL of a GGUF's weights from the model that it was made of, with all else in float.

uv run scripts/bench_gguf.py ibm-granite/granite-4.0-350m Q4_K_M.gguf wiki.test.raw

The text is the same as that of `eval --text`, for a tokenizer that adds no BOS: 8 windows of 512 tokens.
"""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import qnn_llama
from qnn_llama.evaluation.quality.metrics import compare

WINDOWS, WINDOW = 8, 512


@torch.no_grad()
def main(name: str, gguf: Path, text: Path) -> None:
    ids = AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8")[: 32 * WINDOWS * WINDOW])
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with qnn_llama.load(gguf, "float") as rounded:
        ours = (torch.from_numpy(rounded.logits(window)) for window in windows.tolist())
        theirs = (original(window[None]).logits[0] for window in windows)
        print(compare(zip(windows.tolist(), theirs, ours, strict=True)))


if __name__ == "__main__":
    typer.run(main)
