"""Keeps the HTP's coarse sums from drowning the output of a matrix with a 4-bit scale for each channel.

A product's sums count in steps of SUM_STEP input codes times one weight code. That is nothing, unless the first
token's spike has stretched the input's encoding: then a step can be a twentieth of the other tokens' whole range.
"""

from collections.abc import Mapping

import numpy as np

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph
from qnn_llama.model.quantized import BLOCK_LEVELS, SUM_STEP, Matrix, Range, Weight
from qnn_llama.quantizers.calibration.encodings import choose_encoding
from qnn_llama.quantizers.recipes.recipe import BLOCK_GROUP, Recipe

_COARSEST_STEP = 0.001  # of the output's range; it then adds about a hundredth to the weights' own error


def with_finer_sums(
    config: ModelConfig,
    graph: Graph,
    weights: Mapping[str, Weight],
    ranges: Mapping[str, Range],
    recipe: Recipe,
) -> dict[str, Weight]:
    """The same real weights, those that need it written with codes 16 times as large."""
    result = dict(weights)
    for node in (node for node in graph.nodes if node.op == "linear"):
        name, source = node.attributes["matrix"], node.inputs[0]
        matrix = weights[f"{name}.weight"]
        assert isinstance(matrix, Matrix)
        if (recipe.matrices[name], recipe.activations[source.region]) == ("int4", "uint16"):
            code = choose_encoding(config, ranges, source.quantity, "uint16").scale * matrix.scales.mean()
            low, high = ranges[node.outputs[0].quantity].later
            if SUM_STEP * code > _COARSEST_STEP * (high - low):
                result[f"{name}.weight"] = _magnified(matrix)
    return result


def _magnified(matrix: Matrix) -> Matrix:
    """Blocks that all have the largest scale keep the weights at 4 bits in memory."""
    (rows, columns), scales = matrix.codes.shape, matrix.scales / np.float32(BLOCK_LEVELS)
    if columns % BLOCK_GROUP:
        return Matrix(matrix.codes * np.int8(BLOCK_LEVELS), scales, 8)
    return Matrix(matrix.codes, scales, 4, np.full((rows, columns // BLOCK_GROUP), BLOCK_LEVELS, np.uint8))
