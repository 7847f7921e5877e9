"""Fits long contexts to the NPU's own memory: how attention is cut, and how wide each context's prefill is."""

from collections.abc import Sequence
from dataclasses import replace

from qnn_llama.bundle.chips import Chip
from qnn_llama.model.attention_cut import AttentionCut
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import VERIFY_WIDTH, Layout, step_shapes
from qnn_llama.model.steps import StepShape, widest
from qnn_llama.quantizers.recipes.recipe import Recipe, cache_bytes, npu_weight_bytes

_SPILLED_BYTES = 6  # for each score and unit of crowding, as scripts/bench_spills.py roughly shows


def fit_attention(
    config: ModelConfig, recipe: Recipe, layout: Layout, chips: Sequence[Chip], *, chooses_widths: bool
) -> Layout:
    """For the chip with the least memory, since all get the same graphs."""
    layers = [
        config.at(index)
        for index, layer in enumerate(config.layers)
        if layer.mixer == "attention" and layer.window is None
    ]
    if config.pooling or not (layers and chips):
        return layout
    dtype, contexts = recipe.activations[CACHE], sorted({shape.context for shape in layout.shapes})
    entry_bytes = max(layer.head_dim for layer in layers) * (1 if dtype == "uint8" else 2)
    cut = AttentionCut.fitting(min(chip.vtcm_mb for chip in chips) << 20, entry_bytes)
    if contexts[-1] <= cut.roomy_context:
        return layout
    group, heads = layers[0].num_heads // layers[0].num_kv_heads, sum(layer.num_heads for layer in layers)
    in_layers = {name: format for name, format in recipe.matrices.items() if name != "head"}
    weights, plan = npu_weight_bytes(config, in_layers), layout.plan(config)

    def cost(width: int, context: int) -> float:
        """Bytes for each token, whose arithmetic no width changes."""
        cache = cache_bytes(plan, dtype, context)
        if (crowding := cut.crowding(group, width, context)) <= 1:
            return (weights + cache) / width
        return (weights + 2 * cache) / width + heads * context * _SPILLED_BYTES * crowding

    shapes, prefill = list[StepShape](), widest(layout.shapes, contexts[0])
    for context in contexts:
        if chooses_widths and context > cut.roomy_context:
            halved = (prefill >> n for n in range(prefill.bit_length()) if prefill >> n >= VERIFY_WIDTH)
            prefill = min((cost(width, context), width) for width in {prefill, *halved})[1]
        shapes += step_shapes((context,), prefill)
    return replace(layout, shapes=tuple(shapes), cut=cut)
