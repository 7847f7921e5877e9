"""Calibrated ranges and a recipe to the encodings that every graph of the model shares."""

import math
from collections.abc import Mapping
from dataclasses import replace

from qnn_llama.errors import UsageError
from qnn_llama.model.blocks import Scope
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import head_graph, layers_graph
from qnn_llama.model.encoder import encoder_graph
from qnn_llama.model.graph import Graph
from qnn_llama.model.layout import MAX_CONTEXT
from qnn_llama.model.quantized import HALF_MAX, DataType, Encoding, Range
from qnn_llama.model.rope import query_gains
from qnn_llama.quantizers.calibration.adapter_encodings import adapter_encodings, is_for_adapters
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.transforms.damping import damped_ranges

# The HTP's MatMul wants its second input symmetric. RoPE moves queries and keys to either sign anyway.
SYMMETRIC = frozenset({"query", "key", "value", "unmixed_query", "unmixed_key"})
_DERIVED = frozenset(
    {
        "softmax",
        "sigmoid",
        "tanh",
        "mask",
        "masked_scores",
        "rope",
        "pixels",
        "query_gain",
        "pattern",
        "hadamard",
    }
)
# At 16 bits, room for text unlike the calibration set costs less than a bit.
_LATER_HEADROOM = 1.6
_FIRST_HEADROOM = 1.1
_ADAPTER_HEADROOM = 1.5  # on top of those, for the activations of adapters that aren't known yet
# Rotation sums a key's large channels, so its peak moves with RoPE's slow angles, of which calibration sees a few.
_POSITION_HEADROOM = 1.12
# Most heads attend mainly to a few tokens whose values are small, and the rounding of those reaches every later token.
# So 8-bit values give up their rare peaks for a finer step: beyond this many spreads, and down to half of the range.
# Keys do too, but beyond their usual size: one of their channels can be large in every token, which no spread shows.
_VALUE_SPREADS = 5.0
# A masked score is clipped to this far below the lowest real one. Its weight, e**-20, is nothing at any context.
_MASK_GAP = 20.0


def kind_of(quantity: str) -> str:
    return quantity.rpartition(".")[2]


def has_own_range(quantity: str) -> bool:
    return kind_of(quantity) not in _DERIVED


def choose_encodings(
    config: ModelConfig,
    ranges: Mapping[str, Range],
    activations: Mapping[str, DataType],
    adapter_rank: int = 0,
    damped_from: int | None = None,
    adapts_embeddings: bool = False,
) -> dict[str, Encoding]:
    ranges = damped_ranges(config, ranges, damped_from)
    if adapter_rank:  # an adapter may make keys usual that are rare now
        ranges = {name: replace(seen, usual=0.0) for name, seen in ranges.items()}
    if config.rotated_keys:
        ranges = {
            name: _for_any_position(seen) if kind_of(name) == "key" else seen for name, seen in ranges.items()
        }
    roomy = {name: _stretched(seen) for name, seen in ranges.items()} if adapter_rank else ranges
    graphs, encodings = _graphs(config, adapter_rank, damped_from, adapts_embeddings), {}
    for tensor in (tensor for graph in graphs for tensor in graph.tensors()):
        if not is_for_adapters(tensor.quantity):
            dtype = activations[tensor.region]
            seen = ranges if dtype == "uint8" or kind_of(tensor.quantity) == "embedding" else roomy
            encodings[tensor.encoding_name] = choose_encoding(config, seen, tensor.quantity, dtype)
    return encodings | adapter_encodings(graphs, encodings)


def _for_any_position(seen: Range) -> Range:
    low, high, usual = (_POSITION_HEADROOM * each for each in (*seen.later, seen.usual))
    return replace(seen, later=(low, high), usual=usual)


def _stretched(seen: Range) -> Range:
    first, later = (
        (_ADAPTER_HEADROOM * low, _ADAPTER_HEADROOM * high) for low, high in (seen.first, seen.later)
    )
    return Range(first, later)


def widen_noisy_regions(config: ModelConfig, ranges: Mapping[str, Range], recipe: Recipe) -> Recipe:
    """Give 16 bits to the regions of a layer where 8 cost too much, as where the first token spikes."""
    if recipe.widen_above_kl is None:
        return recipe
    costs: dict[str, float] = {}
    for region, quantity in {(tensor.region, tensor.quantity) for tensor in _graphs(config)[0].tensors()}:
        if region.startswith("layers.") and recipe.activations[region] == "uint8" and quantity in ranges:
            variance = choose_encoding(config, ranges, quantity, "uint8").scale ** 2 / 12
            costs[region] = costs.get(region, 0) + variance * ranges[quantity].sensitivity
    return recipe.with_activations({r: "uint16" for r, cost in costs.items() if cost > recipe.widen_above_kl})


