"""The head, without reading it whole: a rough head on the NPU finds the likely ids, and the CPU scores those exactly.

The CPU repeats the HTP's integer arithmetic, so a listed id gets the very logit that the whole head gives it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.config import HEAD
from qnn_llama.model.quantized import SUM_STEP, Matrix, Weight
from qnn_llama.model.steps import Floats
from qnn_llama.runner.sampling.sampler import allowed_bits, top_k

# Tables beside the position tables. `logit_levels` has the logit that each 16-bit output code of the head's matrix
# stands for, after any soft cap. `logit_steps` has the scale of its input, and the scale and zero point of that output.
LEVELS, STEPS = "logit_levels", "logit_steps"
_BLOCK_ROWS = 512


class HeadRows:
    """The head's 8-bit matrix, on the CPU."""

    def __init__(self, weights: Mapping[str, Weight], tables: Mapping[str, Floats]) -> None:
        matrix = weights[HEAD]
        assert isinstance(matrix, Matrix)
        self._codes, self._levels = matrix.codes, tables[LEVELS]
        self._input_scale, self._scale, self._zero_point = tables[STEPS]
        self._factors = matrix.scales * self._input_scale * np.float32(SUM_STEP)

    def logits(self, query: Floats, ids: NDArray[np.intp] | None = None) -> Floats:
        """From a row's `query` output [hidden] to logits [vocabulary]. Those not among `ids` are -inf."""
        inputs, logits = np.rint(query / self._input_scale), np.full(len(self._codes), -np.inf, np.float32)
        ids = np.arange(len(logits)) if ids is None else ids
        for start in range(0, len(ids), _BLOCK_ROWS):
            block = ids[start : start + _BLOCK_ROWS]
            sums = np.einsum("ie,e->i", self._codes[block], inputs, dtype=np.float64)  # exact below 2**53
            values = np.floor(sums / SUM_STEP).astype(np.float32) * self._factors[block]
            codes = np.clip(np.rint(values / self._scale) + self._zero_point, 0, len(self._levels) - 1)
            logits[block] = self._levels[codes.astype(np.intp)]
        return logits


def likeliest(rough: Floats, count: int, allowed: bytes | None) -> NDArray[Any]:
    """The `count` allowed ids with the highest rough logits, or all if there are fewer. Lower ids win a tie."""
    if allowed is None:
        return top_k(rough, min(count, len(rough)))
    ids = np.flatnonzero(allowed_bits(allowed, len(rough)))
    return ids if len(ids) <= count else ids[top_k(rough[ids], count)]
