"""Picks a reply's tokens where that takes more than an engine's sampler knows.

That is so under a grammar or a reasoning budget, with a bias or a penalty on the reply's own tokens, and for
logprobs. The guide sees each token once and in order, so it needs no undo when drafts are rejected.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from qnn_llama.model.steps import Floats, Pick
from qnn_llama.runner.sampling.grammar import Grammar
from qnn_llama.runner.sampling.logprobs import Logprob, logprob_of
from qnn_llama.runner.sampling.sampler import pick_token
from qnn_llama.runner.session.reply import Options
from qnn_llama.runner.speculation.drafts import Narrow
from qnn_llama.text.reasoning import Phase, Splitter
from qnn_llama.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Picked:
    token: int
    logprob: Logprob | None = None
    completes: bool = False  # the grammar allows nothing after it


class Guide:
    """A grammar holds the answer, so it waits while the model reasons."""

    def __init__(
        self, tokenizer: Tokenizer, pick: Pick, options: Options, grammar: Grammar | None, phase: Phase
    ) -> None:
        self._tokenizer, self._pick, self._options, self._grammar = tokenizer, pick, options, grammar
        self._bias = {token: bias for token, bias in options.logit_bias.items() if token < pick.vocabulary}
        self._penalizes = bool(options.frequency_penalty or options.presence_penalty)
        self._said: Counter[int] = Counter()
        self.reports_logprobs = options.logprobs is not None
        # An engine can apply the mask for a single row. For the rest, the logits must come to the host.
        self.needs_logits = bool(self._bias) or self._penalizes or self.reports_logprobs
        self.masks = grammar is not None or options.reasoning_budget is not None
        self._splitter = None
        if self.masks and phase != "answer":
            self._form = tokenizer.conventions.reasoning
            self._splitter = Splitter(self._form, phase, constrained=True)
        self._reasoned = 0  # tokens inside the block
        self._forced: list[int] = []  # the rest of a tag
        self._force_closing_if_due()

    @property
    def narrow(self) -> Narrow | None:
        """How the drafts for the next tokens can be improved, if they can."""
        return self._grammar.narrow if self._grammar and not (self._reasoning or self._forced) else None

    def can_shortlist(self, size: int) -> bool:
        """Whether the likeliest `size` ids are enough to pick from, or the options may reach beyond them."""
        options = self._options
        lifts = (
            min(
                options.frequency_penalty,
                options.presence_penalty,
                self._pick.sampling.repetition_penalty - 1,
            )
            < 0
        )
        lifts = lifts or any(bias > 0 for bias in self._bias.values())
        return not (
            self.reports_logprobs or lifts or 4 * (self._pick.sampling.top_k + len(self._bias)) > size
        )

    def allowed(self) -> bytes | None:
        """A bit for each id that may come next. None allows all."""
        if self._forced:
            return self._mask(1 << self._forced[0])
        if not self._grammar:
            return None
        if self._reasoning:  # a reply that ended here would have no answer
            return self._mask(~sum(1 << end for end in self._tokenizer.stop_ids))
        if self._may_open:
            return self._mask(
                int.from_bytes(self._grammar.allowed(), "little") | 1 << self._form.opening_ids[0]
            )
        return self._grammar.allowed()

    def pick(self, score: Callable[[Pick], Floats], before: list[int]) -> Picked:
        """Picks the token after the ids `before`, and advances. `score` gives logits [vocab] for the allowed ids."""
        options, pick = self._options, replace(self._pick, allowed=self.allowed())
        logits = score(pick)
        penalties = {
            t: n * options.frequency_penalty + options.presence_penalty for t, n in self._said.items()
        }
        picked = self.advance(pick_token(logits, pick, before, self._bias, penalties))
        if options.logprobs is None:
            return picked
        return replace(picked, logprob=logprob_of(picked.token, logits, options.logprobs, self._tokenizer))

    def advance(self, token: int) -> Picked:
        if self._penalizes:
            self._said[token] += 1
        grammar, self._reasoned = self._grammar, self._reasoned + self._reasoning
        if self._forced:
            del self._forced[0]
        elif grammar and self._opens(token, grammar):
            self._forced = list(self._form.opening_ids[1:])
        elif grammar and not self._reasoning:
            self._splitter = None
            grammar.advance(token)
            return Picked(token, completes=grammar.finished)
        if self._splitter:
            self._splitter.push(self._tokenizer.decode([token], self._tokenizer.conventions.reasoning_marks))
            self._force_closing_if_due()
        return Picked(token)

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
        return (
            len(self._form.opening_ids) == 1 or not int.from_bytes(grammar.allowed(), "little") >> token & 1
        )

    def _force_closing_if_due(self) -> None:
        budget = self._options.reasoning_budget
        if self._reasoning and budget is not None and self._reasoned == budget:
            self._forced = list(self._form.closing_ids)

    def _mask(self, bits: int) -> bytes:
        size = self._pick.vocabulary
        return (bits & (1 << size) - 1).to_bytes((size + 7) // 8, "little")
