"""The KL of llama.cpp's Q4_0 rule on a model's layers, with nothing else quantized. All of it runs in transformers.

uv run scripts/bench_q4_0.py HuggingFaceTB/SmolLM2-135M-Instruct wiki.test.raw

The text is the same as that of `eval --text`, for a tokenizer that adds no BOS: 8 windows of 512 tokens.
"""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from qnn_llama.evaluation.quality.metrics import compare

WINDOWS, WINDOW = 8, 512


def as_q4_0(weight: torch.Tensor) -> torch.Tensor:
    """In each block of 32, the value of largest magnitude becomes the code -8."""
    blocks = weight.view(-1, 32)
    steps = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    return ((blocks / steps).nan_to_num().round().clamp(-8, 7) * steps).view_as(weight)


@torch.no_grad()
def main(name: str, text: Path) -> None:
    ids = AutoTokenizer.from_pretrained(name).encode(text.read_text("utf-8")[: 32 * WINDOWS * WINDOW])
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, 1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = [model(window).logits[0] for window in windows]
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(as_q4_0(module.weight))
    pairs = zip(windows, expected, strict=True)
    print(compare((window[0].tolist(), logits, model(window).logits[0]) for window, logits in pairs))


if __name__ == "__main__":
    typer.run(main)
