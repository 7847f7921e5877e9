"""GGUF files as the gguf package writes them, against transformers' own reader of them."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer

import qnn_llama
from qnn_llama import CheckpointError
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.checkpoint.folder import weight_names
from support import tiny
from support.checkpoints import assert_runs_as, assert_same_weights

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
MODELS = {
    "llama": {
        "tie_word_embeddings": True,
        "max_position_embeddings": 131_072,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, **LLAMA3},
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 3.0},
    "qwen2": {},
    "qwen3": {
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    },
    "gemma3": {"num_hidden_layers": 6, "sliding_window": 8, "query_pre_attn_scalar": 16},
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
}


def tiny_model(name):
    return tiny.tiny_model({"gemma3": "gemma3_text"}.get(name, name), **MODELS[name])


def write(path, name, model, kind=Kind.F32, most_tensors=0, change=lambda writer: None, rule="gpt-2"):
    """As llama.cpp's converter lays a model out."""
    config, writer = model.config, gguf.GGUFWriter(path, name, split_max_tensors=most_tensors)
    layers, rope = (
        config.num_hidden_layers,
        config.rope_parameters.get("full_attention", config.rope_parameters),
    )
    architecture = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names = gguf.get_tensor_name_map(architecture, layers)
    for key, tensor in model.named_parameters():
        values = tensor.detach().numpy()
        if name in ("llama", "smollm3", "granite") and key.split(".")[-2] in ("q_proj", "k_proj"):
            values = values.reshape(-1, 2, 8, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        values = values + (name == "gemma3" and "norm" in key)
        own = kind if values.ndim == 2 else Kind.F32
        values = gguf.quantize(values[:, 0] if values.ndim == 3 else values, own)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), values, raw_dtype=own)
        if key.endswith(("up_proj.weight", "w3.weight")):
            inner = len(tensor)
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(4)
    writer.add_head_count_kv([0, 2, 0] if name == "lfm2" else 2)
    writer.add_key_length(16)
    writer.add_layer_norm_rms_eps(config.norm_eps if name == "lfm2" else config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(8) / 8)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    elif rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if name == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    elif name == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", [*map(bool, config.no_rope_layers)])
    elif name == "gemma3":
        writer.add_sliding_window(config.sliding_window)
    elif name == "lfm2":
        writer.add_shortconv_l_cache(config.conv_L_cache)
    tokens = tiny.byte_tokenizer().convert_ids_to_tokens(range(259))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list([*tokens, "12", *(f"[PAD{id}]" for id in range(260, 288))])
    writer.add_token_types([1] * 256 + [3] * 3 + [1] + [5] * 28)
    writer.add_token_merges(["1 2"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(256)
    writer.add_chat_template(tiny.CHATML)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_runs_as_the_model_that_it_was_converted_from(name, tmp_path):
    model = tiny_model(name)
    assert_runs_as(write(tmp_path / "model.gguf", name, model), model)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.Q8_0, Kind.Q5_0, Kind.Q4_0], ids=lambda kind: kind.name)
def test_its_weights_are_those_that_transformers_reads(kind, tmp_path):
    file = write(tmp_path / "model.gguf", "llama", tiny.tiny_model(), kind)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=file.name, dtype=torch.float32
    )
    plain = tiny.tiny_model()
    plain.load_state_dict(theirs.state_dict())
    opened = open_checkpoint(file)
    assert_same_weights(opened, tiny.save_checkpoint(tmp_path / "theirs", plain))
    assert len(opened.quantized_bits) == (0 if kind == Kind.F16 else 16)


def test_export_and_its_dry_run_say_that_it_is_rounded_again(tmp_path):
    file = write(tmp_path / "model.gguf", "llama", tiny_model("llama"), Kind.Q4_0)
    (tmp_path / "config.json").write_text('{"model_type": "of another model"}')
    options = {"soc": "cpu", "context": 64, "prefill": 16, "output": tmp_path / "bundle"}
    forecast = qnn_llama.export(tmp_path, dry_run=True, **options)
    with qnn_llama.load(qnn_llama.export(file, **options), "sim") as model, model.session() as session:
        assert session.chat("Hello", max_new_tokens=2).stats
    note = "15 more matrices will be rounded a second time"
    assert note in str(forecast)
    assert note in (tmp_path / "bundle" / "manifest.json").read_text()


def test_parts_are_joined_and_a_folder_stands_for_its_one_model(tmp_path):
    model, folder = tiny_model("qwen2"), tmp_path / "parts"
    folder.mkdir()
    write(folder / "model.gguf", "qwen2", model, most_tensors=10)
    (folder / "model.mmproj-F16.gguf").touch()
    parts = sorted(folder.glob("model-*"))
    assert len(parts) == 3
    for path in (folder, parts[1]):
        assert_same_weights(open_checkpoint(path), tiny.save_checkpoint(tmp_path / "original", model))
    parts[2].unlink()
    with pytest.raises(CheckpointError, match=r"00003-of-00003\.gguf is missing"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("rule", "tokens"), [("gpt-2", ["12"]), ("smollm", ["1", "2"]), ("llama-bpe", ["<|im_start|>", "12"])]
)
def test_words_are_split_by_the_rule_that_it_names(rule, tokens, tmp_path):
    spec = open_checkpoint(write(tmp_path / "model.gguf", "llama", tiny.tiny_model(), rule=rule)).tokenizer
    assert Tokenizer.from_str(spec.tokenizer_json).encode("12").tokens == tokens
    assert (spec.chat_template, spec.stop_ids) == (tiny.CHATML, (256, 258))


