"""What mlx-lm saves, made here by the steps of its models' `sanitize`, against the original in transformers."""

import pytest
import torch
from safetensors.torch import save_file

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.errors import CheckpointError
from qnn_llama.evaluation.verify.float_check import load_reference
from support.checkpoints import assert_runs_as, edit_json
from support.families import FAMILIES

SHIFTED = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")


def save_as_mlx(folder, model, turned=True):
    model.config.save_pretrained(folder)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if model.config.model_type == "qwen3_5_text" and name.removesuffix(".weight").endswith(SHIFTED):
            tensor = tensor + 1
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", f"mlp.{part}_proj")] = half
        elif name != "lm_head.weight" or not model.config.tie_word_embeddings:
            name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
            tensors[name] = tensor.mT if tensor.ndim == 3 and turned else tensor
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    return folder


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "granite4", "gemma3", "phi3"])
def test_fused_weights_equal_the_original(family, tmp_path):
    model = FAMILIES[family]()
    assert_runs_as(save_as_mlx(tmp_path, model), model)
    assert "doesn't read" in load_reference(open_checkpoint(tmp_path))  # or verify would blame us


def test_norms_that_may_have_been_shifted_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="MLX saved"):
        open_checkpoint(save_as_mlx(tmp_path, FAMILIES["qwen3.5"](), turned=False))


def test_quantized_weights_are_refused_as_mlxs(folder):
    packed = {"model.embed_tokens.weight": torch.zeros(288, 8, dtype=torch.uint32)}
    save_file(packed, folder / "model.safetensors", {"format": "mlx"})
    with pytest.raises(CheckpointError, match=r"MLX.*--dequantize"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["adapters", "0000100_adapters", "adapter_model"])
def test_an_adapter_is_refused_as_mlxs(name, checkpoint, tmp_path):
    file = tmp_path / f"{name}.safetensors"
    save_file({"model.layers.0.self_attn.q_proj.lora_a": torch.ones(64, 8)}, file)
    settings = {
        "model": str(checkpoint),
        "fine_tune_type": "lora",
        "lora_parameters": {"rank": 8, "scale": 20},
    }
    edit_json(tmp_path / "adapter_config.json", **settings)
    for path in (tmp_path, file):
        with pytest.raises(CheckpointError, match=r"MLX's.*mlx_lm\.fuse"):
            open_checkpoint(path)
