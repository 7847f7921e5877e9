"""Chooses the steps that a matrix's rows are rounded to, and rounds to the nearest."""

from dataclasses import dataclass

import numpy as np
import torch

from qnn_llama.model.quantized import BLOCK_LEVELS, HALF_MAX, Matrix
from qnn_llama.quantizers.recipes.recipe import bits_of, block_of

_SEARCH_ELEMENTS = 1 << 18  # rows are searched a few at a time, within the CPU's cache


@dataclass(frozen=True)
class Grid:
    bits: int
    scales: torch.Tensor  # [out]
    block_scales: torch.Tensor | None = None  # [out, in / block]

    @property
    def limits(self) -> tuple[int, int]:
        # The HTP multiplies by 16-bit weights in two signed bytes, which can't express the top 128 codes.
        top = 2 ** (self.bits - 1) - 1 - 128 * (self.bits == 16)
        return (-8, top) if self.bits == 4 else (-top, top)

    def steps(self, columns: int) -> torch.Tensor:
        """[out, in]"""
        if self.block_scales is None:
            return self.scales[:, None].expand(-1, columns)
        steps = self.scales[:, None] * self.block_scales
        return steps.repeat_interleave(columns // steps.shape[1], 1)

    def nearest(self, weight: torch.Tensor) -> torch.Tensor:
        return (weight / self.steps(weight.shape[1])).round_().clamp_(*self.limits)

    def matrix(self, codes: torch.Tensor) -> Matrix:
        blocks = None if self.block_scales is None else self.block_scales.to(torch.uint8).cpu().numpy()
        integers = codes.to(torch.int16 if self.bits == 16 else torch.int8)
        return Matrix(integers.cpu().numpy(), self.scales.cpu().numpy(), self.bits, blocks)


def round_to_nearest(weight: torch.Tensor, format: str, *, search: bool = True) -> Matrix:
    if format == "float16":
        halves = weight.clamp(-HALF_MAX, HALF_MAX).half().cpu().numpy()
        return Matrix(halves, np.ones(len(weight), np.float32), 16)
    grid = choose_grid(weight, format, search=search)
    return grid.matrix(grid.nearest(weight))


def choose_grid(
    weight: torch.Tensor, format: str, importance: torch.Tensor | None = None, *, search: bool = True
) -> Grid:
    """At 4 bits, clipping a row's largest weights buys the rest a finer step. `importance` is per column."""
    bits, block = bits_of(format), block_of(format)
    if bits > 4:
        top = Grid(bits, weight).limits[1]
        return Grid(bits, weight.abs().amax(1).clamp_(min=1e-12) / top)
    importance = weight.new_ones(weight.shape[1]) if importance is None else importance
    parts = weight.split(max(1, _SEARCH_ELEMENTS // weight.shape[1]))
    if block is None:
        shrinks = torch.linspace(0.4, 1, 21).tolist() if search else [1.0]
        return Grid(4, torch.cat([_best_step(rows, importance, shrinks) for rows in parts]))
    by_block = importance.view(-1, block)
    grids = [_block_grid(rows.unflatten(1, (-1, block)), by_block, search) for rows in parts]
    return Grid(4, torch.cat([scales for scales, _ in grids]), torch.cat([levels for _, levels in grids]))


def _covering_step(values: torch.Tensor) -> torch.Tensor:
    return (values.amax(-1) / 7).maximum(values.amin(-1) / -8).clamp_(min=1e-12)


def _error(values: torch.Tensor, steps: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    scaled = values / steps[..., None]
    return scaled.sub_(scaled.round().clamp_(-8, 7)).square_().mul_(importance).sum(-1) * steps.square()


def _best_of(values: torch.Tensor, candidates: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """`candidates` is [choices, ...] for values [..., n]."""
    errors = torch.stack([_error(values, steps, importance) for steps in candidates])
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]


def _best_step(rows: torch.Tensor, importance: torch.Tensor, shrinks: list[float]) -> torch.Tensor:
    covering = _covering_step(rows)
    return _best_of(rows, torch.stack([covering * shrink for shrink in shrinks]), importance)


def _block_grid(
    blocks: torch.Tensor, importance: torch.Tensor, search: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    covering = _covering_step(blocks)  # [rows, blocks]
    scales = covering.amax(1, keepdim=True) / BLOCK_LEVELS * (0.93 if search else 1)
    levels = [((covering / scales).round() + change).clamp_(1, BLOCK_LEVELS) for change in (0, -2, -1, 1)]
    steps = _best_of(blocks, torch.stack(levels[: None if search else 1]) * scales, importance)
    return scales[:, 0], (steps / scales).round()
