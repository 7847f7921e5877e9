"""The rough head, the table of continuations and a draft model: fewer bytes for each token, and the same tokens."""

import json
import shutil
import subprocess

import numpy as np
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
from qnn_llama.runner.shortlist import HeadRows, likeliest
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


def test_greedy_tokens_are_those_of_the_whole_head_for_fewer_bytes(model, drafted):
    reply = model.session().complete([5, 6, 7], max_new_tokens=80, speculate=False)
    assert len(set(reply.tokens)) > 20
    assert reply.tokens == model.logits([5, 6, 7, *reply.tokens[:-1]])[2:].argmax(1).tolist()
    decode = summarize(Bundle(drafted))["graphs"][0]
    assert reply.stats.decode_ddr_bytes == 79 * (decode["ddr_read_bytes"] + decode["ddr_write_bytes"])


def test_logprobs_are_over_the_whole_vocabulary(model):
    reply = model.session().complete([9, 8], max_new_tokens=12, logprobs=2)
    logits = model.logits([9, 8, *reply.tokens[:-1]])[1:].astype(np.float64)
    expected = logits.max(1) - np.log(np.exp(logits).sum(1))
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-5)


def test_options_reach_ids_beyond_the_shortlist(model):
    logits = model.logits([3])[0]
    worst, order = int(logits.argmin()), np.argsort(-logits, kind="stable")
    assert model.session().complete([3], max_new_tokens=1, logit_bias={worst: 100}).tokens == [worst]
    banned = dict.fromkeys(order[:3000].tolist(), -100)
    assert model.session().complete([3], max_new_tokens=1, logit_bias=banned).tokens == [order[3000]]
    words = [model.tokenizer.decode([token]) for token in order[-2:].tolist()]
    assert model.session().complete([3], choice=words).text in words

    def places(**options):
        draws = (
            model.session().complete([3], max_new_tokens=1, temperature=50, seed=n, **options)
            for n in range(20)
        )
        return [int((logits > logits[reply.tokens[0]]).sum()) for reply in draws]

    assert max(places()) < VOCABULARY / 4 < max(places(top_k=VOCABULARY))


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


def test_the_emulator_passes_verify_and_a_damaged_scale_does_not(drafted, monkeypatch):
    assert {c.stage: c.status for c in qnn_llama.verify(drafted).checks}["rough head"] == "passed"
    scores = HeadRows.logits
    monkeypatch.setattr(HeadRows, "logits", lambda self, query: scores(self, query * 1.1))
    assert [c.stage for c in qnn_llama.verify(drafted).checks if c.status == "failed"] == ["rough head"]


def test_a_pack_has_no_whole_head_for_the_npu_and_gives_the_emulators_tokens(drafted, pack):
    facts = summarize_pack(pack)
    assert not [name for name in facts["context_binaries"] if "head" in name]
    assert (facts["draft"], facts["shortlist"]) == (summarize(Bundle(drafted))["draft"], 1024)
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


def test_compiling_again_keeps_the_draft_model_and_can_change_the_head(model, drafted, tmp_path):
    exact = Bundle(qnn_llama.export(drafted, soc="SM8650", exact_head=True, output=tmp_path / "exact"))
    assert (exact.plan.shortlist, exact.fingerprint) == (0, Bundle(drafted).fingerprint)
    with qnn_llama.load(exact.path) as whole:
        expected, reply = (each.session().chat("Hi", max_new_tokens=12) for each in (model, whole))
    assert reply.tokens == expected.tokens and reply.stats.draft_calls
    qnn_llama.export(exact.path, soc="SM8650", draft="", output=exact.path)
    assert (Bundle(exact.path).plan.shortlist, (exact.path / "draft").exists()) == (0, False)
    shutil.copytree(drafted / "draft", exact.path / "draft")
    with pytest.raises(BundleError, match="draft is yours"):
        qnn_llama.export(exact.path, soc="SM8650", output=exact.path)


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


def test_the_cpu_applies_a_soft_cap_as_the_graph_does(tmp_path):
    capped = save_wordy(tmp_path / "model", wordy_model("gemma2", final_logit_softcapping=3.0))
    with qnn_llama.load(qnn_llama.export(capped, output=tmp_path / "bundle", **SIZES)) as model:
        reply = model.session().complete([9, 8], max_new_tokens=1, logprobs=3)
        expected = np.sort(model.logits([9, 8])[1].astype(np.float64))[::-1]
    assert model.engine.plan.shortlist and expected[0] < 3
    total = np.log(np.exp(expected).sum())
    assert [each.logprob for each in reply.logprobs[0].top] == pytest.approx(expected[:3] - total, abs=1e-5)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40), st.integers(1, 50), st.integers(0, 2**40 - 1))
def test_the_shortlist_is_a_stable_sort_of_the_allowed_ids(rough, count, mask):
    expected = sorted((n for n in range(len(rough)) if mask >> n & 1), key=lambda n: -rough[n])[:count]
    assert likeliest(np.float32(rough), count, mask.to_bytes(5, "little")).tolist() == sorted(expected)
