"""Chooses the steps that a matrix's rows are rounded to, and rounds to the nearest."""

from dataclasses import dataclass

import numpy as np
import torch

from qnn_llama.errors import CheckpointError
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
        return (-top - 1, top) if self.bits < 8 else (-top, top)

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


def with_codes(weight: torch.Tensor, codes: torch.Tensor, format: str) -> Matrix:
    """`weight`'s rows are multiples of those of `codes`."""
    real = codes.to(weight)
    scales = (weight * real).sum(1, dtype=torch.float64) / real.square().sum(1).clamp(min=1)
    idle = scales == 0  # QNN takes no scale of 0
    scales = scales.float().masked_fill(idle, float(scales.abs().max()) or 1.0)
    if (scales < 0).any():
        raise CheckpointError(
            "The checkpoint has a negative scale, which the NPU can't take. Use the unquantized model."
        )
    return Grid(bits_of(format), scales).matrix(real.masked_fill_(idle[:, None], 0))


def choose_grid(
    weight: torch.Tensor, format: str, importance: torch.Tensor | None = None, *, search: bool = True
) -> Grid:
    """At 4 bits, clipping a row's largest weights buys the rest a finer step.

    `importance` is per column, and for a format without blocks.
    """
    bits, block = bits_of(format), block_of(format)
    if bits > 4:
        top = Grid(bits, weight).limits[1]
        return Grid(bits, weight.abs().amax(1).clamp_(min=1e-12) / top)
    parts = weight.split(max(1, _SEARCH_ELEMENTS // weight.shape[1]))
    if block is None:
        importance = weight.new_ones(weight.shape[1]) if importance is None else importance
        shrinks = torch.linspace(0.1 * bits, 1, 21).tolist() if search else [1.0]
        return Grid(bits, torch.cat([_best_step(rows, importance, shrinks, bits) for rows in parts]))
    grids = [_block_grid(rows.unflatten(1, (-1, block)), search) for rows in parts]
    return Grid(4, torch.cat([scales for scales, _ in grids]), torch.cat([levels for _, levels in grids]))


def covering_step(values: torch.Tensor, bits: int = 4) -> torch.Tensor:
    reach = 1 << bits - 1
    return (values.amax(-1) / (reach - 1)).maximum(values.amin(-1) / -reach).clamp_(min=1e-12)


def _error(values: torch.Tensor, steps: torch.Tensor, importance: torch.Tensor, bits: int) -> torch.Tensor:
    scaled, reach = values / steps[..., None], 1 << bits - 1
    return (
        scaled.sub_(scaled.round().clamp_(-reach, reach - 1)).square_().mul_(importance).sum(-1)
        * steps.square()
    )


def _best_of(
    values: torch.Tensor, candidates: torch.Tensor, importance: torch.Tensor, bits: int = 4
) -> torch.Tensor:
    """`candidates` is [choices, ...] for values [..., n]."""
    errors = torch.stack([_error(values, steps, importance, bits) for steps in candidates])
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]


def _best_step(rows: torch.Tensor, importance: torch.Tensor, shrinks: list[float], bits: int) -> torch.Tensor:
    covering = covering_step(rows, bits)
    return _best_of(rows, torch.stack([covering * shrink for shrink in shrinks]), importance, bits)


def _block_grid(blocks: torch.Tensor, search: bool) -> tuple[torch.Tensor, torch.Tensor]:
    covering = covering_step(blocks)  # [rows, blocks]
    scales = covering.amax(1, keepdim=True) / BLOCK_LEVELS * (0.93 if search else 1)
    levels = [((covering / scales).round() + change).clamp_(1, BLOCK_LEVELS) for change in (0, -2, -1, 1)]
    steps = _best_of(blocks, torch.stack(levels[: None if search else 1]) * scales, blocks.new_ones(1))
    return scales[:, 0], (steps / scales).round()
