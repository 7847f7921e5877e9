"""The memory behind a KV cache, and the view of it that a graph gets."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qnn_llama.model.ports import KvCache
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheView, Floats

Allocate = Callable[[int, DTypeLike], NDArray[Any]]


class CacheBuffer:
    """One layer's keys or values in a flat buffer: as codes if there is an encoding, else as float32.

    A graph needs its input contiguous. Starting the view n slots later shifts every row of that input left
    by n, and each row's last n slots are then the next row's first n. Those are masked until the cache is
    full, so shift pointer can put new entries there, and nothing is ever copied.

    The cache of a sliding window may be a ring, with fewer slots than the view. It ignores the updater, and
    each new entry overwrites the oldest.
    """

    def __init__(
        self, cache: KvCache, view: CacheView, encoding: Encoding | None, allocate: Allocate = np.zeros
    ) -> None:
        self._ring = cache.ring(view.slots)
        slots, origin = (self._ring, 0) if self._ring else (view.slots, view.origin)
        self._cache, self._encoding, self._shape = cache, encoding, cache.shape(slots)
        self._size = cache.heads * cache.size * slots
        self._oldest = 0  # the first position that it still holds
        self._slot_stride = 1 if cache.axis == 3 else cache.size
        zero = self._encoded(np.zeros(1, np.float32))
        # The NPU registers each shared address that it is given, so a view that moves must not be shared.
        memory = allocate if slots and not origin else np.zeros
        self._flat = memory(self._size + origin * self._slot_stride, zero.dtype)
        if zero[0]:  # or else its pages take no memory until they are used
            self._flat.fill(zero[0])
        self._slots = self._tokens_first(self.graph_input(origin))

    def graph_input(self, start: int) -> NDArray[Any]:
        return self._flat[0 if self._ring else start * self._slot_stride :][: self._size].reshape(self._shape)

    def can_resume(self, length: int) -> bool:
        needed_from = max(0, length - (self._cache.window or length + 1) + 1)
        return not length or needed_from >= self._oldest

    def store(self, length: int, output: NDArray[Any] | None, count: int) -> None:
        """The first `count` entries of a graph's output, from position `length` on. None if it wrote them itself."""
        self._oldest = self._oldest if length else 0
        if output is not None:
            self._put(length, self._tokens_first(output)[:count])

    def move(self, source: int, target: int) -> None:
        self._slots[target % len(self._slots)] = self._slots[source % len(self._slots)]

    def read(self, length: int) -> Floats:
        held = self._slots[self._places(min(self._oldest, length), length)].swapaxes(0, 1)
        return self._encoding.decode(held) if self._encoding else held.copy()

    def write(self, length: int, entries: Floats) -> None:
        """Entries [heads, tokens, size] that end at `length`, or start at 0 and go beyond it."""
        self._oldest = max(0, length - entries.shape[1])
        self._put(self._oldest, self._encoded(entries).swapaxes(0, 1))

    def _put(self, start: int, rows: NDArray[Any]) -> None:
        stop = start + len(rows)
        self._oldest = max(self._oldest, stop - len(self._slots))
        first = max(start, self._oldest)
        self._slots[self._places(first, stop)] = rows[first - start :]

    def _places(self, start: int, stop: int) -> slice | NDArray[np.intp]:
        return np.arange(start, stop) % self._ring if self._ring else slice(start, stop)

    def _tokens_first(self, port: NDArray[Any]) -> NDArray[Any]:
        """A port's layout as [tokens, heads, size]."""
        return port[:, 0].transpose((2, 0, 1) if self._cache.axis == 3 else (1, 0, 2))

    def _encoded(self, real: Floats) -> NDArray[Any]:
        return self._encoding.encode(real) if self._encoding else real
