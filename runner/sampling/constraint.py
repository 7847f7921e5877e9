"""The sampler's link that forbids tokens: a grammar on the answer, and a budget on the reasoning before it."""

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.steps import Floats
from qnn_llama.runner.sampling.grammar import Grammar
from qnn_llama.runner.sampling.sampler import Link
from qnn_llama.text.reasoning import Phase, Splitter
from qnn_llama.text.tokenizer import Tokenizer


class Constraint(Link):
    """A grammar holds the answer, so it waits while the model reasons. With neither, it forbids nothing."""

    def __init__(
        self, tokenizer: Tokenizer, grammar: Grammar | None, budget: int | None, phase: Phase
    ) -> None:
        self.finished = False  # the grammar allows nothing more
        self._tokenizer, self._grammar, self._budget = tokenizer, grammar, budget
        self._splitter = None
        if (grammar or budget is not None) and phase != "answer":
            self._form = tokenizer.conventions.reasoning
            self._splitter = Splitter(self._form, phase, constrained=True)
        self._reasoned = 0  # tokens inside the block
        self._forced: list[int] = []  # the rest of a tag
        self._force_closing_if_due()

    @property
    def active_grammar(self) -> Grammar | None:
        """The grammar, while it holds the next tokens, so that their drafts can follow it."""
        return None if self._reasoning or self._forced else self._grammar

    def apply(self, scores: Floats, ids: list[int]) -> None:
        if self._forced:
            scores[: self._forced[0]] = scores[self._forced[0] + 1 :] = -np.inf
        elif self._grammar and self._reasoning:  # a reply that ended here would have no answer
            scores[[end for end in self._tokenizer.stop_ids if end < len(scores)]] = -np.inf
        elif self._grammar:
            allowed = _allowed(self._grammar, len(scores))
            if self._may_open and self._form.opening_ids[0] < len(scores):
                allowed[self._form.opening_ids[0]] = True
            scores[~allowed] = -np.inf

    def accept(self, token: int) -> None:
        grammar, self._reasoned = self._grammar, self._reasoned + self._reasoning
        if self._forced:
            del self._forced[0]
        elif grammar and self._opens(token, grammar):
            self._forced = list(self._form.opening_ids[1:])
        elif grammar and not self._reasoning:
            grammar.advance(token)
            self._splitter, self.finished = None, grammar.finished
        if self._splitter:
            self._splitter.push(self._tokenizer.decode([token], self._tokenizer.conventions.reasoning_marks))
            self._force_closing_if_due()

    @property
    def _reasoning(self) -> bool:
        return bool(self._splitter and self._splitter.inside)

    @property
    def _may_open(self) -> bool:
        return bool(self._splitter and self._splitter.phase == "start")

    def _opens(self, token: int, grammar: Grammar) -> bool:
        """A token that only begins the tag, such as <, is the answer's if the grammar allows it."""
        if not (self._may_open and token == self._form.opening_ids[0]):
            return False
        return len(self._form.opening_ids) == 1 or not _allowed(grammar, token + 1)[token]

    def _force_closing_if_due(self) -> None:
        if self._reasoning and self._reasoned == self._budget:
            self._forced = list(self._form.closing_ids)


def _allowed(grammar: Grammar, count: int) -> NDArray[np.bool_]:
    bits = np.frombuffer(grammar.allowed(), np.uint8)
    return np.unpackbits(bits, count=count, bitorder="little").view(np.bool_)
