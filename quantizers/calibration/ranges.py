"""Watches activations go by, and records the range of each quantity."""

from collections import defaultdict
from statistics import fmean

import torch

from qnn_llama.model.graph import Tensor
from qnn_llama.model.pytorch.interpreter import Observer
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.quantized import Range
from qnn_llama.quantizers.calibration.encodings import has_own_range, kind_of

_NOTHING = (0.0, 0.0)
_USUAL_SHARE = 0.95


class RangeRecorder:
    def __init__(self) -> None:
        self._first: dict[str, tuple[float, float]] = {}
        self._later: dict[str, tuple[float, float]] = {}
        self._mean_squares: defaultdict[str, list[float]] = defaultdict(list)
        self._usual: defaultdict[str, float] = defaultdict(float)

    def observer(self, sample: Sample) -> Observer:
        last = None

        def observe(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
            """`value` is [.., .., T, ..]."""
            nonlocal last
            if has_own_range(tensor.quantity) and value is not last:  # a conversion hands its input on
                last = value
                firsts = value.shape[2] if sample.isolated else 1
                _widen(self._first, tensor.quantity, value[:, :, :firsts])
                _widen(self._later, tensor.quantity, value[:, :, firsts:])
                if kind_of(tensor.quantity) == "value" and firsts < value.shape[2]:
                    self._mean_squares[tensor.quantity].append(float(value[:, :, firsts:].square().mean()))
                if kind_of(tensor.quantity) == "key" and firsts < value.shape[2]:
                    peaks = value[:, :, firsts:].abs().amax((0, 1, 3))
                    usual = float(peaks.quantile(_USUAL_SHARE, interpolation="higher"))
                    self._usual[tensor.quantity] = max(self._usual[tensor.quantity], usual)
            return value

        return observe

    def ranges(self) -> dict[str, Range]:
        spreads = {name: fmean(squares) ** 0.5 for name, squares in self._mean_squares.items()}
        return {
            name: Range(
                first, self._later.get(name, _NOTHING), spread=spreads.get(name, 0.0), usual=self._usual[name]
            )
            for name, first in self._first.items()
        }


def _widen(seen: dict[str, tuple[float, float]], quantity: str, values: torch.Tensor) -> None:
    if values.numel():
        low, high = seen.get(quantity, _NOTHING)
        # The new value goes first, so that a NaN stays one and is reported.
        seen[quantity] = min(float(values.amin()), low), max(float(values.amax()), high)
