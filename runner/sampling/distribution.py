"""Draws a token from a row of scores. The native runtime follows the same rules, in this order.

1. If the largest score isn't finite, the draw fails.
2. At temperature 0 the token is the id of the largest score, the lowest such id on a tie.
3. top_k, unless 0: keep the k largest scores, lower ids first on a tie.
4. Each kept id weighs w = exp((score - largest score) / temperature), all in float64.
5. top_p, if below 1: add up the weights from the largest down, until the sum reaches top_p times their
   total. Keep every id that weighs at least as much as the last one added, so ties stay together.
6. min_p: keep the ids with w >= min_p (the largest w is 1).
7. Add up the kept weights in id order, in float64. The token is the first id at which the sum exceeds
   uniform(seed, position) times their total. If rounding leaves none, it is the last id with a weight above 0.

So a token depends on nothing but its scores, the seed and its position, and verifying drafts gives token for token
what plain decoding gives, at any temperature.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qnn_llama.errors import EngineError
from qnn_llama.model.steps import Floats

_UINT64 = 2**64 - 1
_BLOCK = 512

Weights = NDArray[np.float64]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0


def uniform(seed: int, position: int) -> float:
    """Output number `position` (from 0) of splitmix64 seeded with `seed`, as its top 53 bits over 2**53."""
    z = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _UINT64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _UINT64
    return ((z ^ (z >> 31)) >> 11) / 2**53


def draw(scores: Floats, sampling: Sampling, position: int) -> int:
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        raise EngineError("The model's logits aren't finite numbers. Check it with `qnn-llama verify`.")
    if sampling.temperature == 0:
        return best
    ids = top_k(scores, sampling.top_k) if 0 < sampling.top_k < len(scores) else None
    weights = (scores if ids is None else scores[ids]).astype(np.float64)
    weights -= float(scores[best])
    with np.errstate(over="ignore"):
        weights /= sampling.temperature
    np.exp(weights, out=weights)
    lightest = max(sampling.min_p, _nucleus_edge(weights, sampling.top_p) if sampling.top_p < 1 else 0)
    if lightest > 0:
        weights *= weights >= lightest
    index = _invert_cdf(weights, uniform(sampling.seed, position))
    return index if ids is None else int(ids[index])


def top_k(scores: Floats, k: int) -> NDArray[np.intp]:
    """The kept ids, in order."""
    # k groups of ids each hold a score of at least `floor`, which rules out nearly all ids in one pass.
    groups = min(max(4 * k, _BLOCK), len(scores))
    maxima = scores[: len(scores) // groups * groups].reshape(-1, groups).max(axis=0)
    floor = np.partition(maxima, -k)[-k]
    ids = np.flatnonzero(scores >= floor)
    return np.sort(ids[np.argsort(-scores[ids], kind="stable")[:k]])


def _nucleus_edge(weights: Weights, top_p: float) -> float:
    """The smallest weight that top-p keeps. Only a few weights around it are sorted."""
    needed = top_p * weights.sum()
    near = weights[np.flatnonzero(weights >= 1e-3)]
    if len(near) > 4 * _BLOCK or near.sum() < needed:
        # A flat distribution. A float's leading bits order it, so they serve as a histogram's bins.
        bins = (np.float64(1).view(np.int64) - weights.view(np.int64)) >> 47
        sums = np.bincount(bins, weights).cumsum()
        edge = _first_above(sums, np.nextafter(needed, -1))
        near, needed = weights[bins == edge], needed - (sums[edge - 1] if edge else 0)
    near = np.sort(near)[::-1]
    return float(near[min(int(near.cumsum().searchsorted(needed)), len(near) - 1)])


def _invert_cdf(weights: Weights, share: float) -> int:
    """Finds the block first, because a running sum over a whole vocabulary takes ten times a plain one."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum()
    target = share * blocks[-1]
    block = _first_above(blocks, target)
    within = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum()
    return block * _BLOCK + _first_above(within, target - (blocks[block - 1] if block else 0))


def _first_above(sums: Weights, target: float) -> int:
    return int(min(sums.searchsorted(target, side="right"), sums.searchsorted(sums[-1])))


def likeliest(scores: Floats, count: int) -> list[int]:
    """The ids of the `count` largest scores, best first."""
    ids = top_k(scores, min(count, len(scores)))
    return ids[np.argsort(-scores[ids], kind="stable")].tolist()
