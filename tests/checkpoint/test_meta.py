"""Meta's and llama2.c's layouts."""

import pytest
import torch

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.meta import translate_params
from qnn_llama.errors import CheckpointError
from support import tiny
from support.checkpoints import assert_runs_as, assert_same_weights
from support.meta import PARAMS, meta_state, save_meta


@pytest.mark.parametrize(("files", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
def test_equals_the_same_model_in_transformers_layout(tmp_path, reference, checkpoint, files, embedding_axis):
    save_meta(tmp_path, reference, files, embedding_axis)
    assert_runs_as(tmp_path, reference)
    assert_same_weights(open_checkpoint(tmp_path / "consolidated.00.pth"), checkpoint)


@pytest.mark.parametrize(("dim", "factor"), [(2048, 32), (3072, 32), (4096, 8), (8192, 8), (16384, 8)])
def test_the_rope_factor_of_metas_releases(dim, factor):
    params = PARAMS | {"dim": dim, "use_scaled_rope": True}
    assert translate_params(params, {}, "params.json")["rope_scaling"]["factor"] == factor


def test_scaled_rope(tmp_path):
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, **scaling}
    model = tiny.tiny_model(rope_parameters=rope, max_position_embeddings=131072)
    save_meta(tmp_path, model, use_scaled_rope=True, rope_theta=5e5, rope_scale_factor=32)
    model.save_pretrained(tmp_path / "hf")
    assert open_checkpoint(tmp_path).config == open_checkpoint(tmp_path / "hf").config


def test_llama2c_carries_its_own_settings(tmp_path):
    model = tiny.tiny_model(tie_word_embeddings=True, rms_norm_eps=1e-5, num_key_value_heads=4)
    arguments = {
        "dim": 64,
        "n_layers": 2,
        "n_heads": 4,
        "n_kv_heads": None,
        "max_seq_len": 256,
        "dropout": 0.1,
    }
    state = {f"_orig_mod.{name}": tensor for name, tensor in meta_state(model).items()}
    torch.save(
        {"model": state, "model_args": arguments, "best_val_loss": torch.tensor(1.0)}, tmp_path / "s.pt"
    )
    assert_runs_as(tmp_path / "s.pt", model)
    assert open_checkpoint(tmp_path / "s.pt").config.max_positions == 256


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"moe": {"num_experts": 8}}, "moe"),
        ({"n_heads": ...}, "n_heads"),
        ({"n_kv_heads": 4}, "attention.wk.weight"),
        ({"n_layers": 1}, "layers.1"),
        ({"vocab_size": 32000}, "tok_embeddings"),
        ({"use_scaled_rope": "false"}, "use_scaled_rope"),
        ({"use_scaled_rope": True}, "dim 64.*rope_scale_factor"),
    ],
)
def test_wrong_params_are_named(tmp_path, reference, params, named):
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(save_meta(tmp_path, reference, **params))


def test_a_missing_parallel_file_is_named(tmp_path, reference):
    (save_meta(tmp_path, reference, files=4) / "consolidated.01.pth").unlink()
    with pytest.raises(CheckpointError, match=r"consolidated\.01\.pth is missing"):
        open_checkpoint(tmp_path)
