"""Tunes a rounded layer's codes and scales by gradient, so that its output comes nearer to the float model's.

GPTQ rounds each matrix for that matrix's own output. Here all of a layer's matrices answer for the layer's output
together, through attention and the gating, and an error counts as far as the model's predictions depend on it.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.pytorch.interpreter import Values
from qnn_llama.model.pytorch.samples import Sample, run_layer
from qnn_llama.model.quantized import Matrix
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.rounding.grids import Grid

STREAM = "stream"  # the name of a layer's own moment, beside its matrices'
_HELD_OUT = 16  # one sample in this many only judges whether tuning helped
_CODE_TRAVEL = 2.0  # in codes: how far a weight would move in all, if every gradient agreed
_SCALE_TRAVEL = 0.05  # the same for the logarithm of a row's scale
_MOMENT_DAMPING = 0.1
_FIRST_TOKEN_WEIGHT = 16.0  # every later token attends to it


@dataclass(frozen=True)
class Example:
    sample: Sample
    stream: torch.Tensor  # as it enters the layer, after the quantized layers before it
    target: torch.Tensor  # as it leaves the float model's layer


class _Tunable:
    """A matrix whose codes are real numbers. They are rounded for use, and the gradient ignores that."""

    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        blocks = None if matrix.block_scales is None else torch.from_numpy(matrix.block_scales).to(device)
        self._grid = Grid(matrix.bits, torch.from_numpy(matrix.scales).to(device), blocks)
        self._steps = self._grid.steps(matrix.codes.shape[1])
        self.codes = torch.from_numpy(matrix.codes).to(device, torch.float32).requires_grad_()
        self.log_gains = torch.zeros_like(self._grid.scales, requires_grad=True)

    def _rounded(self) -> torch.Tensor:
        return self.codes.detach().round().clamp_(*self._grid.limits)

    @torch.no_grad()
    def real(self) -> torch.Tensor:
        return self._rounded().mul_(self._steps).mul_(self.log_gains.exp()[:, None])

    @torch.no_grad()
    def take_gradient(self, real: torch.Tensor, gradient: torch.Tensor) -> None:
        """Adam ignores a gradient's size, so a code's needs no factor for its step."""
        self.codes.grad, self.log_gains.grad = gradient, torch.linalg.vecdot(gradient, real)

    @torch.no_grad()
    def matrix(self) -> Matrix:
        grid = self._grid
        return Grid(grid.bits, grid.scales * self.log_gains.exp(), grid.block_scales).matrix(self._rounded())


def token_sizes(stream: torch.Tensor) -> torch.Tensor:
    """[T, 1], for [1, 1, T, columns]. The next norm divides a token's error by this."""
    return stream[0, 0].square().mean(1, keepdim=True).clamp(min=1e-24).sqrt()


def tune_layer(
    config: ModelConfig,
    index: int,
    weights: Values,
    matrices: Mapping[str, Matrix],
    examples: Sequence[Example],
    moment: torch.Tensor,
) -> dict[str, Matrix]:
    """Better `matrices`, or none. `weights` are all of the layer's, with those as they are now.

    `moment` is that of the loss's gradient at the stream's first columns, times each token's size.
    """
    device = moment.device
    metric = moment / moment.diagonal().mean().clamp(min=1e-30)
    metric.diagonal().add_(_MOMENT_DAMPING)

    def loss(tensors: Values, example: Example) -> torch.Tensor:
        output = run_layer(config, index, QuickWeights(weights | tensors), example.sample, example.stream)
        error = (output - example.target)[0, 0, :, : len(metric)] / token_sizes(example.target)
        by_token = torch.linalg.vecdot(error @ metric, error)
        return by_token.sum() + (_FIRST_TOKEN_WEIGHT - 1) * by_token[0]

    judges = examples[::_HELD_OUT]
    lessons = [example for number, example in enumerate(examples) if number % _HELD_OUT]
    if not lessons:
        return {}
    random.Random(index).shuffle(lessons)
    before = sum(float(loss({}, example)) for example in judges)
    tunables = {name: _Tunable(matrix, device) for name, matrix in matrices.items()}
    groups = [
        {"params": [each.codes for each in tunables.values()], "lr": 2 * _CODE_TRAVEL / len(lessons)},
        {"params": [each.log_gains for each in tunables.values()], "lr": 2 * _SCALE_TRAVEL / len(lessons)},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20, fused=True)
    fading = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(lessons))
    for example in lessons:
        reals = {name: each.real().requires_grad_() for name, each in tunables.items()}
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(reals, example), [*reals.values()], materialize_grads=True)
        for (name, real), gradient in zip(reals.items(), gradients, strict=True):
            tunables[name].take_gradient(real, gradient.contiguous())
        optimizer.step()
        fading.step()
    reals = {name: each.real() for name, each in tunables.items()}
    after = sum(float(loss(reals, example)) for example in judges)
    return {name: each.matrix() for name, each in tunables.items()} if after < before else {}
