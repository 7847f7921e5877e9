"""The KL that rounding only the head adds, at each --head-bits. The rest of the model runs in transformers, in float.

uv run scripts/bench_head.py MODEL TEXT... [--calib FILE]

Each text gives two windows of 512 tokens. The head is rotated and rounded by GPTQ, on 4,096 tokens of built-in text and
as many of --calib.
"""

from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.data.sequences import shuffled_passages
from qnn_llama.evaluation.quality.metrics import kl_divergence
from qnn_llama.model.quantized import Matrix
from qnn_llama.quantizers.calibration.mixing import OwnData
from qnn_llama.quantizers.recipes.recipe import matrix_bytes
from qnn_llama.quantizers.rounding import gptq
from qnn_llama.quantizers.rounding.correction import HEAD_DOUBT, InputStatistics
from qnn_llama.quantizers.rounding.mixed import round_mixed, wide_rows
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from qnn_llama.text.tokenizer import Tokenizer

TOKENS, WINDOW = 4096, 512


@torch.no_grad()
def main(model: str, texts: list[Path], calib: Path | None = None) -> None:
    source, body = (
        open_checkpoint(model),
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model,
    )
    config, tokenizer = source.config, Tokenizer(source.tokenizer)
    rotated = TransformedModel(source, {"peak": torch.ones(config.hidden_size)})
    body.norm.weight.fill_(1)  # it is folded into the head

    def inputs(passages: list) -> torch.Tensor:
        return torch.cat(
            [rotated.rotation(body(torch.tensor([ids])).last_hidden_state[0]) for ids in passages]
        )

    passages = shuffled_passages(config, tokenizer, built_in_calibration(), TOKENS)
    passages += OwnData.read([calib]).split(config, tokenizer, TOKENS)[0] if calib else []
    head, hidden, seen = (
        rotated.head(slice(None)),
        inputs(passages),
        InputStatistics(HEAD_DOUBT, blocked=True),
    )
    for rows in hidden.split(WINDOW):
        seen.add(rows, None)

    def rounded(weight: torch.Tensor, format: str) -> Matrix:
        return gptq.quantize(weight, format, seen.curvature)

    heads = {format: rounded(head, format) for format in ("int8", "int4_block32")}
    heads["mixed"] = round_mixed(head, wide_rows([head], hidden[:: len(hidden) // 1024]), rounded)
    for text in texts:
        ids = tokenizer.encode(text.read_text("utf-8")[: 32 * WINDOW])
        rows = inputs([ids[:WINDOW], ids[WINDOW : 2 * WINDOW]])
        for format, matrix in heads.items():
            kl = kl_divergence(rows @ head.T, rows @ torch.from_numpy(matrix.real()).T).mean()
            print(f"{text.name}, {format}, {matrix_bytes(head.shape, format) / 1e6:.1f} MB: KL {kl:.4f}")


if __name__ == "__main__":
    typer.run(main)
