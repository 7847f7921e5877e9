"""A pack's embedding, read a row at a time, so that it takes no memory of the process's own."""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open

from qnn_llama.bundle.weights import weights_of
from qnn_llama.errors import BundleError
from qnn_llama.files import stamp
from qnn_llama.model.config import EMBEDDING
from qnn_llama.model.quantized import Matrix
from qnn_llama.model.steps import Floats


class StoredEmbedding:
    def __init__(self, files: Sequence[Path]) -> None:
        self._parts = [_Part(path) for path in files]
        self._starts = np.cumsum([0, *(part.rows for part in self._parts)])

    def __call__(self, tokens: Sequence[int]) -> Floats:
        found = zip(tokens, self._starts.searchsorted(tokens, side="right") - 1, strict=True)
        return np.concatenate([self._parts[at].row(token - int(self._starts[at])) for token, at in found])


class _Part:
    """It isn't kept mapped, as a copy over a mapped file ends the process."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._stamp = stamp(self._file.fileno())
        with safe_open(path, "numpy") as file:
            self.rows = file.get_slice(f"{EMBEDDING}:scales").get_shape()[0]
            self._first_rows = {name: file.get_slice(name)[:1] for name in file.offset_keys()}

    def row(self, row: int) -> Floats:
        arrays, start = {}, self._stamp[0]
        with self._lock:
            for name, first in reversed(self._first_rows.items()):  # the tensors end where the file does
                start -= self.rows * first.nbytes
                self._file.seek(start + row * first.nbytes)
                arrays[name] = np.empty_like(first)
                self._file.readinto(arrays[name].data)
        if stamp(self._file.fileno()) != self._stamp:
            raise BundleError(
                f"{self._file.name} has changed since it was opened. Wait until it is whole, and load it again."
            )
        matrix = weights_of(arrays)[EMBEDDING]
        assert isinstance(matrix, Matrix)
        return matrix.real()
