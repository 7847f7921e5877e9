"""Quantized values as QNN defines them: activation encodings and weight matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.steps import Floats

NpuDataType = Literal["uint8", "uint16", "float16"]
DataType = Literal[NpuDataType, "float32"]
# QNN takes larger blocks too, but what it compiles for them crashes at some sizes, such as 576 inputs in 64s.
# Blocks of 8 compile, but on the emulator a row of 32 inputs gets wrong sums.
Format = Literal["int2", "int4", "int4_block16", "int4_block32", "int8", "int16", "float16", "mixed"]
BLOCK_LEVELS = 16  # LPBQ's block scales are whole numbers from 1 to this
# With 16-bit inputs the HTP floors a product's sums to a multiple of this; of its square with 16-bit weights.
SUM_STEP = 256
HALF_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Range:
    """What calibration saw of a quantity, as (lowest, highest).

    A sequence's first token is kept apart: its values can be hundreds of times the others', but they
    depend on its id alone, so they need little room for surprises.
    """

    first: tuple[float, float]
    later: tuple[float, float]
    # Noise of variance v on every value adds about v * sensitivity to the KL. Zero if it wasn't measured.
    sensitivity: float = 0.0
    spread: float = 0.0  # the later tokens' root mean square. Measured only for attention's values
    usual: float = 0.0  # what 19 of 20 later tokens stay within, in every passage. Measured only for keys


@dataclass(frozen=True)
class Encoding:
    """real = scale * (code - zero_point). A tensor of floats has no use for either."""

    dtype: DataType
    scale: float = 1.0
    zero_point: int = 0

    @classmethod
    def covering(cls, low: float, high: float, dtype: DataType, *, symmetric: bool = False) -> "Encoding":
        """The finest encoding that holds low, high and an exact zero."""
        if dtype == "float16":
            return cls(dtype)
        top = np.iinfo(dtype).max
        low, high = min(low, 0.0), max(high, 0.0, low + 1e-8)
        if symmetric:
            return cls(dtype, float(np.float32(max(-low, high) / (top // 2))), top // 2 + 1)
        scale = float(np.float32((high - low) / top))
        return cls(dtype, scale, min(top, round(-low / scale)))

    @classmethod
    def of_pattern(cls, dtype: DataType) -> "Encoding":
        """It holds zeros, ones and the first token's gain exactly."""
        codes = 256 if dtype == "uint8" else 65536
        return cls(dtype) if dtype == "float16" else cls(dtype, 4 / codes, codes // 2)

    def aligned(self) -> "Encoding":
        """Nearly the same range, with a zero point whose share of a product's sums needs no rounding."""
        if self.dtype != "uint16" or self.zero_point % SUM_STEP == 0:
            return self
        steps = self.zero_point // SUM_STEP
        zero = SUM_STEP * (steps + (self.zero_point < self.top // 2))  # towards the middle
        stretch = max(self.zero_point / zero, (self.top - self.zero_point) / (self.top - zero))
        return Encoding(self.dtype, float(np.float32(self.scale * stretch)), zero)

    @property
    def top(self) -> int:
        return int(np.iinfo(self.dtype).max)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest real number that integer codes can hold."""
        return -self.zero_point * self.scale, (self.top - self.zero_point) * self.scale

    def encode(self, real: Floats) -> NDArray[Any]:
        if self.dtype == "float16":
            return np.clip(real, -HALF_MAX, HALF_MAX).astype(np.float16)
        codes = np.rint(real / np.float32(self.scale)) + np.float32(self.zero_point)
        return np.clip(codes, 0, self.top).astype(self.dtype)

    def decode(self, codes: NDArray[Any]) -> Floats:
        return (codes.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


@dataclass(frozen=True)
class Matrix:
    """weight[row, column] = codes[row, column] * scales[row] * block_scales[row, column // block]"""

    codes: NDArray[Any]  # [out, in]: int8 for 2 to 8 bits, int16 or float16 for 16
    scales: Floats  # [out]
    bits: int
    block_scales: NDArray[np.uint8] | None = None  # [out, in / block], 1 to 16: LPBQ's second level

    @classmethod
    def stacked(cls, parts: Sequence["Matrix"]) -> "Matrix":
        codes, scales = np.concatenate([p.codes for p in parts]), np.concatenate([p.scales for p in parts])
        blocks = [part.block_scales for part in parts if part.block_scales is not None]
        return cls(codes, scales, parts[0].bits, np.concatenate(blocks) if blocks else None)

    def rows(self, rows: slice | NDArray[np.intp]) -> "Matrix":
        blocks = None if self.block_scales is None else self.block_scales[rows]
        return Matrix(self.codes[rows], self.scales[rows], self.bits, blocks)

    def expanded(self) -> NDArray[Any]:
        """Codes on each row's own grid. LPBQ's products fit in 8 bits, which is how the HTP runs them."""
        if self.block_scales is None:
            return self.codes
        blocks = self.codes.reshape(*self.block_scales.shape, -1)
        return (blocks * self.block_scales[..., None].astype(np.int8)).reshape(self.codes.shape)

    def without_blocks(self) -> "Matrix":
        return self if self.block_scales is None else Matrix(self.expanded(), self.scales, 8)

    def by_width(self) -> list["Matrix"]:
        """Runs of rows that the NPU takes as one. 8 bits with blocks means that many rows have 4 bits and blocks."""
        if self.bits != 8 or self.block_scales is None:
            return [self]
        narrow = (self.codes.max(1) < 8) & (self.codes.min(1) >= -8)
        # A row of zeros among wide ones needn't end their run.
        narrow = np.repeat(np.logical_and.reduceat(narrow, range(0, len(narrow), 64)), 64)[: len(narrow)]
        edges = [0, *np.flatnonzero(np.diff(narrow)) + 1, len(narrow)]
        runs = ((self.rows(slice(start, stop)), narrow[start]) for start, stop in pairwise(edges))
        return [replace(run, bits=4) if is_narrow else run.without_blocks() for run, is_narrow in runs]

    def real(self) -> Floats:
        return np.multiply(self.expanded(), self.scales[:, None], dtype=np.float32)


# Norm weights and biases stay float32 until a graph is lowered: they are tiny, and cheap to encode.
Weight = Matrix | Floats


def vector_encoding(weight: Floats, dtype: DataType) -> Encoding:
    return Encoding.covering(float(weight.min()), float(weight.max()), dtype)


def is_half(encodings: Mapping[str, Encoding]) -> bool:
    """A model is float16 throughout, or not at all."""
    return next(iter(encodings.values())).dtype == "float16"
