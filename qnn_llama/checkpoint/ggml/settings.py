"""A GGUF's metadata as a config.json. What it leaves out is as llama.cpp assumes it."""

import numpy as np

from qnn_llama.checkpoint.config.settings import Settings, reading, refuse_settings
from qnn_llama.checkpoint.ggml.files import Contents
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import Rope
from qnn_llama.model.rope import frequencies

ROPE_DIVISORS = "rope_freqs.weight"
MODEL_TYPES = {name: name for name in ("llama", "smollm3", "qwen2", "qwen3", "lfm2", "granite")} | {
    "gemma3": "gemma3_text"
}
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "granite": {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    "gemma3": {"final_logit_softcapping": "final_logit_softcapping"},
    "smollm3": {"attention.rope_pattern": "no_rope_layers"},
    "lfm2": {"shortconv.l_cache": "conv_L_cache"},
}
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
# The tensors show these sizes. Dense Granites carry those of Mamba layers and experts, which they lack.
_IMPLIED = ("vocab_size", "feed_forward_length", "attention.value_length", "ssm.", "expert_")
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_GIVE_CONFIG = "Give the original model's config.json with --params."


def check_architecture(contents: Contents) -> None:
    if contents.architecture not in MODEL_TYPES:
        raise CheckpointError(
            f"{contents.file} has the architecture {contents.architecture}. Of GGUF files, these are read: "
            f"{', '.join(MODEL_TYPES)}. Use the model that it was converted from."
        )


def translate_metadata(contents: Contents) -> Settings:
    prefix = f"{contents.architecture}."
    left = {key.removeprefix(prefix): v for key, v in contents.metadata.items() if key.startswith(prefix)}
    if missing := sorted(_SETTINGS.keys() - left.keys()):
        raise CheckpointError(f"{contents.file} lacks {prefix}{missing[0]}. {_GIVE_CONFIG}")
    with reading(contents.file):
        settings = _settings(contents, {key: _as_written(value) for key, value in left.items()})
    return {key: value for key, value in settings.items() if value is not None}


def _as_written(value: object) -> object:
    """The shortest decimal that gives this float32, which is the original's 1e-05 and not 9.99999974e-06."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _settings(contents: Contents, left: Settings) -> Settings:
    """Takes what it understands out of `left`, and refuses the rest."""
    kind, tensors = contents.architecture, contents.tensors
    names = _SETTINGS | _OPTIONAL.get(kind, {})
    settings = {theirs: left.pop(key, None) for key, theirs in names.items()}
    heads = settings["num_attention_heads"]
    by_layer = np.broadcast_to(left.pop("attention.head_count_kv", heads), settings["num_hidden_layers"])
    head_dim = left.pop("attention.key_length", settings["hidden_size"] // heads)
    settings |= {
        "model_type": MODEL_TYPES[kind],
        "vocab_size": len(contents.metadata.get("tokenizer.ggml.tokens", ())) or left.get("vocab_size"),
        "intermediate_size": left.get("feed_forward_length"),
        "num_key_value_heads": int(by_layer.max()),
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": (kind != "qwen2" and "blk.0.attn_q.bias" in tensors) or None,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors or None,
        "rope_parameters": _rope(contents, left, head_dim),
    }
    if kind == "lfm2":
        settings["layer_types"] = ["full_attention" if count else "conv" for count in by_layer]
        settings |= {"norm_eps": settings.pop("rms_norm_eps"), "block_auto_adjust_ff_dim": False}
    elif kind == "granite":  # llama.cpp's default, where transformers has 1
        settings["attention_multiplier"] = settings["attention_multiplier"] or head_dim**-0.5
    elif kind == "smollm3":
        settings["no_rope_layers"] = [*map(int, settings["no_rope_layers"] or ())] or None
    elif kind == "gemma3":
        settings |= _gemma_3(settings, left)
    neutral = {"rope.dimension_count": head_dim, "rope.scaling.finetuned": True, "attention.causal": True}
    unknown = (key for key in left if not key.startswith(_IMPLIED) and left[key] != neutral.get(key))
    refuse_settings(left, unknown, str(contents.file), "Use the model that it was converted from.")
    return settings


def _rope(contents: Contents, left: Settings, head_dim: int) -> Settings:
    theta = left.pop("rope.freq_base", 10_000.0)
    scaling = {ours: left.pop(key) for at, ours in _SCALING.items() if (key := f"rope.scaling.{at}") in left}
    if scaling.get("rope_type") == "none":
        scaling = {}
    if stored := contents.tensors.get(ROPE_DIVISORS):  # Llama 3.1's scaling, worked out for each frequency
        divisors = stored.read(0, stored.shape[0]).numpy()
        scaling = {"rope_type": "llama3", "factor": _as_written(float(divisors.max())), **_LLAMA3}
        scaled = Rope(head_dim, theta, "llama3", scaling["factor"], original_max_position_embeddings=8192)
        expected = frequencies(Rope(head_dim, theta), False) / frequencies(scaled, False)
        if divisors.shape != expected.shape or not np.allclose(divisors, expected, rtol=1e-4):
            raise CheckpointError(f"{stored.label} scales RoPE in another way than Llama 3.1. {_GIVE_CONFIG}")
    return {"rope_type": "linear" if scaling else "default", "rope_theta": theta} | scaling


def _gemma_3(settings: Settings, left: Settings) -> Settings:
    count, window = settings["num_hidden_layers"], left.pop("attention.sliding_window", 0)
    pattern = left.pop("attention.sliding_window_pattern", 6 if window else 1)
    slides = pattern if isinstance(pattern, list) else [(index + 1) % pattern for index in range(count)]
    local = {"rope_type": "default", "rope_theta": left.pop("rope.freq_base_swa", 10_000.0)}
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local},
        # No GGUF has this. llama.cpp knows by the depth that the largest model has another.
        "query_pre_attn_scalar": settings["head_dim"]
        if count != 62
        else settings["hidden_size"] // settings["num_attention_heads"],
    }
