"""The text model inside each kind of multimodal checkpoint, against the whole model in transformers."""

import pytest
import transformers
from peft import LoraConfig, get_peft_model

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.config.wrappers import WRAPPERS
from qnn_llama.errors import CheckpointError
from support import tiny
from support.checkpoints import assert_runs_as, edit_json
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


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_is_taken_with_a_note(model_type, tmp_path):
    whole = wrapped(model_type)
    whole.save_pretrained(tmp_path)
    assert_runs_as(tmp_path, whole)
    (note,) = open_checkpoint(tmp_path).notes
    assert "Only the text model" in note
    assert model_type in note


def test_a_lora_that_also_adapts_the_image_encoder(tmp_path):
    wrapped("mistral3").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "base", attn_implementation="eager"
    )
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    assert_runs_as(tmp_path / "lora", adapted.eval())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "paligemma"}, "paligemma"),
        ({"text_config": {"model_type": "mixtral"}}, "mixtral"),
        ({"quantization_config": {"quant_method": "fp8"}}, "unquantized"),
    ],
)
def test_what_cant_be_taken_is_refused_by_name(settings, named, tmp_path):
    wrapped("mistral3").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(tmp_path)
