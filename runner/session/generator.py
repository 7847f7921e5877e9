"""The token generator: the next tokens after a sequence, by prefill, a decode step or a verified draft."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from qnn_llama.model.steps import Pick, StepResult
from qnn_llama.runner.engines.prefiller import Prefiller, with_history
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.sampling.constraint import Guide, Picked
from qnn_llama.runner.scoring import exact_logits, guesses
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.runner.speculation.drafts import Drafter, Tree

_SCORED_IDS = 32  # of the rough head's likeliest after a wrong draft, which only later drafts learn from


@dataclass(frozen=True)
class TokenGenerator:
    stepper: Stepper
    prefiller: Prefiller
    pick: Pick
    drafter: Drafter | None
    guide: Guide
    cancelled: Callable[[], bool]
    draft_model: DraftModel | None = None

    def next_tokens(self, ids: list[int], at_most: int) -> list[Picked]:
        """From 1 to `at_most` tokens that follow `ids`, or none if cancelled in the middle of a prefill."""
        stepper = self.stepper
        stepper.rewind(ids, at_most=len(ids) - 1)
        decoding = stepper.tally.phase == "decode" and len(stepper.ids) == len(ids) - 1
        if decoding and stepper.draft_width and self.drafter and stepper.engine.plan.can_rewind:
            return self._speculate(self.drafter, ids, stepper.draft_width, at_most)
        rough = stepper.engine.head_rows is not None
        pick = None if rough or self.guide.needs_logits else replace(self.pick, allowed=self.guide.allowed())
        for result in self.prefiller.run(stepper, ids, 1, pick, rough):  # noqa: B007 (only the last counts)
            if len(stepper.ids) < len(ids) and self.cancelled():
                return []
        picked = self.guide.advance(result.tokens[0]) if pick else self._pick(result, 0, ids)
        stepper.tally.phase = "decode"
        return [picked]

    def _speculate(self, drafter: Drafter, ids: list[int], width: int, at_most: int) -> list[Picked]:
        stepper, guide, rough = self.stepper, self.guide, self.stepper.engine.head_rows is not None
        grow = partial(
            drafter.draft, ids, min(width, 1 + stepper.room_after(len(ids))), at_most - 1, guide.narrow
        )
        if self.draft_model:
            tree = self.draft_model.improve(grow, ids, at_most - 1, self.pick, stepper.tally)
        else:
            tree = grow()
        # A step has one mask for all its rows, so a guide that masks needs the logits too.
        on_host = rough or guide.needs_logits or guide.masks
        pick = None if on_host else replace(with_history(self.pick, stepper.ids), branch_only=True)
        result = stepper.run(tree.tokens, range(len(tree.tokens)), pick, tuple(tree.parents), rough)
        rows = range(len(tree.tokens))
        if pick:
            picked = {row: Picked(result.tokens[row]) for row in tree.accepted(result.tokens)}
            learned = [[(token, 1.0)] for token in result.tokens]
        else:
            picked = self._follow(tree, result, ids)
            learned = [
                [(picked[row].token, 1.0)]
                if row in picked
                else guesses(stepper, result, row, _SCORED_IDS, self.pick)
                for row in rows
            ]
        stepper.accept(tree.tokens, list(picked))
        drafter.learn(tree, learned, list(picked))
        return list(picked.values())

    def _follow(self, tree: Tree, result: StepResult, ids: list[int]) -> dict[int, Picked]:
        """Picks down the tree for as long as the guesses are right. Returns the picks by row."""
        picked: dict[int, Picked] = {}
        row: int | None = 0
        while row is not None:
            last = picked[row] = self._pick(result, row, ids + tree.branch(row))
            row = None if last.completes else tree.child(row, last.token)
        return picked

    def _pick(self, result: StepResult, row: int, before: list[int]) -> Picked:
        size = self.stepper.engine.plan.shortlist
        count = size if self.guide.can_shortlist(size) else None
        return self.guide.pick(partial(exact_logits, self.stepper, result, row, count), before)
