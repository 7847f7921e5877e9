"""Replies in OpenAI's shapes. A whole response is its stream's chunks, added up."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from qnn_llama.runner.sampling.logprobs import Logprob, TokenLogprob
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.reply import Piece, Reply
from qnn_llama.server.requests import ChatRequest, CompletionRequest, GenerationRequest
from qnn_llama.server.tasks import Started
from qnn_llama.text.tool_calls import before_any_call

Json = dict[str, Any]
Request = TypeVar("Request", bound=GenerationRequest)


class Response(Generic[Request]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: Request, name: str, model: Model) -> None:
        identifier, now = f"{self.ID_PREFIX}-{secrets.token_hex(12)}", int(time.time())
        self._header = {"id": identifier, "created": now, "model": name, "engine": model.engine_name}
        self.request, self._vocabulary = request, model.tokenizer
        self._choices: dict[int, Json] = {}
        self._replies: list[Reply] = []

    def chunks(self, index: int, event: Started | Piece) -> list[Json]:
        """Take in the next event. The choices come one after another."""
        parts = list(self._begin(event) if isinstance(event, Started) else self._parts(event))
        if isinstance(event, Piece) and event.reply:
            self._replies.append(event.reply)
        blank = {"index": index, "logprobs": None, "finish_reason": None}
        for part in parts:
            _add(self._choices.setdefault(index, blank.copy()), part)
        return [self._header | {"object": self.CHUNK_OBJECT, "choices": [blank | part]} for part in parts]

    def whole(self) -> Json:
        choices = [self._whole_choice(choice) for choice in self._choices.values()]
        return self._header | {"object": self.OBJECT, "choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> Json:
        return self._header | {"object": self.CHUNK_OBJECT, "choices": [], "usage": self._usage()}

    def _begin(self, started: Started) -> Iterator[Json]:
        raise NotImplementedError

    def _parts(self, piece: Piece) -> Iterator[Json]:
        raise NotImplementedError

    def _whole_choice(self, choice: Json) -> Json:
        return choice

    def _usage(self) -> Json:
        """A prompt counts once, however many replies it got."""
        prompts = [reply.stats for reply in self._replies[:: self.request.n]]
        read = sum(stats.prompt_tokens for stats in prompts)
        written = sum(len(reply.tokens) for reply in self._replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": read - sum(stats.prefill_tokens for stats in prompts)},
        }


class CompletionResponse(Response[CompletionRequest]):
    def _begin(self, started: Started) -> Iterator[Json]:
        self._offset = 0
        if self.request.echo:
            yield {"text": started.echo} | self._logprobs(started.scores, started.first_token)

    def _parts(self, piece: Piece) -> Iterator[Json]:
        # Clients that score a prompt ask for one more token and drop it, so it must be there if it is the end.
        end = piece.reply.end_logprob if piece.reply and self.request.echo else None
        part = {"text": piece.text} | self._logprobs([*piece.logprobs, end] if end else piece.logprobs)
        yield part | {"finish_reason": _finish_reason(piece.reply) if piece.reply else None}

    def _logprobs(self, scores: Sequence[Logprob], unscored: int | None = None) -> Json:
        if self.request.logprobs is None:
            return {}
        first = [] if unscored is None else [self._vocabulary.token_text(unscored)]
        tokens, offsets = first + [each.text for each in scores], []
        for text in tokens:
            offsets.append(self._offset)
            self._offset += len(text)
        nothing = [None] * len(first)
        return {
            "logprobs": {
                "tokens": tokens,
                "token_logprobs": [*nothing, *(each.logprob for each in scores)],
                # Parts of characters all print as U+FFFD. The likeliest of them keeps the key.
                "top_logprobs": [*nothing, *({t.text: t.logprob for t in (s, *s.top[::-1])} for s in scores)],
                "text_offset": offsets,
            }
        }


class ChatResponse(Response[ChatRequest]):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _begin(self, started: Started) -> Iterator[Json]:
        self._text, self._sent = "", 0
        yield {"delta": {"role": "assistant", "content": started.echo}}

    def _parts(self, piece: Piece) -> Iterator[Json]:
        request, reply = self.request, piece.reply
        self._text += piece.text
        streamed = before_any_call(self._text) if request.callable_tools() else self._text
        content = reply.content if reply else streamed
        reasoning = piece.reasoning if request.include_reasoning else ""
        delta = {"reasoning_content": reasoning, "content": content[self._sent :]}
        self._sent = max(self._sent, len(content))
        if any(delta.values()) or (request.logprobs and (piece.logprobs or reply)):
            scores = [
                self._logprob(s) | {"top_logprobs": list(map(self._logprob, s.top))} for s in piece.logprobs
            ]
            logprobs = {"content": scores, "refusal": None} if request.logprobs else None
            yield {"delta": {name: text for name, text in delta.items() if text}, "logprobs": logprobs}
        if reply:
            calls = reply.tool_calls[: None if request.parallel_tool_calls else 1]
            for index, call in enumerate(calls):
                yield {"delta": {"tool_calls": [call | {"index": index}]}}
            reason = _finish_reason(reply)
            yield {"delta": {}, "finish_reason": "tool_calls" if calls and reason == "stop" else reason}

    def _whole_choice(self, choice: Json) -> Json:
        message = choice["delta"] | {"refusal": None}
        if calls := message.get("tool_calls"):
            unnumbered = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": message["content"] or None, "tool_calls": unnumbered}
        return {key: value for key, value in choice.items() if key != "delta"} | {"message": message}

    def _logprob(self, scored: TokenLogprob) -> Json:
        spelled = list(self._vocabulary.token_bytes(scored.token))
        return {"token": scored.text, "logprob": scored.logprob, "bytes": spelled}


AnyResponse = ChatResponse | CompletionResponse


def _add(total: Json, part: Json) -> None:
    """Texts and lists grow, as a client joins them."""
    for key, value in part.items():
        if isinstance(value, dict):
            total[key] = total.get(key) or {}
            _add(total[key], value)
        elif isinstance(value, list):
            total.setdefault(key, []).extend(value)
        elif value is not None:
            total[key] = (total.get(key) or "") + value


def _finish_reason(reply: Reply) -> str:
    return "stop" if reply.finish_reason in ("stop", "stop_string") else "length"
