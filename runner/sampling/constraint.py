"""The sampler's link that forbids tokens: a grammar on the answer or its tool calls, and a budget on the reasoning."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from qnn_llama.errors import UsageError
from qnn_llama.model.steps import Floats
from qnn_llama.runner.sampling.calls import Calls
from qnn_llama.runner.sampling.grammar import Grammar
from qnn_llama.runner.sampling.hold import Hold
from qnn_llama.runner.sampling.sampler import Link
from qnn_llama.text.reasoning import Phase, Splitter
from qnn_llama.text.tokenizer import Tokenizer


class Constraint(Link):
    """`hold` is on the whole answer. Without one, `calls` holds each tool call. Both wait while the model reasons."""

    def __init__(
        self, tokenizer: Tokenizer, hold: Hold | None, calls: Calls | None, budget: int | None, phase: Phase
    ) -> None:
        self.finished = False  # the answer's grammar allows nothing more
        self._tokenizer, self._hold, self._budget = tokenizer, hold, budget
        self._calls, self._is_whole = calls, hold is not None
        self._splitter = None
        if (hold or calls or budget is not None) and phase != "answer":
            self._form = tokenizer.conventions.reasoning
            self._splitter = Splitter(self._form, phase, constrained=True)
        self._reasoned = 0  # tokens inside the block
        self._forced: list[int] = []  # the rest of a tag
        self._force_closing_if_due()

    @property
    def active_grammar(self) -> Grammar | None:
        """The grammar, while it holds the next tokens, so that their drafts can follow it."""
        return self._hold.grammars[0] if self._hold and not (self._reasoning or self._forced) else None

    def apply(self, scores: Floats, ids: list[int]) -> None:
        if self._forced:
            scores[: self._forced[0]] = scores[self._forced[0] + 1 :] = -np.inf
        elif self._hold and self._reasoning:  # a reply that ended here would have no answer
            scores[[end for end in self._tokenizer.stop_ids if end < len(scores)]] = -np.inf
        elif self._hold:
            with self._freeing_a_call():
                self._forbid(scores, self._hold)

    def accept(self, token: int) -> None:
        hold, self._reasoned = self._hold, self._reasoned + self._reasoning
        if token in self._tokenizer.stop_ids:
            return
        if self._forced:
            del self._forced[0]
        elif hold and self._opens(token, hold):
            self._forced = list(self._form.opening_ids[1:])
        elif hold and not self._reasoning:
            with self._freeing_a_call():
                hold.advance(token)
                self._splitter, self.finished = None, hold.finished and self._is_whole
                if self._calls and not self._is_whole and hold.grammars[0].is_complete:
                    self._free(self._calls)
                elif self._calls:
                    self._calls.follow(token)
        elif self._calls and not self._reasoning and (opened := self._calls.watch(token)):
            self._hold, self._splitter = opened, None
        if self._splitter:
            self._splitter.push(self._tokenizer.decode([token], self._tokenizer.conventions.reasoning_marks))
            self._force_closing_if_due()

    def _forbid(self, scores: Floats, hold: Hold) -> None:
        allowed, best = hold.allowed(len(scores)), int(scores.argmax())
        if self._may_open and self._form.opening_ids[0] < len(scores):
            allowed[self._form.opening_ids[0]] = True
        allowed[best] = allowed[best] or any(spare.allows(best) for spare in hold.spares) or self._slips(best)
        scores[~allowed] = -np.inf

    def _slips(self, token: int) -> bool:
        """Whether a token that no grammar allows still ends a call that fits. Taking it frees the call."""
        if not self._calls:
            return False
        if token in self._tokenizer.stop_ids:
            return self._calls.may_stop(self._is_whole)
        return not self._is_whole and self._calls.is_closed_by(token)

    @contextmanager
    def _freeing_a_call(self) -> Iterator[None]:
        """A call that is beyond llguidance's limits goes on unheld. It is still checked when it ends."""
        try:
            yield
        except UsageError:
            if self._is_whole or not self._calls:
                raise
            self._free(self._calls)

    def _free(self, calls: Calls) -> None:
        self._hold = None
        calls.end()

    @property
    def _reasoning(self) -> bool:
        return bool(self._splitter and self._splitter.inside)

    @property
    def _may_open(self) -> bool:
        return bool(self._splitter and self._splitter.phase == "start")

    def _opens(self, token: int, hold: Hold) -> bool:
        """A token that only begins the tag, such as <, is the answer's if the grammar allows it."""
        if not (self._may_open and token == self._form.opening_ids[0]):
            return False
        return len(self._form.opening_ids) == 1 or not hold.allowed(token + 1)[token]

    def _force_closing_if_due(self) -> None:
        if self._reasoning and self._reasoned == self._budget:
            self._forced = list(self._form.closing_ids)
