"""GPTQ (arXiv 2210.17323): round a column at a time, and let the columns still to come make up for its error.

Given the loss's curvature over the outputs too, later rows make up for earlier rows (as in YAQA, arXiv 2505.22988).
"""

import numpy as np
import torch

from qnn_llama.model.quantized import Matrix
from qnn_llama.quantizers.products import divided, factor
from qnn_llama.quantizers.rounding.grids import choose_grid

_OUTPUT_DAMPING = 0.1  # gradients are heavy-tailed, so their second moment is the noisier estimate
_COLUMN_BLOCK = 128
_ROW_GROUPS = 8


class Curvature:
    """A second moment H [n, n], factored so that errors can be passed on in order of falling importance.

    Its diagonal grows by the share `damping`, or errors would be pushed into directions that the calibration text
    happened not to use.
    """

    def __init__(self, moment: torch.Tensor, damping: float = 0.01) -> None:
        self.order = moment.diagonal().argsort(descending=True, stable=True)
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


def quantize(
    weight: torch.Tensor, format: str, inputs: Curvature, outputs: torch.Tensor | None = None
) -> Matrix:
    """`outputs` is the second moment [out, out] of the loss's gradient at this matrix's output."""
    if outputs is None:
        return _quantize_rows(weight, format, inputs)
    rows = Curvature(outputs, _OUTPUT_DAMPING)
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
    grid = choose_grid(weight, format, inputs.importance)
    low, high = grid.limits
    columns = weight.shape[1]
    # [in, out], so that each column of the matrix is contiguous
    original, steps = weight.T[inputs.order], grid.steps(columns).T[inputs.order]
    errors, codes = factor(torch.empty_like(original)), torch.empty_like(original)
    for start in range(0, columns, _COLUMN_BLOCK):
        stop = min(start + _COLUMN_BLOCK, columns)
        feedback = inputs.feedback(start, stop)
        targets = original[start:stop] + factor(feedback[:, :start]) @ errors[:start]
        within, block_errors = feedback[:, start:], torch.empty_like(targets)
        for offset, index in enumerate(range(start, stop)):
            target = torch.addmv(targets[offset], block_errors[:offset].T, within[offset, :offset])
            code = torch.div(target, steps[index], out=codes[index]).round_().clamp_(low, high)
            torch.addcmul(original[index], code, steps[index], value=-1, out=block_errors[offset])
        errors[start:stop] = block_errors
    return grid.matrix(codes[inputs.order.argsort()].T.contiguous())
