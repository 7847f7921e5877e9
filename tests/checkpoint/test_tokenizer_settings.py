"""Each setting of tokenizer_config.json and generation_config.json does what transformers does, or is refused."""

import importlib
import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.utils import sentencepiece_model_pb2_new

from qnn_llama import CheckpointError, UsageError
from qnn_llama.checkpoint.tokenizer import read_tokenizer
from qnn_llama.text.generation_config import SUPPRESSED, UNSUPPORTED, UNSUPPORTED_FILTERS
from qnn_llama.text.spec import Generation
from qnn_llama.text.tokenizer import Tokenizer
from support import tiny
from support.checkpoints import edit_json

CONVERTERS = importlib.import_module("transformers.convert_slow_tokenizer")
PROSE = "the quick brown fox jumps over the lazy dog and then the other fox naps in the sun 12 123"
TEXTS = ["the fox", " the 123 fox's é", "fox</s>the dog<|endoftext|>the", "take ibuprofen now", "a<tag> the"]
QUESTION = [{"role": "user", "content": "the fox"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def read(folder, rows=640):
    return Tokenizer(read_tokenizer(None, [folder], {}, rows, chats=True))


def assert_as_transformers(folder):
    ours, theirs = read(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode_prompt(text) == ids
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def protobuf_schema():
    """transformers prefers sentencepiece's copy of the schema, which needs a newer protobuf than ours."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CONVERTERS, "import_protobuf", lambda *_: sentencepiece_model_pb2_new)
        yield


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory, protobuf_schema):
    """A folder for each way to store a vocabulary of 320 tokens."""
    root = tmp_path_factory.mktemp("vocabularies")
    for name in ("model", "merges"):
        (root / name).mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE] * 4),
        model_prefix=str(root / "model/tokenizer"),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    merges = tokenizers.ByteLevelBPETokenizer()
    merges.train_from_iterator([PROSE] * 4, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    merges.save_model(str(root / "merges"))
    transformers.LlamaTokenizer.from_pretrained(root / "model").save_pretrained(root / "llama")
    transformers.Qwen2Tokenizer.from_pretrained(root / "merges").save_pretrained(root / "qwen")
    return root


LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
FLAGS = {"content": "<tag>", "special": False, "normalized": False, "rstrip": True}


@pytest.mark.parametrize(
    ("vocabulary", "options", "added"),
    [
        ("model", LLAMA, {"ibuprofen": 320}),
        ("model", LLAMA | {"additional_special_tokens": ["<tag>"]}, {"ibuprofen": 320, "<tag>": 321}),
        ("model", LLAMA | {"legacy": False}, {}),
        ("model", LLAMA | {"add_prefix_space": False}, {}),
        ("model", LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
        ("model", LLAMA | {"added_tokens_decoder": {"320": FLAGS}}, {}),
        ("llama", {"legacy": True}, {}),
        ("llama", {"add_prefix_space": False}, {}),
        ("llama", {"add_eos_token": True}, {}),
        ("llama", {"extra_special_tokens": ["<tag>"]}, {}),
        ("qwen", {"extra_special_tokens": {"tag_token": "<tag>"}}, {}),
        ("qwen", {"fix_mistral_regex": True}, {}),
        ("qwen", {"add_prefix_space": True, "clean_up_tokenization_spaces": True}, {}),
        ("merges", {"tokenizer_class": "GPT2Tokenizer"}, {"ibuprofen": 300}),
        ("merges", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "add_prefix_space": True}, {}),
        ("merges", {"tokenizer_class": "Qwen2TokenizerFast", "added_tokens_decoder": {"300": FLAGS}}, {}),
    ],
)
def test_ids_and_text_are_transformers(vocabularies, tmp_path, vocabulary, options, added):
    shutil.copytree(vocabularies / vocabulary, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", **options)
    edit_json(tmp_path / "added_tokens.json", **added)
    assert_as_transformers(tmp_path)


def test_vocab_json_needs_its_class_and_its_merges(vocabularies, tmp_path):
    shutil.copy(vocabularies / "merges/vocab.json", tmp_path)
    with pytest.raises(CheckpointError, match=r"vocab\.json and merges\.txt.*tokenizer_class"):
        read(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    with pytest.raises(CheckpointError, match=r"merges\.txt is missing"):
        read(tmp_path)
    (tmp_path / "merges.txt").touch()
    with pytest.raises(CheckpointError, match=r"merges\.txt is empty"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["split_special_tokens", "fix_mistral_regex"])
def test_a_tokenizer_setting_that_isnt_supported_is_named(folder, name):
    edit_json(folder / "tokenizer_config.json", **{name: True})
    with pytest.raises(CheckpointError, match=name):
        read_tokenizer(None, [folder], {"model_type": "mistral", "transformers_version": "4.57.3"}, 640, True)


@pytest.mark.parametrize("in_files", [True, False])
def test_the_tool_use_template_is_used_when_there_are_tools(tmp_path, in_files):
    theirs = tiny.byte_tokenizer({"default": tiny.CHATML, "tool_use": "{{ tools | tojson }}" + tiny.CHATML})
    theirs.save_pretrained(tmp_path, save_jinja_files=in_files)
    ours = read(tmp_path)
    assert ours.has_tools
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(QUESTION, tools, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(QUESTION, tools=tools) == expected


def test_a_template_token_beyond_the_embedding_is_named(tmp_path):
    theirs = tiny.byte_tokenizer("<|turn|>" + tiny.CHATML)
    theirs.add_tokens(["<|turn|>"], special_tokens=True)
    theirs.save_pretrained(tmp_path)
    assert read(tmp_path, rows=259).encode("a") == theirs.encode("a")
    with pytest.raises(UsageError, match=r"<\|turn\|>.*259 rows"):
        read(tmp_path, rows=259).encode_chat(QUESTION)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"max_length": 20, "do_sample": False, "top_k": 50, "num_beams": 1, "typical_p": 0.5},
            Generation(sampling={"temperature": 0}),
        ),
        (
            {"do_sample": True, "top_p": 0.9},
            Generation(sampling={"temperature": 1, "top_k": 50, "top_p": 0.9}),
        ),
        ({"repetition_penalty": 1.1}, Generation(sampling={"repetition_penalty": 1.1})),
        ({"top_k": -1, "max_new_tokens": 9.0, "max_length": -1}, Generation(sampling={"max_new_tokens": 9})),
        ({"sequence_bias": [[[3], float("-inf")]]}, Generation(logit_bias={3: SUPPRESSED})),
        ({"stop_strings": "END"}, Generation(stop=("END",))),
        (
            {"suppress_tokens": [1], "bad_words_ids": [[2], [258]], "sequence_bias": [[[3], 1.5]]},
            Generation(logit_bias={1: SUPPRESSED, 2: SUPPRESSED, 3: 1.5}),
        ),
    ],
)
def test_generation_settings_are_read(folder, settings, expected):
    edit_json(folder / "generation_config.json", **settings)
    assert read(folder).spec.generation == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": [[1, 2]]},
        {"typical_p": 0.5, "do_sample": True},
        {"temperature": "low", "do_sample": True},
        {"top_k": 2.5},
        {"top_p": 1.5},
    ],
)
def test_a_generation_setting_that_isnt_supported_is_named(folder, settings):
    edit_json(folder / "generation_config.json", **settings)
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        read(folder)


def test_every_generation_setting_of_transformers_is_accounted_for():
    honoured = """do_sample temperature top_k top_p min_p repetition_penalty max_new_tokens max_length stop_strings
        suppress_tokens bad_words_ids sequence_bias eos_token_id"""
    # These change speed, the form of the result, or a mode that is refused, such as beam search.
    harmless = """early_stopping length_penalty diversity_penalty low_memory use_mtp use_cache cache_implementation
        cache_config max_cache_len renormalize_logits remove_invalid_values output_attentions output_hidden_states
        output_scores output_logits return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id
        is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
        assistant_ensemble_weight speculation_type compile_config disable_compile continuous_batching_config
        prefill_chunk_size transformers_version _from_model_config"""
    known = {*honoured.split(), *harmless.split(), *UNSUPPORTED, *UNSUPPORTED_FILTERS}
    assert json.loads(transformers.GenerationConfig().to_json_string(use_diff=False)).keys() <= known
