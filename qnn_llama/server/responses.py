"""Replies in OpenAI's shapes. A whole response is its stream's chunks, added up."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from qnn_llama.runner.sampling.logprobs import Logprob, TokenLogprob
from qnn_llama.runner.session.reply import Piece, Reply
from qnn_llama.server.requests import ChatRequest, CompletionRequest, GenerationRequest
from qnn_llama.server.tasks import Started
from qnn_llama.text.tool_calls import before_any_call
from qnn_llama.text.vocabulary import Vocabulary

Json = dict[str, Any]


class Response:
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: GenerationRequest, model: str, engine: str, vocabulary: Vocabulary) -> None:
        identifier = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._header = {"id": identifier, "created": int(time.time()), "model": model, "engine": engine}
        self._vocabulary, self._choices_per_prompt = vocabulary, request.n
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
        prompts = [reply.stats for reply in self._replies[:: self._choices_per_prompt]]
        read, written = (
            sum(s.prompt_tokens for s in prompts),
            sum(len(reply.tokens) for reply in self._replies),
        )
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": read - sum(stats.prefill_tokens for stats in prompts)},
        }


class CompletionResponse(Response):
    def __init__(self, request: CompletionRequest, model: str, engine: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, model, engine, vocabulary)
        self._request, self._offset = request, 0

    def _begin(self, started: Started) -> Iterator[Json]:
        self._offset = 0
        if self._request.echo:
            yield {"text": started.echo} | self._logprobs(started.scores, started.first_token)

    def _parts(self, piece: Piece) -> Iterator[Json]:
        # Clients that score a prompt ask for one more token and drop it, so it must be there if it is the end.
        end = piece.reply.end_logprob if piece.reply and self._request.echo else None
        part = {"text": piece.text} | self._logprobs([*piece.logprobs, end] if end else piece.logprobs)
        yield part | {"finish_reason": _finish_reason(piece.reply) if piece.reply else None}

    def _logprobs(self, scores: Sequence[Logprob], unscored: int | None = None) -> Json:
        if self._request.logprobs is None:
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


class ChatResponse(Response):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: str, engine: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, model, engine, vocabulary)
        self._request, self._text, self._sent = request, "", 0

    def _begin(self, started: Started) -> Iterator[Json]:
        self._text, self._sent = "", 0
        yield {"delta": {"role": "assistant", "content": started.echo}}

    def _parts(self, piece: Piece) -> Iterator[Json]:
        request, reply = self._request, piece.reply
        self._text += piece.text
        content = (
            reply.content
            if reply
            else before_any_call(self._text)
            if request.callable_tools()
            else self._text
        )
        delta = {
            "reasoning_content": piece.reasoning * request.include_reasoning,
            "content": content[self._sent :],
        }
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
