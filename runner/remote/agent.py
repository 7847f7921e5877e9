"""A running agent: one process, many requests at once, and an error that explains when it is lost.

docs/agent.md describes the frames, and runner/native/src/bindings/frames.rs is their other end.
"""

import itertools
import json
import os
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from qnn_llama.errors import BundleError, CacheLost, ContextOverflow, EngineError, UsageError
from qnn_llama.runner.remote.qnn_errors import explain_log

MAGIC, MAX_BODY = b"QLAG", 1 << 30
HEADER = struct.Struct("<4sIII")  # magic, serial, the size of the JSON, the size of JSON and data
_STOP = b"null"
_ERRORS: dict[str, type[Exception]] = {"usage": UsageError, "context_overflow": ContextOverflow}
_ERRORS |= dict.fromkeys(("pack", "unsupported", "missing", "damaged"), BundleError)
_RETRY = "Try again: the model will be loaded anew, and the conversation restored."
_DOCTOR = "If it happens again, run `qnn-llama doctor`."
_EXIT_SECONDS = 5
_LOG_BYTES, _LOG_LINES = 1 << 16, 20


def frame(serial: int, text: bytes, data: bytes = b"") -> bytes:
    return HEADER.pack(MAGIC, serial, len(text), len(text) + len(data)) + text + data


class Request:
    """A request that is under way. After each of its events the agent waits for `respond` or `stop`."""

    def __init__(self, agent: "Agent", serial: int) -> None:
        self._agent, self._serial = agent, serial
        self.received: SimpleQueue[tuple[str, Any, bytes] | None] = SimpleQueue()  # None if the agent is lost
        self.ended = threading.Event()

    def receive(self) -> tuple[str, Any, bytes]:
        """The kind, value and data of the next event, or of the "answer"."""
        try:
            message = self.received.get(timeout=self._agent.timeout)
        except Empty:
            raise self._agent.given_up() from None
        if message is None:
            raise self._agent.lost()
        if message[0] == "error":
            raise self._agent.refusal(**message[1])
        return message

    def respond(self, data: bytes = b"") -> None:
        self._agent.outbox.put(frame(self._serial, b"", data))

    def stop(self) -> None:
        """Ends the request at its next event. It doesn't wait."""
        if not self.ended.is_set():
            self._agent.outbox.put(frame(self._serial, _STOP))

    def wait(self) -> None:
        """Until it has ended, in whatever way."""
        if not self.ended.wait(self._agent.timeout):
            raise self._agent.given_up()

    def answer(self, inputs: Iterable[bytes] = (), output: Callable[[bytes], object] = len) -> Any:
        """Gives it the parts of its input, and hands on those of its output."""
        parts = iter(inputs)
        try:
            while (message := self.receive())[0] != "answer":
                if message[0] == "output":
                    output(message[2])
                self.respond(next(parts, b"") if message[0] == "input" else b"")
            return message[1]
        finally:
            self.stop()


class Agent:
    """`timeout` is how many seconds an event or answer may take. `hexagon` only makes advice more exact.

    Two threads of its own do all reading and writing, so an interrupted caller never leaves half a frame.
    """

    def __init__(self, command: Sequence[str], timeout: float, hexagon: int | None = None) -> None:
        self.timeout, self._hexagon = timeout, hexagon
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C ends a reply, not the agent
        )
        self.outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self.alive = True
        self._serials, self._running = itertools.count(1), dict[int, Request]()
        self._closing, self._fault, self._last_words = threading.Lock(), "", ""
        threading.Thread(target=self._write_all, args=[self._process.stdin], daemon=True).start()
        threading.Thread(target=self._read_all, args=[self._process.stdout], daemon=True).start()

    def start(self, name: str, arguments: Any, data: bytes = b"") -> Request:
        """It doesn't block, so a signal handler or a finalizer may call it."""
        try:
            text = json.dumps({name: arguments}, separators=(",", ":"), allow_nan=False).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"Only JSON can go to a device ({error}). Give only plain values.") from None
        serial = next(self._serials)
        self._running[serial] = request = Request(self, serial)
        self.outbox.put(frame(serial, text, data))
        if not self.alive:
            self._abandon_all()
        return request

    def close(self) -> None:
        """The agent exits at the end of its input. If adb has to be killed, adbd hangs up on the agent."""
        with self._closing:
            if not self._log.closed:
                self.alive = False
                self.outbox.put(None)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_SECONDS)
                self._process.kill()
                self._process.wait()
                self._last_words = self._log_end()  # only now has all of it arrived
                self._log.close()

    def refusal(self, kind: str, message: str, **_: object) -> Exception:
        """The agent and its sessions are as they were."""
        return _ERRORS[kind](message) if kind in _ERRORS else EngineError(self._with_log(message))

    def given_up(self) -> CacheLost:
        self._fault = f"gave no answer in {self.timeout:g} s"
        self._process.kill()
        return self.lost()

    def lost(self) -> CacheLost:
        self.close()
        status = self._process.returncode  # adb passes on the agent's, with 128 added to a signal
        what = self._fault or f"stopped, or the device was disconnected (exit status {status})"
        remedy = f"Check the cable. {_RETRY}"
        if status == 128 + 9:
            what, remedy = "was killed", f"Android does so when memory is short: close apps. {_RETRY}"
        elif 128 < status < 160:
            what, remedy = f"crashed with signal {status - 128}", f"{_RETRY} {_DOCTOR}"
        return CacheLost(self._with_log(f"The agent {what}.", remedy))

    def _with_log(self, problem: str, *remedy: str) -> str:
        log = self._log_end()
        lines = [line for line in log.splitlines() if line.strip() and not line.startswith("[INFO]")]
        advice = [
            text for text in explain_log(f"{problem}\n{log}", self._hexagon) or remedy if text not in problem
        ]
        ending = ["The agent's log ends:", *lines[-_LOG_LINES:]] if lines else []
        return "\n".join([problem, *advice, *ending])

    def _log_end(self) -> str:
        if self._log.closed:
            return self._last_words
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read().decode(errors="replace")

    def _write_all(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # the reader finds out why
            for data in iter(self.outbox.get, None):
                pipe.write(data)
                pipe.flush()

    def _read_all(self, pipe: IO[bytes]) -> None:
        with pipe:
            while len(header := pipe.read(HEADER.size)) == HEADER.size:
                magic, serial, text_size, size = HEADER.unpack(header)
                try:
                    if magic != MAGIC or size > MAX_BODY:
                        raise ValueError
                    request, body = self._running[serial], pipe.read(size)
                    if len(body) < size:
                        break
                    ((kind, value),) = dict(json.loads(body[:text_size])).items()
                except (KeyError, TypeError, ValueError):
                    self._fault = f"sent {header!r}, which is no reply to a request"
                    break
                if kind in ("answer", "error"):
                    self._running.pop(serial, request).ended.set()
                request.received.put((kind, value, body[text_size:]))
        self.alive = False
        self._abandon_all()

    def _abandon_all(self) -> None:
        for request in list(self._running.values()):
            request.ended.set()
            request.received.put(None)
