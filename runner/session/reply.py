"""What comes back from a session."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Literal

from qnn_llama.runner.engines.stats import Stats
from qnn_llama.runner.sampling.logprobs import Logprob

FinishReason = Literal["stop", "stop_string", "length", "context_full", "cancelled"]


@dataclass(frozen=True)
class Reply:
    text: str  # the answer, without the reasoning before it
    tokens: list[int]  # the generated ids, without the end token
    finish_reason: FinishReason
    engine: str
    stats: Stats
    dropped_tokens: int = 0  # what sliding dropped to make room for this turn
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # those in `text`, in OpenAI's shape
    logprobs: list[Logprob] | None = None  # one for each of `tokens`, if they were asked for
    end_logprob: Logprob | None = None  # of the end token, if one ended the reply
    content: str = ""  # `text` without its tool calls


@dataclass(frozen=True)
class Piece:
    """The next part of a reply's text or reasoning. The last piece, which may have neither, has the whole reply."""

    text: str
    reply: Reply | None = None
    reasoning: str = ""
    logprobs: tuple[Logprob, ...] = ()  # of the tokens since the last piece


Stream = Generator[Piece, None, None]
