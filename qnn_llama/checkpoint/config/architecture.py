"""From a config.json to the decoder's features, with transformers supplying each family's defaults."""

import copy
import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qnn_llama.checkpoint.config.bert import BERTS, bert_config
from qnn_llama.checkpoint.config.families import FAMILIES, QKV, Family
from qnn_llama.checkpoint.config.layer_settings import read_layers
from qnn_llama.checkpoint.config.reads import model_reads
from qnn_llama.checkpoint.config.settings import FROM_MLX, Settings, positive, refuse_settings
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
# What is honoured here even where the family's config class lacks it.
_HONOURED = {"head_dim", "tie_word_embeddings", "partial_rotary_factor", "original_max_position_embeddings"}
_OTHER_FILES = ("transformers_weights", "configuration_files")  # with these, transformers loads other files
_ANOTHER_MODEL = "They change what the model computes, so use another model of the family."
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
    if not isinstance(model_type, str) or model_type not in (*FAMILIES, *BERTS):
        raise CheckpointError(
            f"{where} has the model_type {model_type!r}, which isn't supported. "
            f"These are: {', '.join(FAMILIES)}; and the text model inside {', '.join(WRAPPERS)}. "
            f"To embed and rerank, also {', '.join(BERTS)}."
        )
    if isinstance(settings.get("quantization"), dict) and "group_size" in settings["quantization"]:
        raise CheckpointError(f"{where} is of a model that MLX quantized. {FROM_MLX}")
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    try:
        if int(settings.get("num_hidden_layers", 1)) > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is over the limit of {MAX_LAYERS}")
        if model_type in BERTS:
            refuse_settings(settings, filter(settings.get, _OTHER_FILES), where)
            config = dataclasses.replace(
                bert_config(settings), activation=_activation(settings.get("hidden_act", "gelu"))
            )
            return Architecture(config, Family(), False, config.head_dim**-0.5, 1.0, 1.0, 1.0)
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
    refuse_settings(settings, filter(settings.get, family.refused), where, _ANOTHER_MODEL)
    refuse_settings(settings, filter(settings.get, _OTHER_FILES), where)
    with _quietly():
        config = config_class(**copy.deepcopy(settings))
    # The class has converted the older keys that it knows, and keeps any others as they came.
    extra = {key for key in (settings.keys() & vars(config).keys()) - fields - _HONOURED if key[:1] != "_"}
    kept = {key: value for key, value in vars(config).items() if key not in extra}
    reads = model_reads(config_class).settings if extra else {}
    read = (key for key in extra & reads.keys() if settings[key] not in reads[key])
    refuse_settings(settings, [key for key in read if not _attends_to_all(key, settings[key], kept)], where)
    per_layer = config.to_dict()["per_layer_config"] if config.is_heterogeneous else {}
    complete = dict.fromkeys(fields) | kept | {"model_type": config.model_type, "config_class": config_class}
    complete["as_saved"] = settings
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


def _attends_to_all(key: str, value: object, settings: Settings) -> bool:
    """transformers' cache reads these two for any family, and then drops keys that the model would attend to."""
    if key == "sliding_window":
        covers_all = isinstance(value, int) and value >= settings["max_position_embeddings"]
        return covers_all or bool(settings.get("layer_types"))  # which then says that no layer slides
    return key == "layer_types" and value == ["full_attention"] * settings["num_hidden_layers"]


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


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} isn't one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _model_config(settings: Settings, family: Family) -> ModelConfig:
    sizes = {ours: positive(settings, theirs) for ours, theirs in _SIZES.items()}
    activation = _activation(settings.get("hidden_activation") or settings["hidden_act"])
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
        activation=activation,
        attention_softcap=positive(settings, "attn_logit_softcapping"),
        logit_softcap=positive(settings, "final_logit_softcapping"),
        **{"biased": biased, **family.features, **settings.get("features", {})},
    )
