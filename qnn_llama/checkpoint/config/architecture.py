"""From a config.json to the decoder's features, with transformers supplying each family's defaults."""

import copy
import dataclasses
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qnn_llama.checkpoint.config.families import FAMILIES, QKV, Family
from qnn_llama.checkpoint.config.layer_settings import read_layers
from qnn_llama.checkpoint.config.settings import Settings, positive, refuse_settings
from qnn_llama.checkpoint.config.wrappers import WRAPPERS, text_settings
from qnn_llama.errors import CheckpointError, QnnLlamaError
from qnn_llama.model.config import Activation, ModelConfig

MAX_LAYERS = 4096

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ROPE_SETTINGS = {"rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings"}
# Where a checkpoint came from, how it was trained, and how other programs should run or sample it.
_BOOKKEEPING = re.compile(
    r"""_.* | .*_version | .*_token_ids? | .*dropout.* | .*_pdrop | unsloth_.* | transformers\.js_config
    | model_type | model_name | name_or_path | auto_map | torch_dtype | is_llama_config | tokenizer_class
    | pretraining_tp | gradient_checkpointing | use_cache | cache_implementation | attn_implementation
    | use_flash_attn | use_flash_attention(_2)? | max_sequence_length | num_labels | finetuning_task | prefix
    | task_specific_params | torchscript | use_bfloat16 | tf_legacy_loss | return_dict.*
    | (max|min)_(length|new_tokens) | do_sample | early_stopping | num_beam(s|_groups) | temperature
    | top_[kp] | typical_p | .*_penalty | .*no_repeat_ngram_size | bad_words_ids | num_return_sequences
    | remove_invalid_values | .*suppress_tokens | is_decoder
    | output_(attentions|hidden_states|scores|past)""",
    re.VERBOSE,
)
# Features that the decoder lacks, or that only some families have, with the value that leaves them off.
_SWITCHED_OFF: Settings = {
    "add_cross_attention": False,
    "attention_bias": False,
    "full_attn_mod": 1,
    "interpolate_factor": 1,
    "is_encoder_decoder": False,
    "lm_head_bias": False,
    "mlp_bias": False,
    "pruned_heads": {},
    "qk_layer_norms": False,
    "rope_interleaved": False,
    "tie_encoder_decoder": False,
    "use_mrope": False,
    "use_sliding_window": False,
}
_EXPERTS = ("enable_moe_block", "num_local_experts", "num_experts")
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "max_positions": "max_position_embeddings",
}


@dataclass(frozen=True)
class Architecture:
    """The decoder's config, and what must be folded into the weights for the decoder to run them."""

    config: ModelConfig
    family: Family
    tied: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


def read_architecture(settings: Settings, where: str) -> Architecture:
    """`settings` are those of a config.json, and `where` names their file."""
    settings = text_settings(settings)
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        settings = settings | {"model_type": "ministral"}  # as transformers' AutoConfig reads it
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{where} has the model_type {model_type!r}, which isn't supported. "
            f"These are: {', '.join(FAMILIES)}; and the text model inside {', '.join(WRAPPERS)}."
        )
    if settings.get("quantization_config"):
        raise CheckpointError(
            f"{where} has a quantization_config. Use the unquantized model, in fp32, fp16 or bf16."
        )
    try:
        return _architecture(_with_defaults(settings, where), FAMILIES[model_type])
    except QnnLlamaError:
        raise
    except NotImplementedError as error:
        raise CheckpointError(
            f"{where} describes a model with {error}, which qnn-llama doesn't run. Use a dense model of the family."
        ) from error
    except Exception as error:  # transformers' validation raises many unrelated types
        raise CheckpointError(f"{where} is invalid: {' '.join(str(error).split())}. Correct it.") from error


def _with_defaults(settings: Settings, where: str) -> Settings:
    from transformers import CONFIG_MAPPING  # takes seconds, which those who run a bundle needn't wait

    config_class = CONFIG_MAPPING[settings["model_type"]]
    family = FAMILIES[settings["model_type"]]
    fields = {field.name for field in dataclasses.fields(config_class)}
    known = fields | _ROPE_SETTINGS | {"head_dim", *family.legacy}
    unknown = [key for key in settings.keys() - known if not _harmless(key, settings[key], family)]
    if experts := [key for key in _EXPERTS if settings.get(key)]:
        raise NotImplementedError(f"a mixture of experts ({experts[0]} = {settings[experts[0]]})")
    refuse_settings(settings, unknown + [key for key in family.refused if settings.get(key)], where)
    if int(settings.get("num_hidden_layers", 1)) > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is over the limit of {MAX_LAYERS}")
    with _quietly():
        config = config_class(**copy.deepcopy({key: settings[key] for key in settings.keys() & known}))
    per_layer = config.to_dict()["per_layer_config"] if config.is_heterogeneous else {}
    complete = dict.fromkeys(fields) | vars(config) | {"model_type": config.model_type}
    complete["per_layer"] = {int(index): own for index, own in per_layer.items()}
    return complete | family.translate(complete)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers advises on the style of configs that are fine, Phi's published ones among them."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _harmless(key: str, value: Any, family: Family) -> bool:
    return bool(_BOOKKEEPING.fullmatch(key)) or value == family.assumed.get(key, _SWITCHED_OFF.get(key))


def _architecture(settings: Settings, family: Family) -> Architecture:
    config = _model_config(settings, family)
    scalar = positive(settings, "query_pre_attn_scalar", config.head_dim)
    embedding_scale = math.sqrt(config.hidden_size) if family.scaled_embedding else 1.0
    return Architecture(
        config,
        family,
        tied=bool(settings.get("tie_word_embeddings")),
        attention_scale=positive(settings, "attention_multiplier", scalar**-0.5),
        embedding_scale=positive(settings, "embedding_multiplier", embedding_scale),
        residual_scale=positive(settings, "residual_multiplier", 1.0),
        logit_scale=1 / positive(settings, "logits_scaling", 1.0),
    )


def _model_config(settings: Settings, family: Family) -> ModelConfig:
    sizes = {ours: positive(settings, theirs) for ours, theirs in _SIZES.items()}
    activation = settings.get("hidden_activation") or settings["hidden_act"]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"the activation {activation!r} isn't one of {', '.join(_ACTIVATIONS)}")
    head_dim = positive(settings, "head_dim", sizes["hidden_size"] // sizes["num_heads"])
    ropes, layers = read_layers(settings, family, head_dim)
    if any(sizes["num_heads"] % (layer.num_kv_heads or sizes["num_kv_heads"]) for layer in layers):
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    biased: tuple[str, ...] = (*QKV, "o_proj") if settings.get("attention_bias") else ()
    biased += ("gate_proj", "up_proj", "down_proj") if settings.get("mlp_bias") else ()
    return ModelConfig(
        family=settings["model_type"],
        **sizes,
        head_dim=head_dim,
        norm_eps=positive(settings, "rms_norm_eps"),
        ropes=ropes,
        layers=layers,
        activation=_ACTIVATIONS[activation],
        attention_softcap=positive(settings, "attn_logit_softcapping"),
        logit_softcap=positive(settings, "final_logit_softcapping"),
        **{"biased": biased, **family.features, **settings.get("features", {})},
    )
