"""What Genie is told about a model, and the models that it can't be told about."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn_llama.bundle.chips import Chip
from qnn_llama.errors import UsageError
from qnn_llama.htp.compiler import shares_weights
from qnn_llama.model.config import ModelConfig, Rope
from qnn_llama.model.rope import rope_tables
from qnn_llama.text.spec import Generation
from qnn_llama.text.tokenizer import Tokenizer

CONFIG_FILE = "genie_config.json"
HTP_CONFIG_FILE = "htp_backend_ext_config.json"
TOKENIZER_FILE = "tokenizer.json"
_NO_TOKEN = -1
_TRAINED = "original-max-position-embeddings"
_PLAIN_THETA = 10_000
_GRAPH_LIMIT_BYTES = 2e9


def check_expressible(config: ModelConfig, context: int) -> None:
    """Genie gives every layer the same causal mask and the same RoPE tables."""
    ropes = _ropes(config)
    window = min(layer.window or context for layer in config.layers)
    remedy = "Run the bundle with --engine adb."
    if any(layer.mixer != "attention" for layer in config.layers):
        problem = "some of its layers keep a state, and Genie keeps only keys and values"
    elif config.per_layer_size or any(layer.shares is not None for layer in config.layers):
        problem = "its layers share keys and values or have embeddings of their own, and Genie feeds neither"
    elif any(layer.head_dim or layer.num_kv_heads for layer in config.layers):
        problem = "its layers' heads differ in size or number, and Genie's caches are all alike"
    elif len(ropes) != 1:
        problem = f"its layers use {len(ropes)} kinds of RoPE, and Genie computes exactly one"
    elif ropes[0].kind == "proportional":
        problem = "its RoPE is proportional, which Genie lacks"
    elif (factor := ropes[0].attention_factor) < 1:
        problem = f"its RoPE has an attention_factor of {factor:g}, below Genie's least of 1"
    elif config.vocab_size * config.hidden_size * 2 > _GRAPH_LIMIT_BYTES:
        problem = "Genie keeps the embedding on the NPU, where it would exceed a graph's 2 GB"
    elif window < context:
        problem = f"it has a sliding window of {window} tokens, and Genie's mask would show all {context}"
        remedy = f"Pack with --context {window}, or run the bundle with --engine adb."
    elif (trained := config.long_rope_after) and trained < context:
        problem = f"its LongRoPE changes factors after {trained} tokens, and Genie keeps one set throughout"
        remedy = f"Pack with --context {trained}, or run the bundle with --engine adb."
    elif ropes[0].query_growth and (trained := ropes[0].original_max_position_embeddings) < context:
        problem = f"it scales its queries after {trained} tokens, and Genie has no table for that"
        remedy = f"Pack with --context {trained}, or run the bundle with --engine adb."
    else:
        return
    raise UsageError(f"Genie can't run this {config.family} model: {problem}. {remedy}")


def vocabulary(config: ModelConfig, tokenizer: Tokenizer) -> int:
    """Genie may draw any id that the head scores, so the ids that only pad the embedding are left out."""
    return min(config.vocab_size, tokenizer.size)


def dialog_config(
    config: ModelConfig, tokenizer: Tokenizer, context: int, binaries: list[str], chip: Chip, emulator: bool
) -> dict[str, Any]:
    # A chat template writes its own BOS, and Genie would put another before it.
    prefix = [] if tokenizer.has_template else tokenizer.encode("")
    limits = {
        "size": context,
        "n-vocab": vocabulary(config, tokenizer),
        "bos-token": prefix[0] if prefix else _NO_TOKEN,
        "eos-token": list(tokenizer.spec.stop_ids) or _NO_TOKEN,
    }
    htp = {
        "use-mmap": not chip.name.startswith("SC"),  # the laptops' chips, and Genie can't map on Windows
        "spill-fill-bufsize": 0,
        "mmap-budget": 0,
        "poll": not emulator,  # spinning threads would take the emulator's cores
        "cpu-mask": "0xe0",
        "kv-dim": config.head_dim,
        "allow-async-init": False,
    }
    model = {
        "type": "binary",
        "binary": _section({"ctx-bins": list(binaries)}),
        "positional-encoding": positional_encoding(_ropes(config)[0], context),
    }
    backend = {"type": "QnnHtp", "QnnHtp": _section(htp), "extensions": HTP_CONFIG_FILE}
    dialog = {
        "type": "basic",
        "context": _section(limits),
        "sampler": sampler_config(tokenizer.spec.generation, vocabulary(config, tokenizer)),
        "tokenizer": _section({"path": TOKENIZER_FILE}),
        "engine": _section({"n-threads": 3, "backend": _section(backend), "model": _section(model)}),
    }
    return {"dialog": _section(dialog)}


def sampler_config(generation: Generation, vocabulary_size: int) -> dict[str, Any]:
    """The defaults of `qnn-llama run`: the checkpoint's own if it samples, and otherwise greedy."""
    asked = generation.sampling
    if not asked.get("temperature"):  # raising top-k is all that it then takes to sample
        return _section({"seed": 42, "temp": 0.8, "top-k": 1, "top-p": 0.95})
    top_k = min(asked.get("top_k") or vocabulary_size, vocabulary_size)
    top_p = asked.get("top_p", 1.0)
    return _section({"seed": 42, "temp": asked["temperature"], "top-k": top_k, "top-p": top_p})


