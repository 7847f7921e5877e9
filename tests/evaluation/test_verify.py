"""Damage of each kind, done on purpose, and where verify says it is."""

import json
import shutil
from dataclasses import replace

import pytest

import qnn_llama
from qnn_llama.bundle.weights import load_weights, save_weights
from qnn_llama.htp import twin
from qnn_llama.model.pytorch import interpreter
from support import tiny

pytestmark = pytest.mark.htp


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    source = tiny.save_checkpoint(folder / "model", tiny.tiny_model(num_hidden_layers=3))
    return qnn_llama.export(source, soc="SM8650", context=64, prefill=16, output=folder / "bundle")


@pytest.fixture
def copy(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy", ignore=shutil.ignore_patterns("emulator"))


def scale_encoding(folder, name, factor):
    path = folder / "encodings.json"
    encodings = json.loads(path.read_text())
    encodings[name]["scale"] *= factor
    path.write_text(json.dumps(encodings))


def damage_matrix(folder, file, name, change):
    path = folder / "weights" / f"{file}.safetensors"
    weights = load_weights(path)
    save_weights(path, weights | {name: change(weights[name])})


def where(verification):
    assert not verification.passed
    failure = verification.first_failure
    return failure.stage, failure.location, failure.tensor


def test_a_sound_bundle_passes_every_stage(sound):
    checks = qnn_llama.verify(sound).checks
    assert {check.stage: check.status for check in checks} == dict.fromkeys(
        ("files", "float", "sim", "causality", "htp"), "passed"
    )


def test_a_damaged_activation_scale_is_located(copy):
    scale_encoding(copy, "layers.1.gated@gating", 0.02)
    assert where(qnn_llama.verify(copy)) == ("sim", "layer 1", "layers.1.gated")


def test_damaged_weight_scales_are_located(copy):
    damage_matrix(copy, "layer_2", "layers.2.up_proj.weight", lambda m: replace(m, scales=m.scales * 1.3))
    assert where(qnn_llama.verify(copy)) == ("sim", "layer 2", "layers.2.up")


@pytest.mark.parametrize(
    ("file", "matrix", "expected"),
    [
        ("layer_0", "layers.0.o_proj", ("sim", "layer 0", "layers.0.attn_out")),
        ("head", "head", ("sim", "head", None)),
        ("embedding", "embedding", ("sim", "embedding", None)),
    ],
)
def test_damaged_weights_are_located(copy, file, matrix, expected):
    damage_matrix(copy, file, f"{matrix}.weight", lambda m: replace(m, codes=m.codes[::-1]))
    assert where(qnn_llama.verify(copy)) == expected


def test_a_weak_mask_is_located(copy):
    scale_encoding(copy, "mask@attention", 0.05)
    assert where(qnn_llama.verify(copy)) == ("causality", "layer 0", "mask")


def compile_twin_from(damaged, monkeypatch):
    """The bundle is sound, and only its binary is wrong."""
    from qnn_llama.bundle import Bundle

    programs = twin.emulator_twin(Bundle(damaged, checksums=False))
    monkeypatch.setattr("qnn_llama.targets.engines.emulator_twin", lambda *_: programs)


def test_a_binary_with_a_wrong_weight_is_located(sound, copy, monkeypatch):
    damage_matrix(copy, "layer_1", "layers.1.down_proj.weight", lambda m: replace(m, codes=m.codes[::-1]))
    compile_twin_from(copy, monkeypatch)
    assert where(qnn_llama.verify(sound)) == ("htp", "layer 1", None)


def test_a_binary_with_a_leaking_mask_is_located(sound, copy, monkeypatch):
    scale_encoding(copy, "mask@attention", 0.05)
    compile_twin_from(copy, monkeypatch)
    verification = qnn_llama.verify(sound)
    assert where(verification) == ("causality", "layer 0", "mask")
    assert "htp" in verification.first_failure.detail


def test_a_float_graph_that_differs_from_transformers_is_located(sound, monkeypatch):
    monkeypatch.setitem(interpreter._PLAIN_KERNELS, "sigmoid", lambda x: x.tanh())
    assert where(qnn_llama.verify(sound, "float")) == ("float", "layer 0", None)


@pytest.mark.parametrize(
    "name", ["binaries/layers_0_3.bin", "weights/layer_1.safetensors", "encodings.json", "tokenizer.json"]
)
def test_an_unreadable_file_is_named(copy, name):
    (copy / name).write_bytes(b"junk")
    failure = qnn_llama.verify(copy, "sim").first_failure
    assert failure.stage == "files" and name in failure.detail


def test_another_checkpoint_is_refused(sound, checkpoint):
    with pytest.raises(qnn_llama.CheckpointError, match="exported from"):
        qnn_llama.verify(sound, checkpoint=checkpoint)


@pytest.mark.parametrize(("engine", "words"), [("htp", "x86-64 Linux"), ("npu", "runs a pack")])
def test_an_engine_that_cant_run_is_refused_before_the_long_stages(sound, monkeypatch, engine, words):
    monkeypatch.setattr("qnn_llama.htp.libraries.host_problem", lambda: "this is Darwin on arm64")
    monkeypatch.setattr(
        "qnn_llama.evaluation.verify.verification.check_float", lambda *_: pytest.fail("It began.")
    )
    with pytest.raises(qnn_llama.QnnLlamaError, match=words):
        qnn_llama.verify(sound, engine)
