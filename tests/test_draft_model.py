"""The table of continuations and a draft model: fewer bytes for each token, and the same tokens."""

import json
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import qnn_llama
from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle
from qnn_llama.bundle.weights import HEAD_FILE
from qnn_llama.errors import BundleError, UsageError
from qnn_llama.evaluation.report.summary import summarize, summarize_pack
from qnn_llama.progress import Progress
from qnn_llama.runner.speculation.continuations import ngram_key
from qnn_llama.targets.app.packing import write_pack
from support import tiny
from support.families import FAMILIES
from support.wordy import VOCABULARY, model_and_draft, save_wordy, wordy_model

pytestmark = pytest.mark.htp
SIZES = {"soc": "SM8650", "context": 96, "prefill": 32}
PRIVATE = "~^~ the door code ~^~"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wordy")
    for name, model in zip(("model", "draft"), model_and_draft(), strict=True):
        save_wordy(folder / name, model)
    return folder


@pytest.fixture(scope="module")
def drafted(folder):
    (folder / "own.txt").write_text(f"{PRIVATE}\n" * 40)
    options = {"draft": folder / "draft", "calib": folder / "own.txt", **SIZES}
    return qnn_llama.export(folder / "model", output=folder / "bundle", **options)


@pytest.fixture(scope="module")
def model(drafted):
    with qnn_llama.load(drafted) as model:
        yield model


@pytest.fixture(scope="module")
def pack(drafted, folder):
    return write_pack(Bundle(drafted), folder / "pack", [Bundle(drafted).chip], None, True, Progress())


def test_a_replys_bytes_are_those_that_show_gives(model, drafted):
    reply = model.session().complete([5, 6, 7], max_new_tokens=80, speculate=False)
    assert len(set(reply.tokens)) > 20
    assert reply.tokens == model.logits([5, 6, 7, *reply.tokens[:-1]])[2:].argmax(1).tolist()
    decode = summarize(Bundle(drafted))["graphs"][0]
    assert reply.stats.decode_ddr_bytes == 79 * (decode["ddr_read_bytes"] + decode["ddr_write_bytes"])


@settings(max_examples=12)
@given(
    prompt=st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=60),
    options=st.fixed_dictionaries(
        {
            "max_new_tokens": st.integers(1, 40),
            "temperature": st.sampled_from([0, 0.3, 1]),
            "seed": st.integers(0, 9),
        },
        optional={"top_k": st.just(5), "frequency_penalty": st.just(0.5), "regex": st.just("( w1[0-9]*)+")},
    ),
)
def test_a_draft_model_changes_no_token(model, prompt, options):
    fast, slow = (model.session().complete(prompt, speculate=each, **options) for each in (True, False))
    assert (fast.tokens, fast.finish_reason, slow.stats.draft_calls) == (slow.tokens, slow.finish_reason, 0)


def test_a_good_draft_model_saves_calls_and_its_bytes_count(model, drafted):
    session = model.session()
    for more in ([5, 6, 7], [8, 9]):
        stats = session.complete(session.tokens + more, max_new_tokens=16).stats
        assert stats.decode_calls <= 8 and stats.draft_calls >= stats.decode_calls
        dearest = summarize(Bundle(drafted))["graphs"][1]
        assert stats.decode_ddr_bytes > 1.3 * stats.decode_calls * dearest["ddr_read_bytes"]


def test_the_table_has_the_models_predictions_and_nothing_of_the_users_data(model, drafted):
    table = load_file(drafted / CONTINUATIONS_FILE)
    assert ngram_key(model.tokenizer.encode("~^~")) not in table["ngrams"]
    at = table["ngrams"].searchsorted(ngram_key(model.tokenizer.encode("nt\n")))
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
    assert model.logits(prompt)[-1].argmax() in table["tokens"][slice(*table["starts"][at : at + 2])]


def test_the_draft_model_reads_the_prompt_before_the_first_token(model):
    session = model.session()
    for piece in session.stream_completion(range(5, 70)):  # noqa: B007
        session.cancel()
    assert (len(piece.reply.tokens), piece.reply.stats.draft_calls) == (1, 2)


def test_a_pack_gives_the_emulators_tokens(drafted, pack):
    assert summarize_pack(pack)["draft"]["cost"] == summarize(Bundle(drafted))["draft"]["cost"]
    with qnn_llama.load(drafted, "htp") as emulated, qnn_llama.load(pack.path) as packed:
        expected, actual = (each.session().chat("Hi", max_new_tokens=6) for each in (emulated, packed))
        assert (actual.tokens, actual.stats.ddr_bytes) == (expected.tokens, expected.stats.ddr_bytes)
        assert packed.logits([4, 5]) == pytest.approx(emulated.logits([4, 5]), abs=0.005)


def test_qnn_chat_does_the_same(pack, runtime):
    command = [runtime / "bin" / "qnn-chat", pack.path, "Hi", "--max-new-tokens", "6", "--json"]
    native = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    with qnn_llama.load(pack.path) as packed:
        reply = packed.session().chat("Hi", max_new_tokens=6)
    assert native["tokens"] == reply.tokens
    assert (native["stats"]["draft_calls"], native["stats"]["ddr_bytes"]) == (
        reply.stats.draft_calls,
        reply.stats.ddr_bytes,
    )


def test_compiling_again_keeps_the_draft_model(model, drafted, tmp_path):
    copy = Bundle(qnn_llama.export(drafted, soc="SM8650", output=tmp_path / "again"))
    assert copy.fingerprint == Bundle(drafted).fingerprint
    with qnn_llama.load(copy.path) as again:
        expected, reply = (each.session().chat("Hi", max_new_tokens=12) for each in (model, again))
    assert reply.tokens == expected.tokens and reply.stats.draft_calls
    qnn_llama.export(copy.path, soc="SM8650", draft="", output=copy.path)
    assert not (copy.path / "draft").exists()
    shutil.copytree(drafted / "draft", copy.path / "draft")
    with pytest.raises(BundleError, match="draft is yours"):
        qnn_llama.export(copy.path, soc="SM8650", output=copy.path)


def test_a_damaged_draft_model_is_named(drafted, tmp_path):
    copy = shutil.copytree(drafted, tmp_path / "copy", ignore=shutil.ignore_patterns("emulator"))
    (copy / "draft" / HEAD_FILE).write_bytes(b"")
    with pytest.raises(BundleError, match=r"draft/weights/head\.safetensors has 0 bytes"):
        qnn_llama.load(copy)


def test_a_draft_model_that_cannot_help_is_refused_at_once(folder, tmp_path):
    other = save_wordy(tmp_path / "other", wordy_model(num_hidden_layers=1), prefix="x")
    stateful = tiny.save_checkpoint(tmp_path / "stateful", FAMILIES["lfm2"]())
    for draft, problem in (
        (other, "tokenizers differ"),
        (folder / "model", "much smaller"),
        (stateful, "a state"),
    ):
        with pytest.raises(UsageError, match=problem):
            qnn_llama.export(folder / "model", draft=draft, output=tmp_path / "out", **SIZES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "stateful"]
