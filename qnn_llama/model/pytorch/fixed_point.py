"""The HTP's arithmetic in PyTorch: sums that are the same in any order, and lose only what the HTP's lose.

PyTorch adds in another order for each width of graph and each place in the cache. In float32 that tips a few
roundings, those tip more, and a token would depend on how its prompt was chunked and on whether it was drafted.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from qnn_llama.model.quantized import SUM_STEP, Encoding, Matrix, Weight, vector_encoding

Kernel = Callable[..., Any]  # of tensors, to one or a tuple of them
# Sums, and functions whose vector and scalar code may differ in the last bit.
_INEXACT_OPS = frozenset(
    {"matmul", "piece_products", "rms_norm", "layer_norm", "sigmoid", "tanh", "gelu", "exp"}
)
# Masked scores lie further than this below a row's highest, and their number mustn't show in its sum.
_NEGLIGIBLE_SCORE = -19.0
_SCRATCH_ELEMENTS = 1 << 20
_FEW_ROWS = 64  # of input; up to here a product waits for its weights, not for arithmetic


@cache
def has_byte_products() -> bool:
    """Whether PyTorch has a quick product of int8 matrices on this processor."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


class QuantizedWeights:
    """Keeps matrices as integers, a quarter of the memory.

    Where the processor can't multiply bytes, a few rows at a time are widened for each product.
    """

    def __init__(self, weights: Iterable[tuple[str, Weight]], half: bool) -> None:
        self._vectors: dict[tuple[str, bool], torch.Tensor] = {}
        self._matrices: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._scratch = torch.empty(_SCRATCH_ELEMENTS, dtype=torch.float64)
        for name, weight in weights:
            if isinstance(weight, Matrix):
                self._matrices[name] = torch.from_numpy(weight.expanded()), torch.from_numpy(weight.scales)
            else:
                for in_half in (False, True):
                    encoding = vector_encoding(weight, "float16" if half or in_half else "uint16")
                    self._vectors[name, in_half] = torch.from_numpy(encoding.decode(encoding.encode(weight)))

    def vector(self, name: str, half: bool = False) -> torch.Tensor:
        """`half` is for an op in float16."""
        return self._vectors[name, half]

    def product(self, name: str, rows: range, source: Encoding) -> Kernel:
        """x [1, 1, T, in], in the encoding `source`, to x times those rows of a matrix [out, in]."""
        codes, scales = (tensor[rows.start : rows.stop] for tensor in self._matrices[name])
        sums, step = self._sums(codes), torch.tensor(source.scale)
        if source.dtype == "float16":
            return lambda x: sums(x.double()).float().mul_(scales)
        if source.dtype == "uint8":
            factors = scales * step
            return lambda x: sums(x.div(step).round_()).mul_(factors)
        if codes.dtype == torch.int16:
            factors = scales * step * SUM_STEP**2
            return lambda x: (sums(x.div(step).round_().double()) / SUM_STEP**2).floor_().float() * factors
        factors = scales * step * SUM_STEP
        if has_byte_products():
            return _byte_product(codes, factors, source)
        steps = torch.stack([step * SUM_STEP, step]).view(2, 1, 1, 1)

        def by_bytes(x: torch.Tensor) -> torch.Tensor:
            """Float32 sums products of bytes exactly, so the high and the low byte go through apart."""
            both = x.div(steps).round_()  # [2, 1, T, in]
            high, whole = both.chunk(2)
            whole.sub_(high, alpha=SUM_STEP)
            high, low = sums(both).chunk(2)
            return low.div_(SUM_STEP).floor_().add_(high).mul_(factors)

        return by_bytes

    def _sums(self, codes: torch.Tensor) -> Kernel:
        scratch = self._scratch.view(torch.float32 if codes.dtype == torch.int8 else torch.float64)
        blocks = [
            (block, scratch[: block.numel()].view(block.shape))
            for block in codes.split(_SCRATCH_ELEMENTS // codes.shape[1])
        ]

        def sums(x: torch.Tensor) -> torch.Tensor:
            columns = x.flatten(0, -2).T  # [in, rows]
            if columns.shape[1] <= _FEW_ROWS:
                # With the matrix on the left, each thread multiplies the rows it widened. Fetching them from
                # another core's cache makes decoding three times slower where cores share none.
                parts = [(widened.copy_(block) @ columns).T for block, widened in blocks]
            else:
                parts = [columns.T @ widened.copy_(block).T for block, widened in blocks]
            whole = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, -1)
            return whole.view(*x.shape[:-1], -1)

        return sums


def _byte_product(codes: torch.Tensor, factors: torch.Tensor, source: Encoding) -> Kernel:
    """Each 16-bit input code is 256 * high + low + 0x8080, with both bytes signed."""
    step = torch.tensor(source.scale)
    row_sums = torch._int_mm(codes, codes.new_ones(codes.shape[1], 2))[:, 0]
    offsets = (0x8080 - source.zero_point) * row_sums.long()
    whole_steps, remainders = (offsets >> 8).int(), (offsets & 255).int()

    def product(x: torch.Tensor) -> torch.Tensor:
        inputs = x.flatten(0, -2).div(step).round_().int().add_(source.zero_point)
        both = torch.cat([inputs >> 8, inputs & 255]).sub_(128).to(torch.int8)
        sums = torch._int_mm(codes, both.T).T if len(both) <= _FEW_ROWS else torch._int_mm(both, codes.T)
        high, low = sums.contiguous().chunk(2)
        floored = low.add_(remainders).bitwise_right_shift_(8).add_(high).add_(whole_steps)
        return floored.float().mul_(factors).view(*x.shape[:-1], -1)

    return product


def in_any_order(op: str, kernel: Kernel) -> Kernel:
    """In float64 the order of a sum is too slight to tip a rounding."""
    if op == "softmax":
        return lambda x: kernel(_without_negligible(x).double()).float()
    if op in _INEXACT_OPS:
        return lambda *inputs: kernel(*[x.double() for x in inputs]).float()
    return kernel


def _without_negligible(scores: torch.Tensor) -> torch.Tensor:
    return functional.threshold(scores - scores.amax(-1, keepdim=True), _NEGLIGIBLE_SCORE, -math.inf)
