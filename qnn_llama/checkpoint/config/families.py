"""What sets each family apart from Llama, by transformers' `model_type`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qnn_llama.checkpoint.config.settings import Settings, positive
from qnn_llama.model.config import DeltaSizes, Mixer

QKV = ("q_proj", "k_proj", "v_proj")
MAX_TAPS = 64


@dataclass(frozen=True)
class Family:
    """What transformers' code for a family does without its config saying so."""

    features: Mapping[str, Any] = field(default_factory=dict)  # fields of ModelConfig
    # Its names for the decoder's modules, where they aren't Llama's. Matrices that share a name are stored as one.
    modules: Mapping[str, str] = field(default_factory=dict)
    partial_rope: bool = False
    norms_from_one: bool = False  # norms multiply by 1 + weight
    scaled_embedding: bool = False  # by the square root of the hidden size
    # Settings that its config class has, and that must be off.
    refused: tuple[str, ...] = ()
    rope_extras: tuple[str, ...] = ()  # parameters of RoPE that only its code reads, and that are honoured
    mixers: Mapping[str, Mixer] = field(default_factory=dict)  # by its layer_types that aren't attention
    unused: tuple[str, ...] = ()  # beginnings of the names of tensors that only training reads
    # From its settings, to those that it names or derives in another way than the other families do.
    # Under "features" go the fields of ModelConfig that follow from them.
    translate: Callable[[Settings], Settings] = lambda settings: {}


def _granite_4(settings: Settings) -> Settings:
    if settings["num_local_experts"]:
        raise NotImplementedError("a mixture of experts (num_local_experts isn't 0)")
    if set(settings["layer_types"]) != {"full_attention"}:
        raise NotImplementedError("Mamba layers (in layer_types)")
    turns = int(settings["position_embedding_type"] == "rope")
    return {
        "intermediate_size": settings["shared_intermediate_size"],
        "no_rope_layers": [turns] * settings["num_hidden_layers"],
    }


