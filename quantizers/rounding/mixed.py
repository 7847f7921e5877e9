"""A head whose likely tokens have 8 bits, and the others 4. It stays one matrix, in the order of the ids."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.model.quantized import Matrix
from qnn_llama.quantizers.recipes.recipe import BLOCK_GROUP, MIXED_WIDE_SHARE

# Ids get their width in runs, since every change of width is another product on the NPU. Tokenizers number a
# language's common tokens close together, so that loses little against choosing them one by one.
_RUNS, _RUN_MULTIPLE = 256, 64


def wide_rows(head_parts: Iterable[torch.Tensor], inputs: torch.Tensor) -> NDArray[np.bool_]:
    """Which ids are in the runs that the head's rows find likeliest after `inputs` [n, hidden]."""
    logits = torch.cat([(inputs @ part.T).half() for part in head_parts], 1)
    chances = torch.stack([rows.float().softmax(1).sum(0) for rows in logits.split(64)]).sum(0).cpu().numpy()
    runs = np.arange(len(chances)) // (-(-len(chances) // (_RUNS * _RUN_MULTIPLE)) * _RUN_MULTIPLE)
    ranked = np.argsort(-np.bincount(runs, chances), kind="stable")
    return np.isin(runs, ranked[: max(1, int(len(ranked) * MIXED_WIDE_SHARE))])


def round_mixed(
    weight: torch.Tensor, wide: NDArray[np.bool_], rounded: Callable[[torch.Tensor, str], Matrix]
) -> Matrix:
    rows, columns = weight.shape
    levels = np.ones((rows, columns // BLOCK_GROUP), np.uint8)
    mixed = Matrix(np.empty((rows, columns), np.int8), np.empty(rows, np.float32), 8, levels)
    for chosen, format in ((wide, "int8"), (~wide, f"int4_block{BLOCK_GROUP}")):
        if chosen.any():
            part = rounded(weight[torch.from_numpy(chosen)], format)
            mixed.codes[chosen], mixed.scales[chosen] = part.codes, part.scales
            levels[chosen] = 1 if part.block_scales is None else part.block_scales
    return mixed
