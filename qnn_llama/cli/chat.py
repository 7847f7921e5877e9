"""Prints a session's replies. The answer goes to stdout, and everything else to stderr."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from qnn_llama.cli.output import Lines, harmless
from qnn_llama.runner.session.interface import Session
from qnn_llama.runner.session.reply import Reply
from qnn_llama.text.messages import Tools

ENDINGS = {
    "stop": "",
    "stop_string": "; ended by a stop string",
    "length": "; cut off at the token limit",
    "context_full": "; cut off by a full context",
    "cancelled": "; cancelled",
}


@dataclass
class Chat:
    session: Session
    options: dict[str, Any]
    raw: bool
    as_json: bool
    file: Path | None  # kept up to date after every change
    tools: Tools = None
    images: list[Path] = field(default_factory=list)  # for the next message

    def answer(self, prompt: Any) -> Reply:
        if self.raw:
            stream = self.session.stream_completion(prompt, **self.options)
        else:
            images = self.images if isinstance(prompt, str) else []
            attached: dict[str, Any] = {"images": images} if images else {}
            self.images = self.images[len(images) :]
            stream = self.session.stream(prompt, tools=self.tools, **attached, **self.options)
        reasoning = False
        with self._interrupt_cancels(), Lines() as waiting:
            for piece in stream:
                if not self.as_json:
                    if piece.text or piece.reasoning:
                        waiting.heard()
                    ends = (reasoning or piece.reasoning) and (piece.text or piece.reply)
                    _write(piece.reasoning + ("\n\n" if ends else ""), sys.stderr)
                    _write(piece.text, sys.stdout)
                    reasoning = bool(reasoning or piece.reasoning) and not ends
        reply = piece.reply
        assert reply
        print(json.dumps(asdict(reply)) if self.as_json else "", flush=True)
        if reply.dropped_tokens:
            note(f"[The context was full, so the oldest {reply.dropped_tokens} tokens were dropped.]")
        note(_summary(reply))
        self.keep()
        return reply

    def keep(self) -> None:
        if self.file:
            self.session.save(self.file)

    @contextmanager
    def _interrupt_cancels(self) -> Iterator[None]:
        """Ctrl-C ends the reply after the running call, which keeps the cache. A second one doesn't wait."""

        def cancel(*_: object) -> None:
            self.session.cancel()
            signal.signal(signal.SIGINT, signal.default_int_handler)

        before = signal.signal(signal.SIGINT, cancel)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


def _summary(reply: Reply) -> str:
    stats = reply.stats
    clock = "the device" if stats.timed_on_device else "this host, not a phone"
    return (
        f"[{reply.engine}: prefill {stats.prefill_tokens} tokens in {stats.prefill_seconds:.2f} s, "
        f"decode {stats.generated_tokens} tokens in {stats.decode_calls} calls and "
        f"{stats.decode_seconds:.2f} s, on {clock}{ENDINGS[reply.finish_reason]}]"
    )


def note(text: str) -> None:
    _write(text + "\n", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    print(harmless(text, stream), end="", file=stream, flush=True)