def _graphs(
    config: ModelConfig, rank: int = 0, damped_from: int | None = None, adapts_embeddings: bool = False
) -> list[Graph]:
    """The layers, the head and any image encoder, as narrow as they can be and still have every quantity."""
    width = 4 if config.delta else 1  # a chunk of linear attention has quantities that one token lacks
    scope = Scope(
        config,
        width,
        slots=0,
        adapter_rank=rank,
        damped_from=damped_from,
        adapts_embeddings=adapts_embeddings,
    )
    graphs = [layers_graph("layers", scope, range(len(config.layers)))]
    graphs += [] if config.pooling else [head_graph("head", config, range(1), width=1)]
    if config.encoder:
        graphs.append(
            encoder_graph("encoder", config.encoder, range(config.encoder.blocks), rank * adapts_embeddings)
        )
    return graphs


def choose_encoding(
    config: ModelConfig, ranges: Mapping[str, Range], quantity: str, dtype: DataType
) -> Encoding:
    if dtype == "float16":
        _check_fits_half(quantity, ranges.get(quantity))
        return Encoding(dtype)
    codes = 256 if dtype == "uint8" else 65536
    match kind_of(quantity):
        case "softmax" | "sigmoid":  # QNN fixes these three
            return Encoding(dtype, 1 / codes, 0)
        case "tanh":
            return Encoding(dtype, 2 / codes, codes // 2)
        case "pixels":
            return Encoding.covering(-1, 1, dtype, symmetric=True)
        case "rope":
            largest = max(rope.attention_factor for rope in config.ropes)
            return Encoding.covering(-largest, largest, dtype, symmetric=True)
        case "pattern":
            return Encoding.of_pattern(dtype)
        case "hadamard":
            return Encoding.covering(0, config.hadamard_size**-0.5, dtype, symmetric=True)
        case "query_gain":  # up to a power of two, so that 1 is exact
            growing = (rope for rope in config.ropes if rope.query_growth)
            largest = max(query_gains(rope, [MAX_CONTEXT])[0, 0] for rope in growing)
            return Encoding(dtype, 2 ** math.floor(math.log2(largest) + 1) / codes, 0)
        case "masked_scores":
            low, high = _bounds(ranges[quantity.replace("masked_", "")])
            return Encoding.covering(low - _MASK_GAP, high, dtype)
        case "mask":
            # So low that any score plus the mask is clipped to one value: a masked slot can't change a result.
            bounds = [_bounds(seen) for name, seen in ranges.items() if kind_of(name) == "scores"]
            return Encoding.covering(-max(high - low for low, high in bounds) - _MASK_GAP - 1, 0, dtype)
    low, high = _bounds(ranges[quantity], dtype)
    symmetric = kind_of(quantity) in SYMMETRIC or kind_of(quantity).startswith("delta_")
    return Encoding.covering(low, high, dtype, symmetric=symmetric).aligned()


def _check_fits_half(quantity: str, seen: Range | None) -> None:
    """The HTP makes NaN of a result that overflows. Only a decay's rate is guarded against that."""
    peak = max(map(abs, seen.first + seen.later)) if seen and kind_of(quantity) != "delta_rate" else 0
    if peak > HALF_MAX:
        raise UsageError(
            f"{quantity} reaches {peak:,.0f} on the calibration text, and float16 ends at {HALF_MAX:,.0f}. "
            "Use integers: --ptq 16a16w for fp16, or a --recipe with `activations: {state: uint16}` for a state."
        )


def _bounds(seen: Range, dtype: DataType = "uint16") -> tuple[float, float]:
    first, later = (1.0, 1.0) if dtype == "uint8" else (_FIRST_HEADROOM, _LATER_HEADROOM)
    if dtype == "uint8" and (reach := seen.usual or _VALUE_SPREADS * seen.spread):
        later = min(1.0, max(0.5, reach / max(map(abs, seen.later))))
    low = min(first * seen.first[0], later * seen.later[0])
    high = max(first * seen.first[1], later * seen.later[1])
    return low, high
