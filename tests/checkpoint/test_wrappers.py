"""The text model inside each kind of multimodal checkpoint, against the whole model in transformers."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.config.wrappers import WRAPPERS
from qnn_llama.errors import CheckpointError
from support.adapters import save_lora
from support.checkpoints import assert_runs_as, edit_json
from support.vision import save_seeing_model
from support.wrapped import save_as_published, with_old_names, wrapped


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_is_taken_with_a_note(model_type, tmp_path):
    whole = wrapped(model_type)
    whole.save_pretrained(tmp_path)
    assert_runs_as(tmp_path, whole)
    (note,) = open_checkpoint(tmp_path).notes
    assert "Only the text model" in note
    assert model_type in note


def as_peft_loads(base, adapter):
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, attn_implementation="eager")
    return peft.PeftModel.from_pretrained(model, adapter).eval()


@pytest.mark.filterwarnings("ignore:The following alpha_pattern")
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_merged_lora_equals_peft(model_type, tmp_path):
    whole = wrapped(model_type)
    base = save_as_published(tmp_path / "base", whole)
    # PEFT can't wrap the modules that Gemma 4's encoders call q_proj and v_proj.
    some = r".*language_model.*[qv]_proj" if model_type == "gemma4" else ["q_proj", "v_proj"]
    first, second = [name for name, _ in whole.named_modules() if name.endswith(("down_proj", "w2"))][-2:]
    patterns = {"alpha_pattern": {first: 64, r"^model\.layers\..*": 1}, "rank_pattern": {f"^{second}": 2}}
    for number, settings in enumerate([{}, {"target_modules": some}, patterns]):
        save_lora(folder := tmp_path / str(number), whole, base, **settings)
        assert_runs_as(folder, as_peft_loads(base, folder))


def test_patterns_match_todays_names_in_an_adapter_with_the_published_ones(tmp_path):
    base = save_as_published(tmp_path / "base", whole := wrapped("gemma3"))
    patterns = {"alpha_pattern": {"model.language_model.layers.0.self_attn.v_proj": 64}}
    save_lora(lora := tmp_path / "lora", whole, base, target_modules=["v_proj"], **patterns)
    old = {
        name.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower.", "vision_tower.vision_model."
        ): tensor.clone()
        for name, tensor in load_file(lora / "adapter_model.safetensors").items()
    }
    save_file(old, lora / "adapter_model.safetensors")
    assert_runs_as(lora, as_peft_loads(base, lora))


@pytest.mark.parametrize("kind", ["smolvlm", "llava", "llava_siglip"])
def test_a_lora_is_merged_into_the_image_encoder_too(kind, tmp_path):
    model, processor = save_seeing_model(tmp_path / "base", kind)
    with_old_names(tmp_path / "base")
    first = next(name for name, _ in model.named_modules() if "vision" in name and name.endswith("v_proj"))
    save_lora(tmp_path / "lora", model, tmp_path / "base", alpha_pattern={f"^{first}": 64})
    as_peft_loads(tmp_path / "base", tmp_path / "lora").merge_and_unload().save_pretrained(
        tmp_path / "merged"
    )
    processor.save_pretrained(tmp_path / "merged")
    ours, theirs = (open_checkpoint(tmp_path / name).encoder.tensors() for name in ("lora", "merged"))
    torch.testing.assert_close(ours, theirs)


def test_what_cant_be_merged_into_an_encoder_matters_only_if_that_is_taken(tmp_path):
    model, _ = save_seeing_model(tmp_path / "base", "llava")
    save_lora(tmp_path / "lora", model, tmp_path / "base", target_modules=["patch_embedding", "q_proj"])
    with pytest.raises(CheckpointError, match=r"patch_embedding.*--image-size 0"):
        open_checkpoint(tmp_path / "lora")
    assert open_checkpoint(tmp_path / "lora", image_size=0).encoder is None


@pytest.mark.parametrize("absent", range(3))
def test_the_template_is_the_one_that_the_processor_takes(absent, tmp_path):
    save_seeing_model(tmp_path, "llava")
    (tmp_path / "chat_template.jinja").write_text("jinja")
    for name in ["processor_config.json", "chat_template.json", "tokenizer_config.json"][absent:]:
        edit_json(tmp_path / name, chat_template=name)
    expected = transformers.LlavaProcessor.get_processor_dict(tmp_path)[0]["chat_template"]
    assert open_checkpoint(tmp_path, image_size=0).tokenizer.chat_template == expected


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "paligemma"}, "paligemma"),
        ({"text_config": {"model_type": "mixtral"}}, "mixtral"),
        ({"quantization_config": {"quant_method": "gptq"}}, "unquantized"),
    ],
)
def test_what_cant_be_taken_is_refused_by_name(settings, named, tmp_path):
    wrapped("mistral3").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(tmp_path)
