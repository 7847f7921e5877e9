"""What a matrix sees of its input, and the change to its weights that best undoes the error of all before it.

The inputs of the quantized model have drifted from the float model's. Least squares finds the weights that map
the drifted inputs to the float model's outputs (as GPTAQ does, arXiv 2504.02692), and GPTQ then rounds those.
"""

import torch

from qnn_llama.quantizers.products import add_moment, add_square, factor, mirrored
from qnn_llama.quantizers.rounding.gptq import Curvature

# Text of another kind has another moment, so far more damping pays than its noise alone would call for.
USUAL_DOUBT = 0.8
HEAD_DOUBT = 0.15
_TRUSTED_TOKENS = 32768  # more than these lessen the noise, but bring other text no nearer


class InputStatistics:
    """A moment's noise goes as the root of its columns over its tokens, and `doubt` times that is its damping."""

    def __init__(self, doubt: float = USUAL_DOUBT, *, blocked: bool = False) -> None:
        self._doubt, self._blocked, self._tokens = doubt, blocked, 0
        self._moment: torch.Tensor | None = None
        self._drifts: list[torch.Tensor | None] = [None, None]  # of the even and of the odd samples
        self._drift_is_of_output = False
        self._curvature: Curvature | None = None

    def add(
        self, inputs: torch.Tensor, drift: torch.Tensor | None = None, *, of_output: bool = False
    ) -> None:
        """One sample: inputs [T, in]; drift is float minus quantized, of the input or of the output [T, out]."""
        inputs, self._tokens = factor(inputs), self._tokens + len(inputs)
        self._moment = add_square(self._moment, inputs)
        if drift is not None:
            self._drifts = [self._drifts[1], add_moment(self._drifts[0], drift, inputs)]
            self._drift_is_of_output = of_output

    @property
    def curvature(self) -> Curvature:
        """Reading it ends the adding."""
        if self._curvature is None:
            assert self._moment is not None
            damping = self._doubt * (len(self._moment) / min(self._tokens, _TRUSTED_TOKENS)) ** 0.5
            self._curvature = Curvature(mirrored(self._moment), damping, blocked=self._blocked)
            self._moment = None
            self._drifts = [half if half is None else self._curvature.whitened(half) for half in self._drifts]
        return self._curvature

    def corrected(self, weight: torch.Tensor) -> torch.Tensor:
        """Fitted in full, the correction would learn noise. It is kept as far as the two halves agree on it."""
        curvature, (even, odd) = self.curvature, self._drifts
        if even is None or odd is None:
            return weight
        if not self._drift_is_of_output:
            even, odd = ((factor(weight) @ factor(half)).float() for half in (even, odd))
        agreed = 4 * (even * odd).sum(0)
        fit = even + odd
        total = fit.square().sum(0)
        # Each input direction has its own share, steadied by the mean over all.
        share = (agreed + agreed.mean() / 4) / (total + total.mean() / 4 + 1e-30)
        return weight + curvature.as_weights(fit.mul_(share.clamp_(0, 1)))
