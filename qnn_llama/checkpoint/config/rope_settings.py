"""transformers' RoPE parameters as a `Rope`."""

import math
from collections.abc import Collection

from qnn_llama.checkpoint.config.reads import model_reads
from qnn_llama.checkpoint.config.settings import Settings, refuse_settings
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import Rope

_TRAINED = "original_max_position_embeddings"
_PER_CHANNEL = ("short_factor", "long_factor")
_COMMON = {"type", "rope_type", "rope_theta", "partial_rotary_factor", _TRAINED}
_KINDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor"},
    "proportional": {"factor"},
}


def read_rope(parameters: Settings, head_dim: int, settings: Settings, extras: Collection[str]) -> Rope:
    """`settings` are the whole model's. `extras` are the parameters that only its family has."""
    kind = parameters["rope_type"]
    if kind not in _KINDS:
        raise CheckpointError(f"The RoPE type {kind!r} isn't supported. These are: {', '.join(_KINDS)}.")
    if others := parameters.keys() - _COMMON.union(extras, *_KINDS.values()):  # one kind reads no other's
        refuse_settings(parameters, others & model_reads(settings["config_class"]).rope, f"The {kind} RoPE")
    given = {key: parameters[key] for key in _KINDS[kind] if parameters.get(key) is not None}
    if kind in ("llama3", "yarn", "longrope"):
        given[_TRAINED] = int(parameters[_TRAINED])
        given.setdefault("factor", settings["max_position_embeddings"] / given[_TRAINED])
    if kind == "yarn":
        mscales = given.pop("mscale", None), given.pop("mscale_all_dim", None)
        given.setdefault("attention_factor", _yarn_gain(given["factor"], *mscales))
    if kind == "longrope":
        growth = math.log(max(given["factor"], 1)) / math.log(given[_TRAINED])
        given.setdefault("attention_factor", math.sqrt(1 + growth))
        given |= {key: tuple(map(float, given[key])) for key in _PER_CHANNEL}
    if "llama_4_scaling_beta" in extras and (beta := parameters.get("llama_4_scaling_beta")):
        given |= {"query_growth": beta, _TRAINED: int(parameters[_TRAINED])}
    given |= {key: float(given[key]) for key in given.keys() - {_TRAINED, "truncate", *_PER_CHANNEL}}
    dim = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
    if kind == "proportional":  # it pairs the channels of the whole head, and turns only the first pairs
        dim, given["turning_pairs"] = head_dim, dim // 2
    return _checked(Rope(dim, float(parameters["rope_theta"]), kind, **given), head_dim)


def _yarn_gain(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + growth * mscale) / (1 + growth * mscale_all_dim) if mscale and mscale_all_dim else 1 + growth


def _checked(rope: Rope, head_dim: int) -> Rope:
    if rope.dim % 2 or not 0 < rope.dim <= head_dim:
        raise ValueError(f"RoPE turns pairs of channels, and can't turn {rope.dim} of a head's {head_dim}")
    for name in ("theta", "factor", "attention_factor", "beta_fast", "beta_slow", "low_freq_factor"):
        if not 0 < getattr(rope, name) < math.inf:
            raise ValueError(f"RoPE's {name} must be a positive number, not {getattr(rope, name)}")
    growth, trained = rope.query_growth, rope.original_max_position_embeddings
    if growth and not (0 < growth < math.inf and trained > 0):
        raise ValueError(f"RoPE's llama_4_scaling_beta and {_TRAINED} must be positive numbers")
    if rope.high_freq_factor <= rope.low_freq_factor:
        raise ValueError("RoPE's high_freq_factor must be above its low_freq_factor")
    for name in _PER_CHANNEL if rope.kind == "longrope" else ():
        if len(getattr(rope, name)) != rope.dim // 2 or min(getattr(rope, name)) <= 0:
            raise ValueError(f"RoPE's {name} must be {rope.dim // 2} positive numbers")
    return rope
