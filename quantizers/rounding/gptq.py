"""GPTQ (arXiv 2210.17323): round a column at a time, and let the columns still to come make up for its error.

A block's scale is chosen when its turn comes, by rounding the block with each of a few.
Given the loss's curvature over the outputs too, later rows make up for earlier rows (as in YAQA, arXiv 2505.22988).
"""

import numpy as np
import torch

from qnn_llama.model.quantized import BLOCK_LEVELS, Matrix
from qnn_llama.quantizers.products import divided, factor
from qnn_llama.quantizers.recipes.recipe import BLOCK_GROUP, block_of
from qnn_llama.quantizers.rounding.grids import Grid, choose_grid, covering_step

_COLUMN_BLOCK = 128
_ROW_GROUPS = 8
_LEVEL_CHANGES = (0, -1, 1, -2, 2)  # from the level that just covers a block
# Of the step that covers a row's largest block. Clipping that block gives the others finer levels.
_TOP_LEVEL = 0.96
# A column this many times as important as its block's median, such as a spiking neuron's, is worth trying every level
# for: one of them nearly hits its weight.
_DOMINANT = 8.0


class Curvature:
    """A second moment H [n, n], factored so that errors can be passed on in order of falling importance.

    Its diagonal grows by the share `damping`, or errors would be pushed into directions that the calibration text
    happened not to use. If `blocked`, the columns of each block stay together in that order.
    """

    def __init__(self, moment: torch.Tensor, damping: float = 0.01, *, blocked: bool = False) -> None:
        self.blocked = blocked
        self.order = _falling(moment.diagonal(), (BLOCK_GROUP, BLOCK_GROUP // 2, 1) if blocked else (1,))
        backwards = self.order.flip(0)
        damped = moment[backwards[:, None], backwards]
        diagonal = damped.diagonal()
        diagonal += damping * (diagonal + diagonal.median()) / 2 + 1e-4 * diagonal.mean() + 1e-20
        # In `order`, H = factor @ factor.T with factor upper triangular, so no inverse is needed.
        lower, failed = torch.linalg.cholesky_ex(damped)
        while failed and diagonal.isfinite().all():  # rounding left it short of positive definite
            diagonal *= 1 + 4 * damping
            lower, failed = torch.linalg.cholesky_ex(damped)
        del damped, diagonal
        self._factor = lower.flip(0, 1)
        # An error at index j costs importance[j] * error**2, once the later indices have made up for it.
        self.importance = torch.empty_like(self._factor[0])
        self.importance[self.order] = self._factor.diagonal().square()

    def whitened(self, moment: torch.Tensor) -> torch.Tensor:
        """A moment [m, n] of something with the inputs, as its moment with uncorrelated inputs of unit size."""
        return divided(moment[:, self.order], self._factor.T, upper=False)

    def as_weights(self, whitened: torch.Tensor) -> torch.Tensor:
        """Weights [m, n] on those uncorrelated inputs, as weights on the real ones."""
        return divided(whitened, self._factor, upper=True)[:, self.order.argsort()]

    def feedback(self, start: int, stop: int) -> torch.Tensor:
        """[stop - start, stop]: how much of each earlier error is added to these indices before rounding."""
        return (self._factor[:stop, start:stop] / self._factor.diagonal()[start:stop]).T.contiguous()

    def group_feedback(self, start: int, stop: int) -> torch.Tensor:
        """[stop - start, start]: the same for indices that are rounded all at once."""
        own, earlier = self._factor[start:stop, start:stop], self._factor[:start, start:stop]
        return torch.linalg.solve_triangular(own, earlier, upper=True, left=False).T


def _falling(values: torch.Tensor, sizes: tuple[int, ...]) -> torch.Tensor:
    """The indices, with runs of each size sorted by their sums within the runs of the size before."""
    order, outer = torch.arange(len(values), device=values.device), len(values)
    for size in sizes:
        runs = order.view(-1, outer // size, size)
        ranks = values[runs].sum(2, keepdim=True).argsort(dim=1, descending=True, stable=True)
        order, outer = runs.take_along_dim(ranks, 1).flatten(), size
    return order


def quantize(weight: torch.Tensor, format: str, inputs: Curvature, rows: Curvature | None = None) -> Matrix:
    """`rows` is of the loss's gradient at this matrix's output."""
    if rows is None:
        return _quantize_rows(weight, format, inputs)
    ordered = weight[rows.order]
    errors, parts = torch.empty_like(ordered), []
    size = -(-len(weight) // _ROW_GROUPS)
    for start in range(0, len(weight), size):
        stop = min(start + size, len(weight))
        targets = ordered[start:stop] + rows.group_feedback(start, stop) @ errors[:start]
        parts.append(_quantize_rows(targets, format, inputs))
        errors[start:stop] = ordered[start:stop] - torch.from_numpy(parts[-1].real()).to(weight.device)
    return Matrix.stacked(parts).rows(np.argsort(rows.order.cpu().numpy()))


def _quantize_rows(weight: torch.Tensor, format: str, inputs: Curvature) -> Matrix:
    (rows, columns), block = weight.shape, block_of(format)
    if block:
        assert inputs.blocked
        grid = Grid(4, covering_step(weight) * (_TOP_LEVEL / BLOCK_LEVELS))
    else:
        grid = choose_grid(weight, format, inputs.importance)
    # [in, out], so that each column of the matrix is contiguous, and in units of the rows' scales
    original, importance = weight.T[inputs.order].div_(grid.scales), inputs.importance[inputs.order]
    errors, codes, levels = factor(torch.empty_like(original)), torch.empty_like(original), []
    for start in range(0, columns, _COLUMN_BLOCK):
        stop = min(start + _COLUMN_BLOCK, columns)
        feedback = inputs.feedback(start, stop)
        targets = original[start:stop] + factor(feedback[:, :start]) @ errors[:start]
        within, size = feedback[:, start:], block or BLOCK_GROUP
        for first in range(0, stop - start, size):
            run, at = slice(first, first + size), slice(start + first, min(start + first + size, stop))
            tried = _levels_to_try(targets[run], importance[at]) if block else weight.new_ones(1, rows)
            codes[at], level = _round_run(
                original[at], targets[run], within[run, run], importance[at], tried, grid
            )
            errors[at] = made = original[at] - codes[at] * level
            targets[run.stop :].addmm_(within[run.stop :, run], made)
            levels.append(level)
    if block:
        grid = Grid(4, grid.scales, torch.stack(levels)[inputs.order[::block].argsort()].T.contiguous())
    return grid.matrix(codes[inputs.order.argsort()].T.contiguous())


def _levels_to_try(targets: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """[choices, out], for a block [in, out]."""
    if importance.max() > _DOMINANT * importance.median():
        return torch.arange(1, BLOCK_LEVELS + 1).to(targets)[:, None].expand(-1, targets.shape[1])
    changes = targets.new_tensor(_LEVEL_CHANGES)[:, None]
    return (covering_step(targets.T).round() + changes).clamp_(1, BLOCK_LEVELS)


def _round_run(
    original: torch.Tensor,
    targets: torch.Tensor,
    feedback: torch.Tensor,
    importance: torch.Tensor,
    levels: torch.Tensor,
    grid: Grid,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes [in, out] of some columns, and which of `levels` [choices, out] gave each row the least error."""
    low, high = grid.limits
    # [in, choices * out], in units of the steps
    errors, wanted = ((each[:, None] / levels).flatten(1) for each in (original, targets))
    codes = torch.empty_like(wanted)
    for index, (want, code, error) in enumerate(zip(wanted, codes, errors, strict=True)):
        want.addmv_(errors[:index].T, feedback[index, :index])
        error -= torch.round(want, out=code).clamp_(low, high)
    costs = (importance @ wanted.sub_(codes).square_()).view(levels.shape) * levels.square()
    best = costs.min(0, keepdim=True).indices
    return codes.view(-1, *levels.shape).take_along_dim(best[None], 1)[:, 0], levels.gather(0, best)[0]
