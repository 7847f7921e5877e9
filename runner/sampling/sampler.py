"""Turns a row of logits into a token. The agent on the device follows the same rules, in this order.

1. x is the row's float32 logits for the ids below Pick.vocabulary.
2. Repetition penalty r, as float32: take the last PENALTY_TOKENS tokens of Pick.recent followed by the
   row's lineage. For each distinct id among them (and below the vocabulary), x becomes x / r if x > 0,
   otherwise x * r, in float32.
3. Ids whose bit in Pick.allowed is clear get x = -inf. If the largest x isn't finite, the step fails.
4. At temperature 0 the token is the id of the largest x, the lowest such id on a tie. With Pick.branch_only
   so it is for a refuted row: one whose parent was picked before it, and is refuted or got another token.
5. top_k, unless 0: keep the k largest x, lower ids first on a tie.
6. Each kept id weighs w = exp((x - largest x) / temperature), all in float64.
7. top_p, if below 1: add up the weights from the largest down, until the sum reaches top_p times their
   total. Keep every id that weighs at least as much as the last one added, so ties stay together.
8. min_p: keep the ids with w >= min_p (the largest w is 1).
9. Add up the kept weights in id order, in float64. The token is the first id at which the sum exceeds
   draw(seed, position) times their total, where position = view.length + len(lineage) is the position
   that the token will take. If rounding leaves none, it is the last id with a weight above 0.

A session that has a logit bias, or a frequency or presence penalty, asks for logits and picks for itself. Before
rule 2 it adds each id's bias, as float32. After rule 2 it subtracts, from each id that the reply has said n > 0
times, float32(n * frequency_penalty + presence_penalty).

So a token depends on nothing but its logits, the Pick, the tokens before it and its position, and
verifying a draft gives token for token what plain decoding gives, at any temperature.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from qnn_llama.errors import EngineError
from qnn_llama.model.steps import Floats, Pick, Sampling, Step

PENALTY_TOKENS = 64
_UINT64 = 2**64 - 1
_BLOCK = 512
_GREEDY = Sampling()

Weights = NDArray[np.float64]


def draw(seed: int, position: int) -> float:
    """Output number `position` (from 0) of splitmix64 seeded with `seed`, as its top 53 bits over 2**53."""
    z = (seed + (position + 1) * 0x9E3779B97F4A7C15) & _UINT64
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _UINT64
    return ((z ^ (z >> 31)) >> 11) / 2**53


def pick_tokens(logits: Floats, step: Step) -> tuple[int, ...]:
    """A token for each of step.rows, from logits [len(step.rows), vocab]."""
    pick = step.pick
    assert pick is not None
    tokens = []
    leads_to: dict[int, int | None] = {}  # by row; a refuted one leads nowhere
    for scores, row in zip(logits, step.rows, strict=True):
        lineage = [step.tokens[index] for index in step.lineage(row)]
        parent = row - 1 if step.parents is None else step.parents[row]
        refuted = pick.branch_only and parent in leads_to and leads_to[parent] != step.tokens[row]
        scores = _constrain(scores[: pick.vocabulary], pick, lineage)
        tokens.append(_choose(scores, _GREEDY if refuted else pick.sampling, step.view.length + len(lineage)))
        leads_to[row] = None if refuted else tokens[-1]
    return tuple(tokens)


def pick_token(
    logits: Floats, pick: Pick, before: list[int], bias: Mapping[int, float], penalties: Mapping[int, float]
) -> int:
    """The token that follows the ids `before`, from logits [vocab]."""
    scores = _constrain(_plus(logits[: pick.vocabulary], bias), pick, before[-PENALTY_TOKENS:])
    return _choose(_plus(scores, penalties, sign=-1), pick.sampling, len(before))


def _plus(scores: Floats, amounts: Mapping[int, float], sign: int = 1) -> Floats:
    if amounts:
        scores = scores.copy()
        scores[list(amounts)] += sign * np.array(list(amounts.values()), np.float32)
    return scores


def _constrain(scores: Floats, pick: Pick, lineage: list[int]) -> Floats:
    if pick.sampling.repetition_penalty != 1:
        penalty = np.float32(pick.sampling.repetition_penalty)
        seen = [token for token in [*pick.recent, *lineage][-PENALTY_TOKENS:] if token < len(scores)]
        scores, before = scores.copy(), scores[seen]
        scores[seen] = np.where(before > 0, before / penalty, before * penalty)
    if pick.allowed is not None:
        scores = np.where(allowed_bits(pick.allowed, len(scores)), scores, np.float32(-np.inf))
    return scores


def allowed_bits(allowed: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(allowed, np.uint8), count=count, bitorder="little").view(np.bool_)


def _choose(scores: Floats, sampling: Sampling, position: int) -> int:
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
    index = _invert_cdf(weights, draw(sampling.seed, position))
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


def _invert_cdf(weights: Weights, uniform: float) -> int:
    """Finds the block first, because a running sum over a whole vocabulary takes ten times a plain one."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum()
    target = uniform * blocks[-1]
    block = _first_above(blocks, target)
    within = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum()
    return block * _BLOCK + _first_above(within, target - (blocks[block - 1] if block else 0))


def _first_above(sums: Weights, target: float) -> int:
    return int(min(sums.searchsorted(target, side="right"), sums.searchsorted(sums[-1])))
