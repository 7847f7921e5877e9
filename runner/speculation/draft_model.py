"""A smaller model with the same tokenizer, which improves trees of drafts for as long as that is worth its time.

It reads a whole tree in one call, so it also confirms what n-grams guessed, and a call often adds several tokens to
the branch that comes true. It changes how many calls a reply takes, and never the reply.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.runner.sampling.grammar import Guesses
from qnn_llama.runner.sampling.sampler import Sampler
from qnn_llama.runner.speculation.drafts import Ngram, Predictions, Tree, predicted_by


@dataclass(frozen=True)
class DraftModel:
    sequence: CachedSequence
    cost: float  # the time of one of its calls, over that of one of the model's

    def catch_up(self, ids: list[int], cancelled: Callable[[], bool]) -> bool:
        """Reads `ids` until the rest fits into a call beside a tree. False if it can't, or was cancelled."""
        sequence = self.sequence
        if max(ids) >= sequence.engine.plan.vocabulary:  # an id that only the larger model has
            return False
        sequence.rewind(ids, at_most=len(ids) - 1)
        while len(behind := ids[len(sequence.ids) : -1]) > (sequence.draft_width or 1) // 2:
            if cancelled():
                return False
            sequence.run(behind[: sequence.chunk], rows=())
        return True

    def improve(
        self,
        grow: Callable[[Predictions], Tree],
        ids: list[int],
        depth: int,
        sampler: Sampler,
        cancelled: Callable[[], bool],
    ) -> Tree:
        """The tree that `grow` gives, once it has this model's predictions after the rows that matter."""
        predictions: dict[Ngram, Guesses] = {}
        tree, spent = grow(predictions), 1.0
        while True:
            branches = [tuple(tree.branch(row)) for row in range(len(tree.tokens))]
            unasked = [
                row for row, each in enumerate(branches) if each not in predictions and len(each) < depth
            ]
            gain = sum(_missed(tree, row) for row in unasked)
            # The call must add a larger share to the expected tokens than to the time.
            if gain * spent <= sum(tree.chances) * self.cost or not self.catch_up(ids, cancelled):
                return tree
            if not (answers := self._ask(ids, tree, unasked)):
                return tree
            for row, logits in answers.items():
                predictions[branches[row]] = predicted_by(logits, sampler)
            tree, spent = grow(predictions), spent + self.cost

    def _ask(self, ids: list[int], tree: Tree, rows: list[int]) -> dict[int, Floats]:
        """The tokens that it hasn't read yet go before the tree in the same call, and may crowd out its last rows."""
        sequence, vocabulary = self.sequence, self.sequence.engine.plan.vocabulary
        behind = ids[len(sequence.ids) : -1]
        fitting = tree.tokens[: (sequence.draft_width or 1) - len(behind)]
        known = list(takewhile(lambda token: token < vocabulary, fitting))
        if not (rows := [row for row in rows if row < len(known)]):
            return {}
        parents = [*range(-1, len(behind) - 1), *(len(behind) + each for each in tree.parents[: len(known)])]
        logits = sequence.run(behind + known, [len(behind) + row for row in rows], parents)
        sequence.accept(behind, range(len(behind)))
        return dict(zip(rows, logits, strict=True))


def _missed(tree: Tree, row: int) -> float:
    """The chance that a row comes true, and its best guess doesn't."""
    followers = (chance for parent, chance in zip(tree.parents, tree.chances, strict=True) if parent == row)
    return tree.chances[row] - max(followers, default=0.0)
