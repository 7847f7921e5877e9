"""Tokenizer files against the libraries that define them; templates and stop ids."""

import base64
import codecs
import json

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.errors import CheckpointError
from qnn_llama.text.tokenizer import Tokenizer
from support import tiny
from support.checkpoints import edit_json
from support.meta import save_meta

PROSE = "the quick brown fox jumps over the lazy dog and then the other fox naps in the sun"
TEXTS = st.lists(st.sampled_from([*PROSE.split(), " ", "  ", "\n", "1234", "é", "猫", "🦊", "'s"])).map(
    "".join
)
TURNS = [
    {"role": role, "content": content}
    for role, content in [("system", "be brief"), ("user", "the fox"), ("assistant", "naps"), ("user", "dog")]
]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A checkpoint with no tokenizer, and room for any of those below."""
    folder = tmp_path_factory.mktemp("bare")
    tiny.tiny_model(vocab_size=640, eos_token_id=None).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model with Llama 2's options."""
    prefix = tmp_path_factory.mktemp("pieces") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE] * 4),
        model_prefix=str(prefix),
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


@pytest.fixture(scope="module")
def llama2(pieces, tmp_path_factory):
    metas = save_meta(tmp_path_factory.mktemp("metas"), tiny.tiny_model(vocab_size=640))
    ours = Tokenizer(open_checkpoint(metas, tokenizer=pieces).tokenizer)
    return ours, sentencepiece.SentencePieceProcessor(str(pieces))


@pytest.fixture(scope="module")
def llama3(bare, tmp_path_factory):
    merged = [b"th", b"he", b"the", b" the", b"ox", b"fox", b"  ", b"12", b"123", b"\xc3\xa9", b"\n\n"]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merged)}
    file = tmp_path_factory.mktemp("ranks") / "tokenizer.model"
    file.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    theirs = tiktoken.Encoding("tiny", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return Tokenizer(open_checkpoint(bare, tokenizer=file).tokenizer), theirs


@settings(max_examples=60)
@given(text=TEXTS)
def test_converted_tokenizers_encode_as_their_own_libraries(llama2, llama3, text):
    for (ours, theirs), bos in ((llama2, 1), (llama3, llama3[1].n_vocab)):
        assert ours.encode(text) == [bos, *theirs.encode(text)]
        assert ours.decode(ours.encode(text)) == text


def test_llama2_chat_format(llama2):
    ours, theirs = llama2
    first = theirs.encode("[INST] <<SYS>>\nbe brief\n<</SYS>>\n\nthe fox [/INST] naps ")
    assert ours.encode_chat(TURNS) == [1, *first, 2, 1, *theirs.encode("[INST] dog [/INST]")]
    assert ours.stop_ids == {2}


def test_no_format_is_guessed_for_other_files_than_metas(bare, pieces, llama3, tmp_path):
    assert open_checkpoint(bare, tokenizer=pieces).tokenizer.chat_template is None
    mistrals = save_meta(tmp_path, tiny.tiny_model(vocab_size=640), multiple_of=..., hidden_dim=128)
    assert open_checkpoint(mistrals, tokenizer=pieces).tokenizer.chat_template is None
    (tmp_path / "tokenizer.json").write_text(llama3[0].spec.tokenizer_json)
    assert open_checkpoint(bare, tokenizer=tmp_path).tokenizer.chat_template is None


def test_llama3_chat_format(llama3):
    ours, theirs = llama3
    begin, end, start_header, end_header, end_of_turn = (theirs.n_vocab + n for n in (0, 1, 6, 7, 9))

    def header(role):
        return [start_header, *theirs.encode(role), end_header, *theirs.encode("\n\n")]

    expected = [begin]
    for turn in TURNS:
        expected += [*header(turn["role"]), *theirs.encode(turn["content"]), end_of_turn]
    assert ours.encode_chat(TURNS) == expected + header("assistant")
    assert ours.stop_ids == {end, end_of_turn}


def test_an_added_token_that_ends_turns_is_a_stop(bare, pieces, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(pieces.read_bytes())
    edit_json(tmp_path / "added_tokens.json", **{"<|im_start|>": 320, "<|im_end|>": 321})
    assert open_checkpoint(bare, tokenizer=tmp_path).tokenizer.chat_template is None
    edit_json(tmp_path / "tokenizer_config.json", chat_template=tiny.CHATML, eos_token={"content": "</s>"})
    assert open_checkpoint(bare, tokenizer=tmp_path).tokenizer.stop_ids == (2, 321)
    edit_json(tmp_path / "added_tokens.json", **{"<|im_end|>": 400})
    with pytest.raises(CheckpointError, match=r"im_end.*400"):
        open_checkpoint(bare, tokenizer=tmp_path)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("ends", "stops"), [(256, (256, 258)), ([7, 256], (7, 256, 258)), (None, (258,))])
def test_end_ids(folder, name, ends, stops):
    edit_json(folder / name, eos_token_id=ends)
    assert open_checkpoint(folder).tokenizer.stop_ids == stops


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("tokenizer_config.json", "T"),
        ("tokenizer_config.json", [{"name": "rag", "template": "R"}, {"name": "default", "template": "T"}]),
        ("chat_template.json", "T"),
    ],
)
def test_where_templates_are_kept(folder, name, template):
    edit_json(folder / name, chat_template=template)
    assert open_checkpoint(folder).tokenizer.chat_template == tiny.CHATML
    (folder / "chat_template.jinja").unlink()
    assert open_checkpoint(folder).tokenizer.chat_template == "T"


def test_files_saved_on_windows(folder, checkpoint):
    for file in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    opened, clean = open_checkpoint(folder), open_checkpoint(checkpoint)
    assert (opened.config, opened.tokenizer) == (clean.config, clean.tokenizer)


def test_truncation_left_on_by_training_is_dropped(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert json.loads(open_checkpoint(folder).tokenizer.tokenizer_json)["truncation"] is None


def test_missing_and_mismatched_tokenizers(bare, pieces, tmp_path):
    assert open_checkpoint(bare).tokenizer is None
    with pytest.raises(CheckpointError, match=r"absent\.model is missing"):
        open_checkpoint(bare, tokenizer=tmp_path / "absent.model")
    tiny.tiny_model().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"320 tokens.*only 288"):
        open_checkpoint(tmp_path, tokenizer=pieces)
