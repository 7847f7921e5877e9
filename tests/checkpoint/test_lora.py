"""Adapters in PEFT's format against the same model merged by hand."""

from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.errors import CheckpointError
from support import tiny
from support.checkpoints import IDS, assert_runs_as, assert_same_weights, edit_json

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"


class Adapter:
    def __init__(self, folder, reference, base):
        self.folder, self.merged, self.base, self.tensors = folder, deepcopy(reference), base, {}
        self.merged.requires_grad_(False)
        torch.manual_seed(0)

    def adapt(self, module, rank, scale):
        weight = self.merged.get_submodule(module).weight
        a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], rank)
        weight += scale * b @ a
        if "embed" in module:
            self.tensors |= {f"{module}.lora_embedding_A": b.T, f"{module}.lora_embedding_B": a.T}
        else:
            self.tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        return weight

    def save(self, **settings):
        tensors = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "adapter_model.safetensors")
        usual = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "bias": "none", "init_lora_weights": True}
        usual |= {"base_model_name_or_path": str(self.base), "fan_in_fan_out": False, "loftq_config": {}}
        edit_json(self.folder / "adapter_config.json", **(usual | settings))
        return self.folder


@pytest.fixture
def adapter(tmp_path, reference, checkpoint):
    return Adapter(tmp_path, reference, checkpoint)


@pytest.mark.parametrize(
    ("settings", "down_rank", "scales"),
    [
        ({}, 4, (2, 2)),
        ({"use_rslora": True}, 4, (4, 4)),
        ({"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"^model\.layers\.0\..*": 2}}, 2, (0.5, 4)),
    ],
)
def test_equals_a_merge_by_hand(adapter, checkpoint, settings, down_rank, scales):
    adapter.adapt(QUERY, 4, scales[0])
    adapter.adapt(DOWN, down_rank, scales[1])
    assert_runs_as(adapter.save(**settings), adapter.merged)
    assert open_checkpoint(adapter.folder).tokenizer == open_checkpoint(checkpoint).tokenizer


def test_dora_sets_the_length_of_rows(adapter):
    weight, lengths = adapter.adapt(DOWN, 4, 2), torch.rand(64) + 0.5
    weight.copy_(torch.nn.functional.normalize(weight) * lengths[:, None])
    adapter.tensors[f"{DOWN}.lora_magnitude_vector"] = lengths
    assert_runs_as(adapter.save(use_dora=True), adapter.merged)


def test_added_tokens_with_an_adapted_embedding_and_a_saved_head(adapter):
    adapter.merged.resize_token_embeddings(296, mean_resizing=False)
    adapter.merged.requires_grad_(False)
    adapter.tensors["model.embed_tokens.base_layer.weight"] = adapter.merged.model.embed_tokens.weight.clone()
    adapter.tensors["lm_head.weight"] = adapter.merged.lm_head.weight.mul_(1.5)
    adapter.tensors["model.norm.original_module.weight"] = adapter.merged.model.norm.weight.clone()
    adapter.tensors["model.norm.modules_to_save.weight"] = adapter.merged.model.norm.weight.mul_(0.5)
    adapter.adapt("model.embed_tokens", 4, 2)
    adapter.merged.save_pretrained(adapter.folder / "merged")
    assert_same_weights(open_checkpoint(adapter.save(modules_to_save=["lm_head"])), adapter.folder / "merged")


def test_alpha_is_part_of_the_fingerprint(adapter):
    adapter.adapt(QUERY, 4, 2)
    before = open_checkpoint(adapter.save()).fingerprint
    assert open_checkpoint(adapter.save(lora_alpha=16)).fingerprint != before


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"use_dora": True}, "q_proj"),
        ({"r": 8}, "q_proj.*rank 8"),
        ({"alpha_pattern": {"(": 1}}, "patterns"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/moved/away/base"}, "base_model_name_or_path.*/moved/away/base"),
    ],
)
def test_what_cannot_be_merged_is_named(adapter, settings, named):
    adapter.adapt(QUERY, 4, 2)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(adapter.save(**settings))


@pytest.mark.parametrize("named", [None, "/another/machine/base", "someone/base-bnb-4bit"])
def test_an_adapter_is_added_to_the_base_that_is_given(adapter, checkpoint, named):
    adapter.adapt(QUERY, 4, 2)
    adapter.merged.save_pretrained(adapter.folder / "merged")
    opened = open_checkpoint(adapter.save(base_model_name_or_path=named), base=checkpoint)
    assert_same_weights(opened, adapter.folder / "merged")


def test_an_adapter_beside_a_whole_model_is_ambiguous(adapter):
    adapter.adapt(QUERY, 4, 2)
    adapter.merged.save_pretrained(adapter.save())
    with pytest.raises(CheckpointError, match="already be merged"):
        open_checkpoint(adapter.folder)
    assert_runs_as(adapter.folder / "model.safetensors", adapter.merged)


TOKENS = [IDS[3], IDS[0], 270]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("settings", "vocabulary"),
    [
        ({"trainable_token_indices": TOKENS}, 288),
        ({"trainable_token_indices": [IDS[1], 290]}, 296),
        ({"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS}}, 288),
        ({"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [5, 7]}}, 288),
        ({"trainable_token_indices": {"lm_head": TOKENS}}, 288),
        ({"trainable_token_indices": TOKENS, "target_modules": ["q_proj", "lm_head"]}, 288),
        ({"trainable_token_indices": TOKENS, "modules_to_save": ["lm_head"]}, 288),
        ({"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]}, 288),
        ({"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}, 296),
        ({"use_dora": True, "target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 288),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 288),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_of_the_embedding_equal_peft(tmp_path, tied, settings, vocabulary):
    import peft

    tiny.save_checkpoint(tmp_path / "base", tiny.tiny_model(tie_word_embeddings=tied))
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")
    torch.manual_seed(0)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings))
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    trains_head = "lm_head" in settings.get("target_modules", settings.get("modules_to_save", ()))
    if tied and trains_head and "trainable_token_indices" in settings:
        with pytest.raises(CheckpointError, match="also trains lm_head"):
            open_checkpoint(tmp_path / "adapter")
    else:
        assert_runs_as(tmp_path / "adapter", model.eval())


def test_trained_tokens_are_part_of_the_fingerprint_and_must_fit(adapter):
    adapter.tensors["model.embed_tokens.token_adapter.trainable_tokens_delta"] = torch.ones(2, 64)
    before = open_checkpoint(adapter.save(trainable_token_indices=[1, 2])).fingerprint
    assert open_checkpoint(adapter.save(trainable_token_indices=[1, 3])).fingerprint != before
    for ids in ([1], [1, 288], None):
        with pytest.raises(CheckpointError, match="trainable_token_indices"):
            open_checkpoint(adapter.save(trainable_token_indices=ids))
