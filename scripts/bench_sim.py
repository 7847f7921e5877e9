"""Decoding speed of the sim engine beside transformers on this CPU, in one process and on the same tokens.

uv run scripts/bench_sim.py BUNDLE
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import qnn_llama
from qnn_llama.bundle import Bundle

PROMPT, FOLLOWING = list(range(100, 164)), list(range(200, 264))


def tokens_per_second(feed: Callable[[list[int]], object]) -> float:
    feed(PROMPT)
    times = []
    for token in FOLLOWING:
        started = time.perf_counter()
        feed([token])
        times.append(time.perf_counter() - started)
    return 1 / statistics.median(times)


@torch.inference_mode()
def transformers_speed(checkpoint: str, dtype: torch.dtype) -> float:
    model, cache = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype), DynamicCache()
    return tokens_per_second(lambda ids: model(torch.tensor([ids]), past_key_values=cache))


def main(bundle: str) -> None:
    checkpoint = Bundle(bundle).manifest.source.name
    for dtype in (torch.float32, torch.bfloat16):
        print(f"transformers, {dtype}: {transformers_speed(checkpoint, dtype):.1f} tokens/s")
    for updater in ("smart_mask", "shift_pointer"):
        with qnn_llama.load(bundle, "sim", updater) as model:
            print(f"sim, {updater}: {tokens_per_second(model.session().feed):.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
