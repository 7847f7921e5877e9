"""Spends a size budget on finer formats for the 4-bit matrices that lose most by rounding."""

import math
from collections.abc import Mapping
from dataclasses import replace

from qnn_llama.errors import UsageError
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.quantized import Format
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of, matrix_bytes, matrix_shapes, npu_weight_bytes

_LEFT_BY_HALF_BLOCKS = 0.78  # of the error that blocks of 32 have after GPTQ. 8 bits leave next to none


def budget_bytes(config: ModelConfig, recipe: Recipe, megabytes: float | None) -> int | None:
    """For the weights on the NPU: as the user gives it, or else by the recipe's headroom."""
    least, shapes = npu_weight_bytes(config, recipe.matrices), matrix_shapes(config)
    if megabytes is None:
        narrow = sum(matrix_bytes(shapes[name], recipe.matrices[name]) for name in _raisable(recipe))
        return least + room if (room := int(recipe.headroom * narrow)) else None
    if recipe.lowest_bits > 4:
        raise UsageError(
            "--size-budget gives 4-bit matrices more bits. Use it with --ptq 16a4w or 16a4w_block, "
            "on a checkpoint that isn't quantized to 4 bits already."
        )
    if not least <= megabytes * 1e6 < float("inf"):
        raise UsageError(
            f"--size-budget can't be {megabytes} MB: the weights take {least / 1e6:.2f} MB with none raised."
        )
    return int(megabytes * 1e6)


def promote(
    config: ModelConfig, recipe: Recipe, rounding_costs: Mapping[str, float] | None, budget: int
) -> Recipe:
    """In the order of KL saved for each byte. Without costs, all weights count alike."""
    shapes, matrices = matrix_shapes(config), dict(recipe.matrices)

    def growth(name: str, before: Format, after: Format) -> int:
        return matrix_bytes(shapes[name], after) - matrix_bytes(shapes[name], before)

    steps: list[tuple[float, str, Format]] = []
    for name in _raisable(recipe):
        format, cost = matrices[name], rounding_costs[name] if rounding_costs else math.prod(shapes[name])
        if format == "int4_block32":
            saved = cost * (1 - _LEFT_BY_HALF_BLOCKS)
            steps.append((saved / growth(name, format, "int4_block16"), name, "int4_block16"))
            format, cost = "int4_block16", cost - saved
        steps.append((cost / growth(name, format, "int8"), name, "int8"))
    room = budget - npu_weight_bytes(config, matrices)
    for _, name, format in sorted(steps, key=lambda step: -step[0]):
        if (more := growth(name, matrices[name], format)) <= room:
            matrices[name], room = format, room - more
    return replace(recipe, matrices=matrices)


def _raisable(recipe: Recipe) -> list[str]:
    layers = (name for name in recipe.matrices if name.startswith("layers.") and name not in recipe.kept)
    return [name for name in layers if bits_of(recipe.matrices[name]) <= 4]