def generation_note(generation: Generation) -> str | None:
    """Names the settings of generation_config.json that the pack doesn't carry."""
    names = [name for name in generation.sampling if name not in ("temperature", "top_k", "top_p")]
    others = {
        "stop_strings": generation.stop,
        "token biases": generation.logit_bias,
        "max_length": generation.max_length,
    }
    if not (names := names + [name for name, value in others.items() if value]):
        return None
    return (
        f"{CONFIG_FILE} leaves out the checkpoint's {', '.join(names)}, so Genie's replies may differ from those of "
        "`qnn-llama run`. A pack --for app has them."
    )


def htp_config(chip: Chip, emulator: bool) -> dict[str, Any]:
    core = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
    devices = {"devices": [{"soc_model": chip.soc_model, "dsp_arch": f"v{chip.hexagon}", "cores": [core]}]}
    sharing = {
        "memory": {"mem_type": "shared_buffer"},
        "context": {"weight_sharing_enabled": shares_weights(chip)},
    }
    return devices if emulator else devices | sharing


def positional_encoding(rope: Rope, context: int) -> dict[str, Any]:
    plain = {"type": "rope", "rope-dim": rope.dim // 2, "rope-theta": int(rope.theta)}
    # Genie has no YaRN, and reads theta as a 32-bit integer without saying so.
    if rope.kind == "yarn" or rope.theta != int(rope.theta) or rope.theta >= 2**31:
        factors = (_speeds(Rope(rope.dim, _PLAIN_THETA)) / _speeds(rope)).tolist()
        scaling = _long_rope(factors, factors, context, rope.attention_factor)
        return plain | {"rope-theta": _PLAIN_THETA, "rope-scaling": scaling}
    match rope.kind:
        case "linear":
            scaling = {"rope-type": "linear", "factor": rope.factor}
        case "llama3":
            scaling = {
                "rope-type": "llama3",
                "factor": rope.factor,
                "low-freq-factor": rope.low_freq_factor,
                "high-freq-factor": rope.high_freq_factor,
                _TRAINED: rope.original_max_position_embeddings,
            }
        case "longrope":
            trained = rope.original_max_position_embeddings
            scaling = _long_rope(rope.short_factor, rope.long_factor, trained, rope.attention_factor)
        case _:
            return plain
    return plain | {"rope-scaling": scaling}


def _long_rope(short: Sequence[float], long: Sequence[float], trained: int, gain: float) -> dict[str, Any]:
    """With a factor for each channel, LongRoPE can spell any RoPE that doesn't change with the length."""
    return {
        "rope-type": "longrope",
        # Genie uses this only for the tables' gain, which it takes to be sqrt(1 + ln factor / ln trained).
        "factor": round(math.pow(trained, gain**2 - 1), 6),
        _TRAINED: trained,
        "short-factor": list(short),
        "long-factor": list(long),
    }


def _speeds(rope: Rope) -> np.ndarray:
    """Radians per position, for each pair of channels."""
    cos, sin = rope_tables(rope, [1])
    return np.arctan2(sin[0], cos[0], dtype=np.float64)


def _ropes(config: ModelConfig) -> list[Rope]:
    return list({config.ropes[layer.rope] for layer in config.layers if layer.rope is not None})


def _section(fields: dict[str, Any]) -> dict[str, Any]:
    return {"version": 1, **fields}
