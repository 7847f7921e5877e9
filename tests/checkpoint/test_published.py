"""The sizes and settings of published models are accepted, and export can cut each into stages that a chip loads."""

import math

import pytest

from qnn_llama.bundle.chips import find_chip
from qnn_llama.checkpoint.config.architecture import read_architecture
from qnn_llama.model.decoder import model_states
from qnn_llama.model.layout import Layout, step_shapes
from qnn_llama.pipeline.forecast import forecasts
from qnn_llama.pipeline.needs import estimate_needs
from qnn_llama.pipeline.sizing import plan_layout
from qnn_llama.quantizers.recipes.methods import choose_methods
from qnn_llama.quantizers.recipes.recipe import cache_bytes, matrix_shapes, resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme


def sized(model_type, layers, hidden, inner, heads, key_heads, vocabulary, **others):
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    sizes = dict(zip(names, (layers, hidden, inner, heads, key_heads), strict=True))
    return {"model_type": model_type, "vocab_size": vocabulary, **sizes, **others}


def wrapped(model_type, text):
    return {"model_type": model_type, "text_config": text, "vision_config": {}}


def gemma4(*sizes, period, **others):
    kinds = (["sliding_attention"] * (period - 1) + ["full_attention"]) * (sizes[0] // period)
    off = {"enable_moe_block": False, "expert_intermediate_size": None, "num_global_key_value_heads": None}
    text = sized("gemma4_text", *sizes, 262144, layer_types=kinds, global_head_dim=512, **off, **others)
    return wrapped("gemma4", text | {"final_logit_softcapping": 30.0})


def qwen3_5(*sizes, value_heads):
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    rope |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    text = sized("qwen3_5_text", *sizes, 248320, linear_num_value_heads=value_heads, rope_parameters=rope)
    text |= {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
    }
    return wrapped("qwen3_5", text | {"mamba_ssm_dtype": "float32", "tie_word_embeddings": True})


def lfm2(hidden, inner, heads):
    own = {
        "block_dim": hidden,
        "block_ff_dim": inner,
        "conv_dim": hidden,
        "conv_dim_out": hidden,
        "num_heads": heads,
    }
    own |= {
        "block_use_swiglu": True,
        "use_pos_enc": True,
        "conv_use_xavier_init": True,
        "block_norm_eps": 1e-5,
    }
    return sized("lfm2", 16, hidden, inner, heads, 8, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14], **own)


GRANITE = {"num_local_experts": 0, "layer_types": ["attention"] * 28, "position_embedding_type": "rope"}
GRANITE |= {"shared_intermediate_size": 2048, "tie_word_embeddings": True}
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 8192,
    "attention_factor": 1.208,
}
GEMMA_3 = sized("gemma3_text", 26, 1152, 6912, 4, 1, 262144, sliding_window=512)
# Each one's settings, and the billions of weights in its text model, without encoders.
MODELS = {
    "granite-4.0-350m": (sized("granitemoehybrid", 28, 1024, 2048, 16, 4, 100352, **GRANITE), 0.35),
    "OLMo-2-1B": (sized("olmo2", 16, 2048, 8192, 16, 16, 100352, rope_theta=500000), 1.48),
    "Olmo-3-7B": (sized("olmo3", 32, 4096, 11008, 32, 32, 100278, rope_theta=500000, rope_scaling=YARN), 7.3),
    "Ministral-3-3B": (wrapped("mistral3", sized("ministral3", 26, 3072, 9216, 32, 8, 131072)), 3.4),
    "gemma-3-1b": (GEMMA_3, 1.0),
    "gemma-4-E2B": (
        gemma4(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
        4.6,
    ),
    "gemma-4-E4B": (gemma4(42, 2560, 10240, 8, 2, period=6, num_kv_shared_layers=18), 7.5),
    "LFM2-350M": (lfm2(1024, 6656, 16), 0.354),
    "LFM2-1.2B": (lfm2(2048, 12288, 32), 1.17),
    "Qwen3.5-0.8B": (qwen3_5(24, 1024, 3584, 8, 2, value_heads=16), 0.75),
    "Qwen3.5-4B": (qwen3_5(32, 2560, 9216, 16, 4, value_heads=32), 4.2),
}


@pytest.mark.parametrize("name", MODELS)
def test_is_accepted_and_sized(name):
    settings, billions = MODELS[name]
    architecture = read_architecture(settings, name)
    config = architecture.config
    weights = sum(map(math.prod, config.weight_shapes().values()))
    tied = architecture.tied * config.vocab_size * config.hidden_size
    assert (weights - tied) / 1e9 == pytest.approx(billions, rel=0.02)

    recipe = resolve(config, [find_scheme("16a4w_block")])
    chips = [find_chip("SM8750")]
    layout, _ = plan_layout(config, recipe, Layout.whole(config, step_shapes((4096,), 128)), chips, None)
    stages = forecasts(config, recipe, layout)
    assert max(stage.file_bytes(chips[0]) for stage in stages) < 1.5e9
    assert estimate_needs(stages, chips, choose_methods(config, recipe, "fast")).host_bytes <= 13e9


def test_gemma_3s_windows_take_a_third_of_the_memory_of_whole_caches():
    config = read_architecture(GEMMA_3, "config.json").config
    layout = Layout.whole(config, step_shapes((4096,), 128))
    rings, whole = cache_bytes(layout.plan(config), "uint16", 4096), 26 * 2 * 256 * 4096 * 2
    assert rings <= whole / 3


def test_the_sizes_that_the_manual_gives():
    def config(name):
        return read_architecture(MODELS[name][0], name).config

    def snapshot_bytes(name):
        return sum(2 * math.prod(state.shape) for state in model_states(config(name)))

    assert snapshot_bytes("Qwen3.5-0.8B") == pytest.approx(10e6, rel=0.02)
    assert snapshot_bytes("LFM2-350M") == pytest.approx(41e3, rel=0.02)
    assert math.prod(matrix_shapes(config("gemma-4-E2B"))["embedding"]) == pytest.approx(2.8e9, rel=0.02)