def test_the_originals_tokenizer_serves_for_an_unknown_rule(tmp_path):
    file = write(tmp_path / "model.gguf", "llama", tiny.tiny_model(), rule="new")
    with pytest.raises(CheckpointError, match=r"'new'.*--tokenizer"):
        open_checkpoint(file)
    original = tiny.save_checkpoint(tmp_path / "original")
    assert open_checkpoint(file, tokenizer=original).tokenizer == open_checkpoint(original).tokenizer


def with_vocabulary(model, tokens, kinds, **settings):
    def change(writer):
        writer.add_tokenizer_model(model)
        writer.add_token_list([*tokens, *(f"[PAD{id}]" for id in range(len(tokens), 288))])
        writer.add_token_types(kinds + [5] * (288 - len(kinds)))
        for name, value in settings.items():
            getattr(writer, f"add_{name}")(value)

    return change


def tokenizer_of(folder, change, rule="gpt-2"):
    spec = open_checkpoint(
        write(folder / "model.gguf", "llama", tiny.tiny_model(), change=change, rule=rule)
    ).tokenizer
    return spec, Tokenizer.from_str(spec.tokenizer_json)


def test_special_tokens_keep_their_spelling_and_fillers_are_left_out(tmp_path):
    user = "<\uff5cUser\uff5c>"
    tokens = [*tiny.byte_tokenizer().convert_ids_to_tokens(range(256)), "<|eom_id|>", user, "12", "abc"]
    change = with_vocabulary("gpt2", tokens, [1] * 256 + [3, 3, 1, 1], eos_token_id=257)
    spec, tokenizer = tokenizer_of(tmp_path, change, "smaug-bpe")
    assert tokenizer.encode(f"{user}abc").ids == [257, 259]  # no merge leads to "abc"
    assert (tokenizer.get_vocab_size(), spec.stop_ids) == (260, (256, 257))


@pytest.mark.parametrize(("adds_space", "first"), [(True, "▁ab"), (False, "ab")])
def test_sentencepiece_puts_its_space_as_llama_cpp_does(adds_space, first, tmp_path):
    tokens, kinds = ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁ab"], [2, 3, 3, 1, 1, 1, 1, 1]
    settings = {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": adds_space}
    scores = [-float(id) for id in range(288)]
    _, tokenizer = tokenizer_of(
        tmp_path, with_vocabulary("llama", tokens, kinds, token_scores=scores, **settings)
    )
    assert tokenizer.encode("ab ab</s>ab").tokens == ["<s>", first, "▁ab", "</s>", first]
    assert tokenizer.decode(tokenizer.encode(" ab").ids) == " ab"
    with pytest.raises(CheckpointError, match=r"order of its merges.*--tokenizer"):
        tokenizer_of(tmp_path, with_vocabulary("llama", tokens, kinds, token_scores=[-1e3] * 288, **settings))


def test_the_originals_config_says_what_the_file_leaves_out(tmp_path):
    model = tiny.tiny_model("mistral", sliding_window=8)
    original = tiny.save_checkpoint(tmp_path / "original", model)
    opened = open_checkpoint(write(tmp_path / "model.gguf", "llama", model), params=original / "config.json")
    assert opened.config == open_checkpoint(original).config


def test_an_adapter_is_merged_into_it(tmp_path):
    file = write(tmp_path / "model.gguf", "llama", tiny.tiny_model())
    adapted = get_peft_model(tiny.tiny_model(), LoraConfig(r=4, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    merged = tiny.save_checkpoint(tmp_path / "merged", adapted.merge_and_unload())
    assert_same_weights(open_checkpoint(tmp_path / "lora", base=file), merged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.add_rope_dimension_count(8), "rope.dimension_count = 8"),
        (lambda writer: writer.add_pooling_type(gguf.PoolingType.MEAN), "pooling_type = 1"),
        (lambda writer: writer.add_type("adapter"), "of the type adapter"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), "architecture mamba"),
        (
            lambda writer: writer.add_tensor("blk.0.ffn_gate_inp.weight", np.ones((2, 64), "f4")),
            "ffn_gate_inp",
        ),
        (lambda writer: writer.add_tensor("rope_freqs.weight", np.arange(1, 9, dtype="f4")), "--params"),
    ],
)
def test_what_would_change_the_result_is_refused(change, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(write(tmp_path / "model.gguf", "llama", tiny.tiny_model(), change=change))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_cut_file_is_named(share, tmp_path):
    file = write(tmp_path / "model.gguf", "llama", tiny.tiny_model())
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(CheckpointError, match=r"Can't read .*model\.gguf"):
        open_checkpoint(file)


@pytest.mark.parametrize(
    "weights", ["Model-Q4_K_M.gguf", "Model-Q4_K_M-imatrix.gguf", "model.iq4_xs.imatrix.gguf"]
)
@pytest.mark.parametrize("beside", ["imatrix.gguf", "Model.Imatrix.gguf", "mmproj-Model-Q8_0.gguf"])
def test_an_importance_matrix_is_told_from_the_weights_that_were_made_with_it(weights, beside):
    assert weight_names([beside, weights], "repository") == [weights]
