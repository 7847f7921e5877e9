"""Brings a cache up to a sequence of ids, running only those that it lacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from qnn_llama.model.steps import Pick, StepResult
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.sampling.sampler import PENALTY_TOKENS


def with_history(pick: Pick, cached: list[int]) -> Pick:
    """Add the tokens that a repetition penalty needs from before the step."""
    if pick.sampling.repetition_penalty == 1:
        return pick
    return replace(pick, recent=tuple(cached[-PENALTY_TOKENS:]))


@dataclass(frozen=True)
class Prefiller:
    """A call costs a pass over the weights whatever its width, so chunks are as wide as the graphs allow."""

    token_by_token: bool = False

    def run(
        self, stepper: Stepper, ids: list[int], read: int, pick: Pick | None = None, rough: bool = False
    ) -> Iterator[StepResult]:
        """A result for each call. The head runs only for the last `read` ids."""
        first_read = len(ids) - read
        stepper.rewind(ids, at_most=first_read)
        chunk = 1 if self.token_by_token else stepper.widths[-1]
        for start in range(len(stepper.ids), len(ids), chunk):
            tokens = ids[start : start + chunk]
            rows = range(max(0, first_read - start), len(tokens))
            picking = with_history(pick, stepper.ids) if pick and rows else None
            yield stepper.run(tokens, rows, picking, rough=rough)
