"""Matrix products for calibration. In bfloat16 they are up to three times as fast, for a few percent more KL."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch.nn import functional

_STRIPE = 512
_quick = ContextVar("quick", default=True)


@contextmanager
def precision(*, quick: bool) -> Iterator[None]:
    """Unless `quick`, the block's products are in float32 on every processor."""
    before = _quick.set(quick)
    try:
        yield
    finally:
        _quick.reset(before)


@cache
def _quickest_type(device: torch.device) -> torch.dtype:
    """Without instructions for it, bfloat16 is the slower."""
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.bfloat16 if device.type == "cpu" and native else torch.float32


def factor(x: torch.Tensor) -> torch.Tensor:
    return x.to(_quickest_type(x.device) if _quick.get() else torch.float32)


def add_moment(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """total + left.T @ right, for [T, m] and [T, n]. The total is float32, so rounding errors average out."""
    left, right = factor(left).T, factor(right)
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)


def add_square(total: torch.Tensor | None, rows: torch.Tensor) -> torch.Tensor:
    """total + rows.T @ rows, but only on and above the diagonal, which saves nearly half of the work."""
    rows, size = factor(rows), rows.shape[1]
    total = rows.new_zeros((size, size), dtype=torch.float32) if total is None else total
    for start in range(0, size, _STRIPE):
        stripe = slice(start, start + _STRIPE)
        add_moment(total[stripe, start:], rows[:, stripe], rows[:, start:])
    return total


def divided(values: torch.Tensor, triangle: torch.Tensor, *, upper: bool) -> torch.Tensor:
    """values @ inverse(triangle), in place. By stripes, so that nearly all of the work is matrix products."""
    solved, starts = factor(torch.empty_like(values)), range(0, len(triangle), _STRIPE // 2)
    for start in starts if upper else reversed(starts):
        stripe = slice(start, start + starts.step)
        done = slice(start) if upper else slice(stripe.stop, None)
        rest = values[:, stripe] - solved[:, done] @ factor(triangle[done, stripe])
        corner = triangle[stripe, stripe]
        values[:, stripe] = torch.linalg.solve_triangular(corner, rest, upper=upper, left=False)
        solved[:, stripe] = values[:, stripe]
    return values


def mirrored(upper: torch.Tensor) -> torch.Tensor:
    """Completes, in place, what add_square gave."""
    for start in range(_STRIPE, len(upper), _STRIPE):
        upper[start : start + _STRIPE, :start] = upper[:start, start : start + _STRIPE].T
    return upper


class QuickWeights(dict[str, torch.Tensor]):
    """Weights for an Interpreter, by name."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__({name: factor(t) if t.ndim == 2 else t for name, t in tensors.items()})

    def vector(self, name: str) -> torch.Tensor:
        return self[name]

    def multiplier(self, name: str, rows: range) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda x: functional.linear(factor(x), self[name][rows.start : rows.stop]).float()
