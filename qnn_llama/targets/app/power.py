"""Votes for the NPU's clocks while calls come, and takes the vote back a second after the last."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 1.0
_IDLE_MODE = "extreme_power_saver"  # the one mode that sets no floor for the clocks


class Power:
    """Loading has voted for `mode`. A thread watches only while the vote is up."""

    def __init__(self, mode: str, vote: Callable[[str], None]) -> None:
        self._mode, self._vote, self._changed = mode, vote, threading.Condition()
        self._deadline: float | None = None  # None while the vote is low
        self._raised()

    @contextmanager
    def during(self) -> Iterator[None]:
        with self._changed:
            if self._deadline is None:
                self._vote(self._mode)
            try:
                yield
            finally:
                self._raised()

    def close(self) -> None:
        """`vote` isn't called afterwards."""
        with self._changed:
            self._vote, self._deadline = lambda mode: None, None
            self._changed.notify()

    def _raised(self) -> None:
        was_low, self._deadline = self._deadline is None, time.monotonic() + _PATIENCE_SECONDS
        if was_low:
            # No daemon, which the interpreter's exit could end inside ONNX Runtime.
            threading.Thread(target=self._lower_when_idle, name="qnn-llama power").start()

    def _lower_when_idle(self) -> None:
        with self._changed:
            while self._deadline and (left := self._deadline - time.monotonic()) > 0:
                self._changed.wait(left)
            self._vote(_IDLE_MODE)
            self._deadline = None
