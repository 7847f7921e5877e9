"""The states of one conversation, and snapshots of them from which it can go on after an undo or an edit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_llama.errors import EngineError
from qnn_llama.model.ports import State
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheEntries, Floats

MAX_SNAPSHOTS = 8
Held = dict[str, NDArray[Any]]  # by state: codes if it has an encoding, else float32


class States:
    """No array is ever changed in place, so a snapshot is just the arrays that a step started from."""

    def __init__(self, states: Sequence[State], encodings: Mapping[str, Encoding]) -> None:
        self._states, self._encodings = states, encodings
        self._zeros = {
            state.name: self._encoded(state, np.zeros(state.shape, np.float32)) for state in states
        }
        self._length, self._current = 0, self._zeros
        self._snapshots: dict[int, Held] = {}  # by length, shortest first
        self._before_drafts: dict[int, Held] = {}  # one more, until the next step

    def resumable(self, length: int) -> int:
        known = (0, self._length, *self._snapshots, *self._before_drafts)
        return max(each for each in known if each <= length) if self._states else length

    def at(self, length: int) -> Held:
        return (
            self._current
            if length == self._length
            else (self._snapshots | self._before_drafts).get(length, self._zeros)
        )

    def check_finite(self, outputs: Held) -> None:
        """Quantized logits can't show that a state went wrong, and it would spoil every later token."""
        for state in self._states:
            if state.update == "replace" and not _is_finite(outputs[state.name]):
                raise EngineError(
                    f"The model's state {state.name} has numbers that aren't finite. "
                    "Check its bundle with `qnn-llama verify`."
                )

    def advance(self, length: int, count: int, outputs: Held, has_drafts: bool = False) -> None:
        """After a step of `count` tokens from `length`."""
        before, after = self.at(length), {}
        for state in self._states:
            output, rows = outputs[state.name], state.shape[2]
            if state.update == "append":
                output = np.concatenate([before[state.name], output[:, :, :count]], 2)[:, :, -rows:]
            after[state.name] = output.copy()
        self._snapshots = {start: held for start, held in self._snapshots.items() if start <= length}
        # A prefill starts where a turn does, which is where undo and editing come back to.
        if count > 1 and length and not has_drafts:
            self._snapshots[length] = before
        if len(self._snapshots) > MAX_SNAPSHOTS:
            del self._snapshots[_least_missed(list(self._snapshots))]
        self._before_drafts = {length: before} if has_drafts else {}
        self._length, self._current = length + count, after

    def read(self, length: int) -> CacheEntries:
        held, encodings = self.at(length), self._encodings
        return {
            name: encodings[name].decode(v) if name in encodings else v.copy() for name, v in held.items()
        }

    def write(self, length: int, entries: CacheEntries) -> None:
        given = {s.name: self._encoded(s, entries[s.name]) for s in self._states} if length else self._zeros
        self._length, self._current, self._snapshots, self._before_drafts = length, given, {}, {}

    def _encoded(self, state: State, real: Floats) -> NDArray[Any]:
        return self._encodings[state.name].encode(real) if state.name in self._encodings else real.copy()


def _is_finite(values: NDArray[Any]) -> bool:
    if values.dtype == np.float16:  # numpy's isfinite isn't vectorized for these
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())


def _least_missed(lengths: list[int]) -> int:
    """The snapshot that is nearest to the one before it, for how far back they lie. Old ones thus thin out."""
    pairs = zip([0, *lengths], lengths[:-1], strict=False)
    return min(pairs, key=lambda pair: (pair[1] - pair[0]) / (lengths[-1] - pair[0]))[1]
