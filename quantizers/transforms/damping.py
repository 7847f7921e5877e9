"""Keeps the first token's spike from using up the 16 bits of the residual stream.

In many models one MLP gives a sequence's first token activations hundreds of times the others', and they stay
until the last layer. A tensor has one quantization scale, so the other tokens are left with few bits. But every
block reads the stream through an RMS norm, which ignores a token's scale. So from that layer on, the graphs can
carry the first token at a fraction of its size, and compute the same function.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.positions import FIRST_TOKEN_GAIN
from qnn_llama.model.quantized import Encoding, Range

# Of the first token's largest value to the other tokens'. Below this they keep 9 bits or more, and rounding them
# costs less than 8-bit weights do, so the graphs are spared two more ops in each layer.
WORTHWHILE_SPIKE = 64.0


def choose_damping(config: ModelConfig, ranges: Mapping[str, Range]) -> int | None:
    """The layer in whose MLP the damping starts, if there should be any."""
    if (
        config.output_norms or config.limits or "down_proj" in config.biased
    ):  # these would undo the gain, or escape it
        return None
    outputs = [ranges[f"layers.{index}.output"] for index in range(len(config.layers))]
    spikes = [max(map(abs, seen.first)) / max(1e-12, *map(abs, seen.later)) for seen in outputs]
    if max(spikes) < WORTHWHILE_SPIKE:
        return None
    return next(index for index, spike in enumerate(spikes) if spike * FIRST_TOKEN_GAIN > 1)


def damped_ranges(config: ModelConfig, ranges: Mapping[str, Range], start: int | None) -> dict[str, Range]:
    """Those of the damped graphs, from those that calibration saw without damping."""

    def damped(quantity: str) -> Range:
        low, high = ranges[quantity].first
        return replace(ranges[quantity], first=(low * FIRST_TOKEN_GAIN, high * FIRST_TOKEN_GAIN))

    result = dict(ranges)
    for index in () if start is None else range(start, len(config.layers)):
        at, starts_here = f"layers.{index}", index == start
        for kind in ("up", "middle" if starts_here else "attn_out"):
            result[f"{at}.damped_{kind}"] = damped(f"{at}.{kind}")
        for kind in ("gated", "mlp_out", "output", *(() if starts_here else ("middle",))):
            result[f"{at}.{kind}"] = damped(f"{at}.{kind}")
    return result


def damping_of(encodings: Mapping[str, Encoding]) -> int | None:
    """The layer that `choose_damping` chose for the model with these encodings."""
    matches = (re.match(r"layers\.(\d+)\.damped_middle@", name) for name in encodings)
    return next((int(match[1]) for match in matches if match), None)