def _gemma_3(settings: Settings) -> Settings:
    """Both ways, a token sees half of the window on each side. transformers' releases differ in how they hold that."""
    if not settings["use_bidirectional_attention"]:
        return {}
    window = settings["as_saved"].get("sliding_window", settings["config_class"].sliding_window)
    return {"sliding_window": window // 2 + 1, "features": {"both_ways": True}}


def _gemma_4(settings: Settings) -> Settings:
    if settings["enable_moe_block"]:
        raise NotImplementedError("a mixture of experts (enable_moe_block)")
    if settings["use_bidirectional_attention"] == "all":  # "vision" concerns only an image's tokens
        raise NotImplementedError("attention both ways (use_bidirectional_attention)")
    count, own = settings["num_hidden_layers"], settings["per_layer"]
    shared = range(count - settings["num_kv_shared_layers"], count) if settings["use_double_wide_mlp"] else ()
    doubled = {"intermediate_size": 2 * settings["intermediate_size"]}
    wide = {index: own.get(index, {}) | doubled for index in shared}
    size = settings["hidden_size_per_layer_input"] and positive(settings, "hidden_size_per_layer_input")
    return {"attention_multiplier": 1.0, "per_layer": own | wide, "features": {"per_layer_size": size or 0}}


def _lfm2(settings: Settings) -> Settings:
    inner, multiplier = settings["intermediate_size"], settings["block_ffn_dim_multiplier"]
    if settings["block_auto_adjust_ff_dim"]:
        inner = int(2 * inner / 3)
        if multiplier is not None:
            multiple = settings["block_multiple_of"]
            inner = -(-int(multiplier * inner) // multiple) * multiple
    biased = ("b_proj", "c_proj", "x_proj", "conv", "out_proj") if settings["conv_bias"] else ()
    return {
        "intermediate_size": inner,
        "rms_norm_eps": settings["norm_eps"],
        "hidden_act": "silu",
        "features": {"conv_taps": _taps(settings, "conv_L_cache"), "biased": biased},
    }


def _qwen3_5(settings: Settings) -> Settings:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    sizes = DeltaSizes(*(positive(settings, f"linear_{name}") for name in names))
    if sizes.value_heads % sizes.key_heads:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    biased = ("a_proj", *((*QKV, "g_proj", "o_proj") if settings["attention_bias"] else ()))
    taps = _taps(settings, "linear_conv_kernel_dim")
    return {"features": {"delta": sizes, "conv_taps": taps, "biased": biased}}


def _taps(settings: Settings, key: str) -> int:
    if not 2 <= settings[key] <= MAX_TAPS:
        raise ValueError(f"{key} must be 2 to {MAX_TAPS}, not {settings[key]}")
    return int(settings[key])


# With output norms, post_attention_layernorm means what it says, and the MLP's input has another name.
_OUTPUT_NORMS = {
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
_OLMO = Family(
    {"input_norms": False, "output_norms": True, "qk_norm": True, "qk_norm_across_heads": True}, _OUTPUT_NORMS
)
# RoPE with an axis each for time, height and width. A token of text has one position on all three, which is plain RoPE.
_IMAGE_ROPE = ("mrope_section", "mrope_interleaved")
_BOTH_WAYS = ("use_bidirectional_attention",)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "ministral3": Family(rope_extras=("llama_4_scaling_beta",)),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "smollm3": Family(),
    "qwen2": Family({"biased": QKV}),
    "qwen3": Family({"qk_norm": True}),
    "qwen3_vl_text": Family({"qk_norm": True}, rope_extras=_IMAGE_ROPE),
    "qwen3_5_text": Family(
        {"qk_norm": True, "attention_gate": True},
        {"x_proj": "linear_attn.in_proj_qkv"}
        | {f"{name}_proj": f"linear_attn.in_proj_{name}" for name in "zab"}
        | {"conv": "linear_attn.conv1d", "out_rms": "linear_attn.norm", "out_proj": "linear_attn.out_proj"},
        partial_rope=True,
        norms_from_one=True,
        rope_extras=_IMAGE_ROPE,
        mixers={"linear_attention": "delta"},
        unused=("mtp.",),
        translate=_qwen3_5,
    ),
    "lfm2": Family(
        {"qk_norm": True},
        {"attn_norm": "operator_norm", "mlp_norm": "ffn_norm", "final_norm": "embedding_norm"}
        | {"q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"}
        | {"o_proj": "self_attn.out_proj"}
        | {"gate_proj": "feed_forward.w1", "up_proj": "feed_forward.w3", "down_proj": "feed_forward.w2"}
        | dict.fromkeys(("b_proj", "c_proj", "x_proj"), "conv.in_proj")
        | {"conv": "conv.conv", "out_proj": "conv.out_proj"},
        mixers={"conv": "convolution"},
        translate=_lfm2,
    ),
    "phi3": Family(
        modules=dict.fromkeys(QKV, "self_attn.qkv_proj")
        | dict.fromkeys(("gate_proj", "up_proj"), "mlp.gate_up_proj"),
        partial_rope=True,
    ),
    "granite": Family(),
    "granitemoehybrid": Family(
        modules=dict.fromkeys(("gate_proj", "up_proj"), "shared_mlp.input_linear")
        | {"down_proj": "shared_mlp.output_linear"},
        translate=_granite_4,
    ),
    "gemma": Family(norms_from_one=True, scaled_embedding=True, refused=_BOTH_WAYS),
    "gemma2": Family(
        {"output_norms": True},
        _OUTPUT_NORMS,
        norms_from_one=True,
        scaled_embedding=True,
        refused=_BOTH_WAYS,
    ),
    "gemma3_text": Family(
        {"output_norms": True, "qk_norm": True},
        _OUTPUT_NORMS,
        norms_from_one=True,
        scaled_embedding=True,
        # transformers doesn't apply this cap and Google's code does, so a model with one is ambiguous.
        refused=("attn_logit_softcapping",),
        translate=_gemma_3,
    ),
    "gemma4_text": Family(
        {"output_norms": True, "qk_norm": True, "value_norm": True, "layer_scales": True},
        _OUTPUT_NORMS
        | {
            "ple_gate_proj": "per_layer_input_gate",
            "ple_proj": "per_layer_projection",
            "ple_out_norm": "post_per_layer_input_norm",
        },
        scaled_embedding=True,
        refused=("attention_k_eq_v",),
        translate=_gemma_4,
    ),
}
