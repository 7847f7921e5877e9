"""A tiny random model of each kind of multimodal checkpoint."""

import re

import transformers
from safetensors.torch import load_file, save_file

from support import tiny
from support.families import FAMILIES

_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _SMALL | {"image_size": 16, "patch_size": 8}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
# The tiny text model that each one wraps, and its other settings.
WRAPPED = {
    "gemma3": ("gemma3", {"mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4",
        {"vision_config": _SMALL | {"num_key_value_heads": 2, "head_dim": 8}, "audio_config": _SMALL},
    ),
    "idefics3": ("llama2", {}),
    "internvl": ("qwen2", {}),
    "lfm2_vl": ("lfm2", {"projector_hidden_size": 16}),
    "llava": ("llama3", {}),
    "llava_next": ("mistral", {}),
    "llava_onevision": ("qwen2", {}),
    "mistral3": ("ministral3", {}),
    "qwen3_5": ("qwen3.5", {"vision_config": _QWEN}),
    "qwen3_vl": (None, {"vision_config": _QWEN}),
    "smolvlm": ("llama2", {}),
}


def wrapped(model_type):
    text, settings = WRAPPED[model_type]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=FAMILIES[text]().config if text else dict(tiny.SIZES),
        **{"vision_config": dict(_PATCHES), **settings},
    )
    return tiny.randomized(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )


def save_as_published(folder, model):
    """CLIP's and SigLIP's tensors were published under vision_tower.vision_model, which transformers now drops."""
    tiny.save_checkpoint(folder, model)
    if model.config.vision_config.model_type.startswith(("clip", "siglip")):
        with_old_names(folder)
    return folder


def with_old_names(folder):
    def old(name):
        return re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    tensors = {old(name): tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
