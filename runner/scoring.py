"""Exact logits and likely tokens from a step's rows, whichever head gave them."""

import math
from time import perf_counter

import numpy as np

from qnn_llama.model.steps import Floats, Pick, StepResult
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.sampling.sampler import top_k
from qnn_llama.runner.shortlist import likeliest
from qnn_llama.runner.speculation.drafts import Guesses

_GUESSES = 8
_SOFTNESS = 0.6  # the temperature at which chances tell how often a guess is a greedy reply's token


def exact_logits(stepper: Stepper, result: StepResult, row: int, count: int | None, pick: Pick) -> Floats:
    """After a rough step only the `count` likeliest allowed ids get them, or all if it is None. The rest get -inf."""
    assert result.logits is not None
    if result.queries is None or (head := stepper.engine.head_rows) is None:
        return result.logits[row]
    plan, started = stepper.engine.plan, perf_counter()
    ids = None if count is None else likeliest(result.logits[row, : pick.vocabulary], count, pick.allowed)
    logits = head.logits(result.queries[row], ids)
    stepper.tally.spend(
        perf_counter() - started, plan.scored_bytes(plan.vocabulary if ids is None else len(ids))
    )
    return logits


def guesses(stepper: Stepper, result: StepResult, row: int, count: int, pick: Pick) -> Guesses:
    """The likeliest few tokens after a row, best first, with chances that are good enough to draft by."""
    logits = exact_logits(stepper, result, row, count, pick)[: pick.vocabulary]
    if not math.isfinite(best := float(logits.max())):
        return []
    ids = top_k(logits, min(_GUESSES, len(logits)))
    ids = ids[np.argsort(-logits[ids], kind="stable")]
    softness = _SOFTNESS + pick.sampling.temperature / 2
    weights = [math.exp((value - best) / softness) for value in logits[ids].tolist()]
    return [(token, weight / sum(weights)) for token, weight in zip(ids.tolist(), weights, strict=True)]
