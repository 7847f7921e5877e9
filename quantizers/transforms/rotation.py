"""Orthogonal changes of basis that spread outliers over all channels and leave the model's function alone.

RMS norm commutes with a rotation once its weight is folded into the matrices after it (QuaRot, arXiv 2404.00456).
"""

import math

import torch


class Rotation:
    """Random signs, then a transform whose entries are all about equally large, then perhaps a reflection.

    The transform is a Kronecker product of two Hartley matrices, which exist at every size and make it cheap.
    The reflection turns `peak`, the direction of the first token's huge activations, into the constant vector:
    no other direction needs so narrow a range, and the range decides the resolution for all other tokens.
    """

    def __init__(self, size: int, peak: torch.Tensor | None = None) -> None:
        generator = torch.Generator().manual_seed(size)
        self._signs = torch.randint(2, (size,), generator=generator) * 2.0 - 1
        side = max(divisor for divisor in range(1, math.isqrt(size) + 1) if size % divisor == 0)
        self._left, self._right = _hartley(side), _hartley(size // side)
        self._mirror: torch.Tensor | None = None
        if peak is not None:
            normal = self(peak / peak.norm()) - size**-0.5
            self._mirror = torch.nn.functional.normalize(normal, dim=0)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Rotate the last axis."""
        grid = (x * self._signs).reshape(-1, len(self._left), len(self._right))
        rotated = (self._left @ (grid @ self._right)).reshape(x.shape)
        if self._mirror is None:
            return rotated
        return rotated.addcmul_((rotated @ self._mirror)[..., None], self._mirror, value=-2)

    def rows(self, matrix: torch.Tensor) -> torch.Tensor:
        """Rotate what a matrix [out, in] writes, head by head if it writes several."""
        size = len(self._signs)
        heads = matrix.reshape(-1, size, matrix[0].numel()).transpose(1, 2)
        return self(heads.contiguous()).transpose(1, 2).reshape(matrix.shape).contiguous()

    def columns(self, matrix: torch.Tensor) -> torch.Tensor:
        """Make a matrix [out, in] read rotated input, head by head if it reads several."""
        return self(matrix.reshape(-1, len(self._signs))).reshape(matrix.shape)


def _hartley(size: int) -> torch.Tensor:
    steps = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * torch.outer(steps, steps) / size
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()
