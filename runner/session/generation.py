"""One reply in the making: its tokens, its text, and why it ends."""

from collections.abc import Iterator
from typing import Any

from qnn_llama.runner.engines.stats import Stats
from qnn_llama.runner.sampling.constraint import Picked
from qnn_llama.runner.sampling.logprobs import Logprob
from qnn_llama.runner.session.conversation import Conversation, slide_tokens
from qnn_llama.runner.session.generator import TokenGenerator
from qnn_llama.runner.session.reply import FinishReason, Piece, Reply
from qnn_llama.runner.session.reply_text import Transcript
from qnn_llama.text.tool_calls import split_calls


class Turn:
    """Continues a conversation, or plain ids if there is none, with at most `limit` tokens."""

    def __init__(
        self,
        generator: TokenGenerator,
        transcript: Transcript,
        prompt: Conversation | list[int],
        stop_ids: frozenset[int],
        limit: int,
        slides: bool,
    ) -> None:
        self.conversation = prompt if isinstance(prompt, Conversation) else None
        self.ids = list(prompt.ids if isinstance(prompt, Conversation) else prompt)
        self.transcript = transcript
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.end_logprob: Logprob | None = None
        self.fed = 0  # how many of `ids` the model has read
        self.dropped = 0
        self.finish_reason: FinishReason | None = None
        self._generator, self._stop_ids, self._limit, self._slides = generator, stop_ids, limit, slides
        self._capacity = generator.stepper.capacity
        self._logprobs_sent = 0

    def make_room(self) -> bool:
        """Slide if that is needed and allowed. False if the ids still don't fit."""
        before = len(self.ids)
        if before > self._capacity and self._slides:
            if self.conversation:
                slid = self.conversation.slid(self._capacity, len(self.tokens))
                if self.tokens and len(slid.ids) + len(self.tokens) > self._capacity:
                    return False
                self.conversation, self.ids = slid, slid.ids + self.tokens
            elif self.tokens:
                self.ids = slide_tokens(self.ids, self._capacity, newest=1)
            self.dropped += before - len(self.ids)
        return len(self.ids) <= self._capacity

    def run(self) -> Iterator[Piece | None]:
        """After each token, and once more at the end, what there is to show."""
        while not self.finish_reason:
            self._generator.stepper.show(self.conversation.photos if self.conversation else [])
            picks = self._generator.next_tokens(self.ids, self._limit - len(self.tokens))
            if not picks:
                self.fed, self.finish_reason = len(self._generator.stepper.ids), "cancelled"
            for picked in picks:
                yield self._piece(*self._take(picked))
                self.finish_reason = self.finish_reason or self._reason_to_end(picked)
                if self.finish_reason:
                    break
        rest = self.transcript.finish()
        if self.transcript.stopped:
            self.finish_reason = "stop_string"
        yield self._piece(*rest)

    def reply(self, engine: str, stats: Stats) -> Reply:
        """The whole reply, once the turn has run."""
        assert self.finish_reason
        said, conversation = self.transcript, self.conversation
        content, calls = said.text, list[dict[str, Any]]()
        if conversation and conversation.tools:
            content, calls = split_calls(
                said.text, conversation.tools, conversation.tokenizer.conventions.calls
            )
        return Reply(
            text=said.text,
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            engine=engine,
            stats=stats,
            dropped_tokens=self.dropped,
            reasoning=said.reasoning,
            tool_calls=calls,
            logprobs=self.logprobs if self._generator.guide.reports_logprobs else None,
            end_logprob=self.end_logprob,
            content=content,
        )

    def unsent_logprobs(self) -> tuple[Logprob, ...]:
        unsent, self._logprobs_sent = self.logprobs[self._logprobs_sent :], len(self.logprobs)
        return tuple(unsent)

    def _take(self, picked: Picked) -> tuple[str, str]:
        self.fed = len(self.ids)
        if picked.token in self._stop_ids:
            self.finish_reason, self.end_logprob = "stop", picked.logprob
            return "", ""
        self.ids.append(picked.token)
        self.tokens.append(picked.token)
        self.logprobs += [picked.logprob] if picked.logprob else []
        return self.transcript.push(picked.token)

    def _piece(self, reasoning: str, text: str) -> Piece | None:
        return Piece(text, None, reasoning, self.unsent_logprobs()) if reasoning or text else None

    def _reason_to_end(self, picked: Picked) -> FinishReason | None:
        if self.transcript.stopped:
            return "stop_string"
        if picked.completes:
            return "stop"
        if len(self.tokens) >= self._limit:
            return "length"
        if self._generator.cancelled():
            return "cancelled"
        return None if self.make_room() else "context_full"
