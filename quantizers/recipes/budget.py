"""Spends a size budget on 8 bits for the 4-bit matrices that lose most by rounding."""

from collections.abc import Mapping
from dataclasses import replace

from qnn_llama.model.config import ModelConfig
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of, matrix_bytes, matrix_shapes, npu_weight_bytes


def promote(
    config: ModelConfig, recipe: Recipe, rounding_costs: Mapping[str, float] | None, budget_bytes: int
) -> Recipe:
    """Without costs, the layers' matrices are raised in their order."""
    shapes, room = matrix_shapes(config), budget_bytes - npu_weight_bytes(config, recipe.matrices)
    growth = {
        name: matrix_bytes(shapes[name], "int8") - matrix_bytes(shapes[name], recipe.matrices[name])
        for name, format in recipe.matrices.items()
        if bits_of(format) <= 4
        and name not in recipe.kept
        and (name.startswith("layers.") if rounding_costs is None else name in rounding_costs)
    }
    for name in sorted(
        growth, key=lambda name: -rounding_costs[name] / growth[name] if rounding_costs else 0
    ):
        if growth[name] <= room:
            room -= growth[name]
            recipe = replace(recipe, matrices=recipe.matrices | {name: "int8"})
    return recipe
