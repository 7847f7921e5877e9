"""A reply's tokens as text: decoded, cut at a stop string, and split into reasoning and answer."""

from collections.abc import Sequence

from qnn_llama.runner.sampling.options import Options
from qnn_llama.text.reasoning import Phase, Splitter
from qnn_llama.text.spec import ReasoningFormat
from qnn_llama.text.streaming import Detokenizer, StopStrings
from qnn_llama.text.tokenizer import Tokenizer


class ReplyText:
    """`preceding` are the ids of a text that the reply continues."""

    def __init__(
        self, tokenizer: Tokenizer, options: Options, phase: Phase, has_tools: bool, preceding: Sequence[int]
    ) -> None:
        self.text = self.reasoning = ""
        self._tokenizer = tokenizer
        shown = frozenset(tokenizer.conventions.call_marks if has_tools else ())
        shown = shown if options.skip_special_tokens else tokenizer.hidden
        # Special tokens that aren't shown may still matter: as the reasoning's tags, or as part of a stop string.
        self._tags = frozenset(tokenizer.conventions.reasoning_marks if phase != "answer" else ()) - shown
        self._in_stops = tokenizer.special_tokens_in(options.stop) - shown
        self._detokenizer = Detokenizer(tokenizer, preceding, shown | self._tags)
        self._stops = StopStrings(options.stop)
        form = ReasoningFormat("", "") if phase == "answer" else tokenizer.conventions.reasoning
        self._splitter = Splitter(form, phase, options.constrained)

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def push(self, token: int) -> tuple[str, str]:
        """The reasoning and the answer that this token makes certain."""
        if token in self._tags and self._splitter.phase != "answer":
            text = self._stops.push(self._detokenizer.push(token))
        elif token in self._in_stops:
            text = self._stops.push(self._tokenizer.token_text(token), visible=False)
        else:
            text = "" if token in self._tags else self._stops.push(self._detokenizer.push(token))
        return self._add(*self._splitter.push(text))

    def finish(self) -> tuple[str, str]:
        """What was still held back."""
        reasoning, text = self._splitter.push(self._stops.push(self._detokenizer.rest(), last=True))
        more_reasoning, more_text = self._splitter.finish()
        return self._add(reasoning + more_reasoning, text + more_text)

    def _add(self, reasoning: str, text: str) -> tuple[str, str]:
        self.reasoning, self.text = self.reasoning + reasoning, self.text + text
        return reasoning, text
