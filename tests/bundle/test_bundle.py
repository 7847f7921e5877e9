import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import qnn_llama
from qnn_llama.bundle.weights import load_weights, save_weights
from qnn_llama.model.quantized import Matrix

LAYER = "weights/layer_1.safetensors"


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy", ignore=shutil.ignore_patterns("emulator"))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit_manifest(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (LAYER, lambda path: path.unlink(), "layer_1.safetensors is missing"),
        (LAYER, flip_last_byte, "layer_1.safetensors doesn't match its checksum"),
        ("encodings.json", flip_last_byte, "encodings.json doesn't match"),
        ("binaries/layers_0_2.bin", lambda path: path.write_bytes(b"x"), "has 1 bytes"),
        ("manifest.json", lambda path: path.unlink(), "no manifest.json"),
        ("manifest.json", lambda path: path.write_text('{"format": '), "damaged"),
        ("manifest.json", lambda path: path.write_text("[" * 100_000), "damaged"),
        ("manifest.json", lambda path: path.write_text("[]"), "another program"),
        ("manifest.json", edit_manifest('"format_version": 3', '"format_version": 4'), "format 4.*Upgrade"),
        ("manifest.json", edit_manifest('"cache": "uint16"', '"cache": "uint8"'), "contradict the binaries"),
        ("manifest.json", edit_manifest('"SM8650"', '"SM8550"'), "contradict the binaries"),
    ],
)
def test_damage_is_refused_by_name(copy, name, damage, message):
    damage(copy / name)
    with pytest.raises(qnn_llama.BundleError, match=message):
        qnn_llama.load(copy)


def test_a_manifest_that_an_editor_saved_again_still_opens(copy):
    path = copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), encoding="utf-8-sig", newline="\r\n")
    with qnn_llama.load(copy) as model:
        assert model.logits([1]).shape == (1, 288)


def test_a_bundle_refuses_other_sizes_and_unknown_engines(bundle):
    with pytest.raises(qnn_llama.UsageError, match="fixed"):
        qnn_llama.load(bundle, context=128)
    with pytest.raises(qnn_llama.UsageError, match="float, sim, cpu, htp, adb"):
        qnn_llama.load(bundle, engine="npu")


@given(
    arrays(np.int8, (3, 32), elements=st.integers(-8, 7)),
    arrays(np.uint8, (3, 2), elements=st.integers(1, 16)),
)
def test_4_bit_matrices_survive_the_disk(tmp_path_factory, codes, block_scales):
    path = tmp_path_factory.getbasetemp() / "matrix.safetensors"
    scales = np.array([0.5, 1, 2], np.float32)
    save_weights(path, {"w": Matrix(codes, scales, 4, block_scales)})
    expected = codes.astype(float) * block_scales.repeat(16, axis=1) * scales[:, None]
    assert np.array_equal(load_weights(path)["w"].real(), expected)
