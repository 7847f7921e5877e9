"""Every scheme, family and Hexagon version on Qualcomm's compiler and emulator."""

import os

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.evaluation.report.summary import summarize
from support import tiny
from support.families import FAMILIES
from support.logits import kl, some_ids

pytestmark = pytest.mark.htp
IDS = some_ids(40)


def export(checkpoint, folder, soc="SM8650", **options):
    return qnn_llama.export(checkpoint, soc=soc, context=64, prefill=16, output=folder / "bundle", **options)


def logits(path, engine, kv_updater="smart_mask"):
    """Through the prefill graph, then the decode graph."""
    with qnn_llama.load(path, engine, kv_updater) as model:
        session = model.session()
        session.feed(IDS[:-4])
        return np.concatenate([model.logits(IDS[:-4]), [session.feed([token]) for token in IDS[-4:]]])


def assert_faithful(path, reference, largest_kl, independent_rounding=False):
    exact, simulated, emulated = (
        tiny.reference_logits(reference, IDS),
        logits(path, "sim"),
        logits(path, "htp"),
    )
    assert 0 < kl(exact, simulated) < largest_kl
    with qnn_llama.load(path, "sim", "shift_pointer") as model:
        session = model.session()
        alike = (
            model.engine.plan.long_positions_after or 0
        )  # before it, LongRoPE depends on the prompt's length
        single = np.stack([session.feed([token]) for token in IDS])
    if Bundle(path).config.delta:  # a chunk of linear attention rounds at other places than single tokens do
        assert kl(simulated, single) < max(1e-5, kl(exact, simulated) * (2 if independent_rounding else 0.5))
    else:
        assert np.array_equal(simulated[alike:], single[alike:])
    assert kl(exact, emulated) < 1.25 * kl(exact, simulated) + 1e-4
    # Rounding to 8 bits amplifies any difference in a last bit, so there the engines' errors add up.
    assert kl(simulated, emulated) < max(0.002, kl(exact, simulated) * (2 if independent_rounding else 1))


@pytest.mark.parametrize(
    ("options", "largest_kl"),
    [
        ({"ptq": "16a8w"}, 0.001),
        ({"ptq": "16a4w"}, 0.2),
        ({"ptq": "16a4w_block"}, 0.15),
        ({"ptq": "8a8w"}, 0.01),
        ({"ptq": "16a16w"}, 1e-5),
        ({"ptq": "fp16"}, 1e-4),
        ({"ptq": "16a8w", "cache_bits": 8, "head_bits": 4, "embedding_bits": 16}, 0.03),
        (
            {"ptq": "16a4w_block", "cache_bits": 16, "head_bits": 16, "embedding_bits": 4, "effort": "best"},
            0.15,
        ),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_the_emulator_agrees_with_sim_for_each_scheme(checkpoint, reference, tmp_path, options, largest_kl):
    assert_faithful(export(checkpoint, tmp_path, **options), reference, largest_kl, options["ptq"] == "8a8w")


# These cover every block and op, and the last three also go through verify. ALL_FAMILIES=1 runs and verifies every one.
USUAL = (
    "llama-biases-gelu-linear",
    "phi4-mini-longrope",
    "gemma2",
    "olmo3",
    "ministral3",
    "lfm2",
    "qwen3.5",
    "gemma4",
)
EMULATED, VERIFIED = (FAMILIES, FAMILIES) if os.environ.get("ALL_FAMILIES") else (USUAL, USUAL[-3:])
# Their random layers pass each other's errors on more strongly.
TOUCHY = {"qwen3.5": 0.01, "gemma4": 0.02}


@pytest.mark.parametrize("family", EMULATED)
def test_each_family_runs_on_the_emulator(family, tmp_path):
    reference = FAMILIES[family]()
    shards = 2 if family == "gemma4" else None  # the second then shares the keys and values of the first
    path = export(tiny.save_checkpoint(tmp_path / "model", reference), tmp_path, shards=shards)
    assert_faithful(path, reference, TOUCHY.get(family, 0.002))
    assert summarize(Bundle(path))["speculation"] == "on"
    if family in VERIFIED:
        verification = qnn_llama.verify(path)
        assert {check.status for check in verification.checks} == {"passed"}, verification


@pytest.mark.skipif(not os.environ.get("ALL_FAMILIES"), reason="takes minutes; set ALL_FAMILIES=1")
@pytest.mark.parametrize("family", ["olmo3", "lfm2", "qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    "options", [{"ptq": "16a4w_block", "effort": "max"}, {"ptq": "8a8w"}, {"ptq": "fp16"}], ids=str
)
def test_each_kind_of_layer_passes_verify_in_other_schemes(family, options, tmp_path):
    path = export(tiny.save_checkpoint(tmp_path / "model", FAMILIES[family]()), tmp_path, **options)
    verification = qnn_llama.verify(path)
    assert {check.status for check in verification.checks} == {"passed"}, verification


@pytest.mark.parametrize("soc", ["SM8350", "SM8450", "SM8550", "SM8750", "SM8850", "SM8950"])
def test_the_default_scheme_works_on_each_hexagon_version(bundle, reference, tmp_path, soc):
    path = export(bundle, tmp_path, soc)
    made = Bundle(path)
    assert made.manifest.quantization.activations["cache"] == (
        "uint8" if soc in ("SM8350", "SM8450", "SM8950") else "uint16"
    )
    assert_faithful(path, reference, 0.002)


def test_sharded_and_unsharded_binaries_agree(bundle, tmp_path, monkeypatch):
    whole = export(bundle, tmp_path / "whole")
    monkeypatch.setattr("qnn_llama.pipeline.sizing.ASSET_PACK_BYTES", 20_000)
    sharded = export(bundle, tmp_path / "sharded")
    assert len(Bundle(sharded).layout.shards) == 2 and len(Bundle(sharded).layout.heads) > 1
    for updater in ("smart_mask", "shift_pointer"):
        assert kl(logits(whole, "htp", updater), logits(sharded, "htp", updater)) < 1e-6
    assert kl(logits(whole, "sim"), logits(sharded, "sim")) < 1e-6


def test_a_vocabulary_of_odd_size_works(tmp_path):
    reference = tiny.tiny_model(vocab_size=259, tie_word_embeddings=True)
    assert_faithful(export(tiny.save_checkpoint(tmp_path / "model", reference), tmp_path), reference, 0.002)
