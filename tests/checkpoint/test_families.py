"""Every family's logits against transformers', and what happens to settings."""

import pytest
import transformers

import qnn_llama
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.config import families
from qnn_llama.checkpoint.config.wrappers import WRAPPERS
from qnn_llama.errors import CheckpointError
from support import tiny
from support.checkpoints import IDS, assert_close, assert_runs_as, edit_json
from support.families import FAMILIES, LONG_ROPE_AFTER, WINDOW


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    reference = FAMILIES[request.param]()
    return reference, tiny.save_checkpoint(tmp_path_factory.mktemp(request.param), reference)


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
def test_equals_transformers(family, updater):
    reference, folder = family
    with qnn_llama.load(folder, engine="float", context=64, prefill=16, kv_updater=updater) as model:
        for length in (LONG_ROPE_AFTER, LONG_ROPE_AFTER + 1, len(IDS)):
            assert_close(model.logits(IDS[:length]), tiny.reference_logits(reference, IDS[:length]))
        session, fed = model.session(), 0
        for length in (1, WINDOW, WINDOW + 1, LONG_ROPE_AFTER, LONG_ROPE_AFTER + 1, 43, 44, len(IDS)):
            assert_close(session.feed(IDS[fed:length]), tiny.reference_logits(reference, IDS[:length])[-1])
            fed = length


def test_every_family_has_a_tiny_model():
    alone = {build().config.model_type for build in FAMILIES.values()}
    assert alone | set(WRAPPERS.values()) == families.FAMILIES.keys()


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 4, 8, 16, 32]}
# Settings in the form that each family's published checkpoints have, from before `rope_parameters`.
PUBLISHED = [
    ("llama2", {"rope_scaling": None, "is_llama_config": True, "rope_interleaved": False, "head_dim": ...}),
    ("llama2", {"transformers.js_config": {"dtype": "q4"}, "unsloth_fixed": True, "_name_or_path": "x"}),
    ("llama3", {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}}),
    ("llama3", {"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3", "factor": 32.0, **LLAMA3}}),
    ("ministral", {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "rope_theta": 1e8}),
    ("smollm3", {"max_window_layers": 28, "pretraining_tp": 2, "rope_theta": 5e6}),
    ("qwen2", {"use_sliding_window": False, "layer_types": ..., "use_mrope": False}),
    ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
    (
        "phi4-mini-longrope",
        {
            "rope_scaling": {"type": "longrope", **LONGROPE},
            "partial_rotary_factor": 0.75,
            "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
            "full_attn_mod": 1,
            "interpolate_factor": 1,
            "sliding_window": 262144,
            **dict.fromkeys(("attention_bias", "lm_head_bias", "mlp_bias"), False),
        },
    ),
    ("granite4", {"init_method": "mup", "normalization_function": "rmsnorm", "rope_theta": 10000000}),
    ("granite4", {"layer_types": ["attention"] * 2, "position_embedding_type": "nope"}),
    ("gemma", {"hidden_act": "gelu", "hidden_activation": None, "torch_dtype": "bfloat16"}),
    ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "cache_implementation": "hybrid", "layer_types": ...}),
    (
        "gemma3",
        {
            "layer_types": ...,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 100,
            "rope_theta": 1000000,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
]


@pytest.mark.parametrize(("name", "settings"), PUBLISHED)
def test_published_forms_of_settings(name, settings, tmp_path):
    FAMILIES[name]().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_parameters=..., **settings)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", dtype="float32", trust_remote_code=False
    )
    assert_runs_as(tmp_path, reference)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "mixtral"}, "mixtral.*qwen3"),
        ({"model_type": ...}, "model_type"),
        ({"model_type": "granitemoehybrid"}, "mixture of experts"),
        (
            {"model_type": "granitemoehybrid", "num_local_experts": 0, "layer_types": ["mamba", "attention"]},
            "Mamba",
        ),
        ({"clip_qkv": 8.0}, "clip_qkv"),
        ({"output_multiplier_scale": 0.5}, "output_multiplier_scale"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "unquantized"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "limit"),
        ({"intermediate_size": 96}, r"gate_proj.*\[128, 64\].*\[96, 64\]"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0}}, "factor"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(folder, settings, named):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(folder)
