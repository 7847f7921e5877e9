"""The cos and sin tables of rotary position encodings, which the host feeds to the graphs.

Angles are float32 on purpose: models were trained with that rounding, which shows at late positions.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from qnn_llama.model.config import Rope
from qnn_llama.model.steps import Floats


def rope_tables(rope: Rope, positions: ArrayLike, long: bool = False) -> tuple[Floats, Floats]:
    """cos and sin, each [len(positions), rope.dim // 2]. `long` picks LongRoPE's long factors."""
    angles = np.asarray(positions, np.float32)[:, None] * frequencies(rope, long)
    gain = np.float32(rope.attention_factor)
    return np.cos(angles) * gain, np.sin(angles) * gain


def query_gains(rope: Rope, positions: ArrayLike) -> Floats:
    """[len(positions), 1]: sharpens attention beyond the trained length, and is exactly 1 within it."""
    spans = np.asarray(positions)[:, None] // rope.original_max_position_embeddings
    return np.asarray(1 + rope.query_growth * np.log1p(spans), np.float32)


@lru_cache(maxsize=32)
def frequencies(rope: Rope, long: bool) -> Floats:
    """Radians per position for each pair of channels."""
    exponents = np.arange(0, rope.dim, 2, dtype=np.float32) / rope.dim
    # Rounded once from float64, so that the result doesn't depend on the host's vector instructions.
    periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    plain = np.reciprocal(periods)
    match rope.kind:
        case "default":
            return plain
        case "linear":
            return np.divide(plain, rope.factor, dtype=np.float32)
        case "proportional":
            turns = np.arange(len(plain)) < rope.turning_pairs
            return np.where(turns, plain / rope.factor, 0).astype(np.float32)
        case "llama3":
            return _llama3(rope, plain)
        case "yarn":
            kept = 1 - _yarn_ramp(rope)
            return np.asarray(1 / (rope.factor * periods) * (1 - kept) + plain * kept, np.float32)
        case "longrope":
            return 1 / (np.array(rope.long_factor if long else rope.short_factor, np.float32) * periods)


def _llama3(rope: Rope, plain: Floats) -> Floats:
    """Channels that turned often within the trained context keep their speed; slow ones are stretched."""
    turns = rope.original_max_position_embeddings / (2 * math.pi / plain)
    kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    return np.asarray((1 - kept) * plain / rope.factor + kept * plain, np.float32)


def _yarn_ramp(rope: Rope) -> Floats:
    """0 for channels that keep their speed, rising to 1 for those that are stretched in full."""

    def channel_that_turns(times: float) -> float:
        period = rope.original_max_position_embeddings / (times * 2 * math.pi)
        return rope.dim * math.log(period) / (2 * math.log(rope.theta))

    first, last = channel_that_turns(rope.beta_fast), channel_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return np.clip((np.arange(rope.dim // 2, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
