"""Every family's logits against transformers', and what happens to settings."""

import pytest
import transformers

import qnn_llama
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.config import families
from qnn_llama.checkpoint.config.architecture import read_architecture
from qnn_llama.checkpoint.config.reads import model_reads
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


def test_every_setting_that_a_running_model_asks_for_is_known_to_be_read(family, monkeypatch):
    reference, asked = family[0], set()
    config_class, original = type(reference.config), type(reference.config).__getattribute__

    def recording(config, key):
        try:
            return original(config, key)
        except AttributeError:  # one that a config.json could add
            asked.add(key)
            raise

    monkeypatch.setattr(config_class, "__getattribute__", recording)
    tiny.reference_logits(reference, IDS[:4])
    monkeypatch.undo()
    # transformers also looks for the parts of composite models, for their arguments, and for further outputs.
    # The config's class has moved any rope_theta into rope_parameters.
    asked = {
        key
        for key in asked - {"text_config", "decoder", "generator", "rope_theta"}
        if not key.startswith(("_", "vision_", "output_"))
    }
    assert asked and asked <= model_reads(config_class).settings.keys()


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
    # Keys that transformers never reads for the family, though it may for another.
    ("lfm2", {"block__name_mlp": "parallel_mlp_merged", "ffn_te_autocast": False, "output_softcap": 0.0}),
    ("lfm2", {"block_ff_dim": 128, "intermediate_size": 7, "tie_embedding": True, "sliding_window": 4}),
    ("llama2", {"clip_qkv": 0.1, "logits_scaling": 8.0, "final_logit_softcapping": 1.0, "num_experts": 4}),
    ("llama2", {"partial_rotary_factor": 0.5, "sliding_window": 512, "layer_types": ["full_attention"] * 2}),
    (
        "llama2",
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0, "beta_fast": 3, "mrope_section": [8]}},
    ),
    ("qwen2", {"rope_scaling": {"rope_type": "default", "factor": 2.0, "llama_4_scaling_beta": 0.5}}),
    ("mistral", {"attention_bias": True, "is_causal": True, "hidden_activation": "gelu"}),
    ("gemma", {"hidden_activation": "silu", "query_pre_attn_scalar": 3}),
    ("gemma3", {"image_token_id": 7, "mm_tokens_per_image": 4, "next_months_key": {"on": True}}),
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
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "mixture of experts"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2.0}}, "partial_rotary"),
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
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(folder, settings, named):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(CheckpointError, match=named):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("family", "key"), [("gemma4_text", "attention_k_eq_v"), ("gemma2", "use_bidirectional_attention")]
)
def test_nobody_is_told_to_remove_a_setting_that_defines_the_model(family, key):
    with pytest.raises(CheckpointError, match=f"{key}.*another model") as refusal:
        read_architecture({"model_type": family, key: True}, "config.json")
    assert "remove" not in str(refusal.value)
