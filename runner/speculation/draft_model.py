"""A smaller model with the same tokenizer, which improves trees of drafts for as long as that is worth its bytes.

It reads a whole tree in one call, so it also confirms what n-grams guessed, and a call often adds several tokens to
the branch that comes true. It changes how many calls a reply takes, and never the reply.
"""

from collections.abc import Callable
from itertools import takewhile

from qnn_llama.model.steps import Pick
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.engines.stats import Tally
from qnn_llama.runner.scoring import guesses
from qnn_llama.runner.speculation.drafts import Guesses, Ngram, Predictions, Tree

_SCORED_IDS = 64  # of its rough head's likeliest


class DraftModel:
    """`cost` is the bytes of one of its calls, over those of one of the model's."""

    def __init__(self, stepper: Stepper, cost: float) -> None:
        self.stepper, self._cost = stepper, cost

    def improve(
        self, grow: Callable[[Predictions], Tree], ids: list[int], depth: int, pick: Pick, tally: Tally
    ) -> Tree:
        """The tree that `grow` gives, once it has this model's predictions after the rows that matter."""
        stepper, spent = self.stepper, 1.0
        predictions: dict[Ngram, Guesses] = {}
        tree, stepper.tally = grow(predictions), Tally()
        if max(ids) >= stepper.engine.plan.vocabulary:  # an id that only the larger model has
            return tree
        while True:
            branches = [tuple(tree.branch(row)) for row in range(len(tree.tokens))]
            unasked = [
                row for row, each in enumerate(branches) if each not in predictions and len(each) < depth
            ]
            gain = sum(_doubt(tree, row) for row in unasked)
            # The call must add a larger share to the expected tokens than to the bytes.
            if gain * spent <= sum(tree.chances) * self._cost:
                break
            answers = self._ask(ids, tree, unasked, pick)
            if not answers:
                break
            predictions |= {branches[row]: likely for row, likely in answers.items()}
            tree, spent = grow(predictions), spent + self._cost
        tally.count_drafting(stepper.tally)
        return tree

    def _ask(self, ids: list[int], tree: Tree, rows: list[int], pick: Pick) -> dict[int, Guesses]:
        """The tokens that it hasn't read yet go before the tree in the same call, and may crowd out its last rows."""
        stepper, width = self.stepper, self.stepper.draft_width or 1
        stepper.rewind(ids, at_most=len(ids) - 1)
        while len(behind := ids[len(stepper.ids) : -1]) > width // 2:
            stepper.run(behind[: stepper.widths[-1]])
        known = takewhile(
            lambda token: token < stepper.engine.plan.vocabulary, tree.tokens[: width - len(behind)]
        )
        count = len(list(known))
        if not (rows := [row for row in rows if row < count]):
            return {}
        tokens = behind + tree.tokens[:count]
        parents = (*range(-1, len(behind) - 1), *(len(behind) + parent for parent in tree.parents[:count]))
        wanted = [len(behind) + row for row in rows]
        result = stepper.run(tokens, wanted, None, parents, stepper.engine.head_rows is not None)
        stepper.accept(tokens, range(len(behind)))
        return {row: guesses(stepper, result, at, _SCORED_IDS, pick) for at, row in enumerate(rows)}


def _doubt(tree: Tree, row: int) -> float:
    """The chance that a row comes true, and its best guess doesn't."""
    followers = (chance for parent, chance in zip(tree.parents, tree.chances, strict=True) if parent == row)
    return tree.chances[row] - max(followers, default=0.0)
