"""Per-channel scales that one matrix applies and the next undoes, so that no channel sets the range for all.

Keys trade with queries, values with the output projection, and the MLP's up projection with its down projection.
"""

import torch

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Tensor
from qnn_llama.model.pytorch.interpreter import Values
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of, block_of

_LIMIT = 16.0  # on any scale, either way: a channel that calibration hardly saw may wake up later
# The first token's spike may be this many times the other tokens' largest value before its channel is shrunk.
_SPIKE_ALLOWANCE = 16.0
_BLOCKED_SPIKE_ALLOWANCE = 128.0  # 4-bit weights hide more of the other tokens' rounding
_SPIKE_LIMIT = 4.0  # shrinking enlarges the down projection's column, which coarsens every row's grid
# Peaks are only partly evened out, because the next text will have others.
_PEAK_FLOOR, _PEAK_POWER = 0.5, 0.75
# In medians, added to each channel's energy. Other text wakes other neurons, and at 4 bits a column that was shrunk
# because its neuron slept costs more than the balance gains.
_FLOOR, _SPARSE_FLOOR = 0.1, 3.0


class ChannelStatistics:
    """Observes one layer. Each statistic is per channel, with heads side by side."""

    def __init__(self) -> None:
        self.first_peak: Values = {}
        self.later_peak: Values = {}
        self.energy: Values = {}  # of the later tokens

    def __call__(self, tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
        name = tensor.quantity.rpartition(".")[2]
        # Later tensors of these two are copies, or RoPE's halves.
        if name in ("gated", "attended") or tensor.name.endswith((".query.1", ".value.1")):
            self.record(name, value)
        return value

    def record(self, name: str, value: torch.Tensor) -> None:
        rows = value.permute(2, 0, 1, 3).flatten(1).abs()  # [T, channels]
        self.first_peak[name] = rows[0].maximum(self.first_peak.get(name, rows[0]))
        peak = rows[1:].amax(0)
        self.later_peak[name] = peak.maximum(self.later_peak.get(name, peak))
        self.energy[name] = rows[1:].square().sum(0) + self.energy.get(name, 0)


def choose_scales(
    config: ModelConfig,
    layer: int,
    weights: Values,
    seen: ChannelStatistics,
    *,
    recipe: Recipe,
    rotated_keys: bool = False,
) -> Values:
    """What to divide the keys, the values and the gated product by, per channel."""
    at, scales = f"layers.{layer}", {}
    if "key" in seen.first_peak:
        scales["key"] = (_rotated_key_scales if rotated_keys else _key_scales)(config.at(layer), layer, seen)
        if not config.value_norm:
            attended, columns = seen.energy["attended"], weights[f"{at}.o_proj.weight"].square().sum(0)
            by_key_head = (config.at(layer).num_kv_heads, -1, config.at(layer).head_dim)
            energies = (each.view(by_key_head).sum(1).flatten() for each in (attended, columns))
            scales["value"] = _shared_load(*energies)
            if rotated_keys and block_of(recipe.matrices[f"{at}.o_proj"]):
                # The cache has one range for all heads. Blocks absorb this much in the output projection.
                heads = (seen.energy["value"] / scales["value"].square()).view(by_key_head).mean((1, 2))
                scales["value"] *= _around_one((heads + 1e-20) ** 0.25).repeat_interleave(by_key_head[2])
    if not config.gated_mlp:  # no scale passes through an activation
        return scales
    floor = _SPARSE_FLOOR if bits_of(recipe.matrices[f"{at}.down_proj"]) <= 4 else _FLOOR
    gated = _shared_load(
        seen.energy["gated"], weights[f"{at}.down_proj.weight"].square().sum(0), input_floor=floor
    )
    blocked = block_of(recipe.matrices[f"{at}.down_proj"]) is not None
    if recipe.activations[f"{at}.down"] == "uint8":  # the activations are now the coarser side
        peaks = seen.first_peak["gated"].maximum(seen.later_peak["gated"])
        gated = _around_one((peaks + _PEAK_FLOOR * peaks.median()) ** _PEAK_POWER)
    elif recipe.lowest_bits > 4 or blocked:  # one 4-bit scale for a whole row can't take a larger column
        spike = seen.first_peak["gated"] / gated / (seen.later_peak["gated"] / gated).max().clamp(min=1e-12)
        allowance = _BLOCKED_SPIKE_ALLOWANCE if blocked else _SPIKE_ALLOWANCE
        gated = gated * (spike / allowance).clamp(1, _SPIKE_LIMIT)
    return scales | {"gated": gated}


def _key_scales(config: ModelConfig, layer: int, seen: ChannelStatistics) -> torch.Tensor:
    peaks = seen.first_peak["key"].maximum(seen.later_peak["key"])
    return _around_one(_tied(config, layer, peaks.view(-1, config.head_dim)).flatten())


def _rotated_key_scales(config: ModelConfig, layer: int, seen: ChannelStatistics) -> torch.Tensor:
    """Rotation gives a head's channels equal errors, so keys share the load with queries. Heads get one size."""
    by_key_head = (config.num_kv_heads, -1, config.head_dim)
    keys, queries = (
        _tied(config, layer, seen.energy[name].view(by_key_head).sum(1)) for name in ("key", "query")
    )
    scales = _shared_load(keys, queries)
    sizes = (keys / scales.square()).mean(1, keepdim=True).sqrt()
    return (scales * _around_one(sizes + 1e-20)).flatten()


def _tied(config: ModelConfig, layer: int, sizes: torch.Tensor) -> torch.Tensor:
    """[KV, D], with the largest size for all channels that must have one scale."""
    if config.qk_norm and not config.qk_norm_across_heads:  # one norm weight serves all heads
        sizes = sizes.amax(0, keepdim=True)
    if (rope := config.layers[layer].rope) is not None:  # these turn together
        half = config.ropes[rope].dim // 2
        sizes[:, : 2 * half] = sizes[:, :half].maximum(sizes[:, half : 2 * half]).repeat(1, 2)
    return sizes


def apply_scales(config: ModelConfig, layer: int, weights: Values, scales: Values) -> None:
    config = config.at(layer)

    def scale_rows(owner: str, factors: torch.Tensor) -> None:
        for name in (f"layers.{layer}.{owner}.weight", f"layers.{layer}.{owner}.bias"):
            if name in weights:
                weights[name] *= factors if weights[name].ndim == 1 else factors[:, None]

    def per_query_head(factors: torch.Tensor) -> torch.Tensor:
        group = config.num_heads // config.num_kv_heads
        return factors.view(-1, config.head_dim).repeat_interleave(group, 0).flatten()

    if "key" in scales:
        last = "norm" if config.qk_norm else "proj"
        one_for_all = config.qk_norm and not config.qk_norm_across_heads
        scale_rows(f"k_{last}", 1 / scales["key"])
        scale_rows(f"q_{last}", scales["key"] if one_for_all else per_query_head(scales["key"]))
    if "value" in scales:
        scale_rows("v_proj", 1 / scales["value"])
        weights[f"layers.{layer}.o_proj.weight"] *= per_query_head(scales["value"])
    if "embedding" in scales:
        weights[f"layers.{layer}.ple_proj.weight"] *= scales["embedding"]
    if "gated" in scales:
        scale_rows("up_proj", 1 / scales["gated"])
        weights[f"layers.{layer}.down_proj.weight"] *= scales["gated"]


def _shared_load(
    input_energy: torch.Tensor, column_energy: torch.Tensor, *, input_floor: float = _FLOOR
) -> torch.Tensor:
    """A rounded matrix's error goes as sum(columns * s**2) * sum(inputs / s**2), which this s minimizes."""

    def floored(energy: torch.Tensor, floor: float) -> torch.Tensor:
        return energy + floor * energy.median() + 1e-20

    return _around_one((floored(input_energy, input_floor) / floored(column_energy, _FLOOR)) ** 0.25)


def _around_one(scales: torch.Tensor) -> torch.Tensor:
    return (scales / scales.median().clamp(min=1e-12)).clamp(1 / _LIMIT, _LIMIT)
