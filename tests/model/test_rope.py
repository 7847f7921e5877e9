import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from qnn_llama.checkpoint.config.rope_settings import read_rope
from qnn_llama.model.rope import rope_tables

TRAINED = {"original_max_position_embeddings": 2048}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    **TRAINED,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, **TRAINED}
FACTORS = {"short_factor": np.linspace(1, 3, 32).tolist(), "long_factor": np.linspace(1, 60, 32).tolist()}


@pytest.mark.parametrize("length", [2048, 8192])
@pytest.mark.parametrize(
    "parameters",
    [
        {"rope_type": "default", "rope_theta": 1e5},
        {"rope_type": "linear", "factor": 3.0},
        LLAMA3 | {"factor": 8.0},
        LLAMA3 | {"factor": 32.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "longrope", **FACTORS, **TRAINED},
    ],
)
def test_equals_transformers_at_late_positions(parameters, length):
    config = LlamaConfig(head_dim=64, max_position_embeddings=8192, rope_parameters=dict(parameters))
    expected = LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])
    rope = read_rope(
        config.rope_parameters, 64, {"max_position_embeddings": 8192, "config_class": LlamaConfig}, ()
    )
    # A frequency may differ in its last bit, and a channel's angle grows with its speed and the position.
    speeds = rope.theta ** -(np.arange(32) / 32)
    tolerance = 1e-6 + 4e-7 * np.arange(length)[:, None] * speeds
    for ours, theirs in zip(rope_tables(rope, np.arange(length), length > 2048), expected, strict=True):
        assert ours.dtype == np.float32
        assert (np.abs(ours - theirs[0, :, :32].numpy()) <= tolerance).all()
