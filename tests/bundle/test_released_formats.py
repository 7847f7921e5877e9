"""What earlier releases wrote must go on opening. A new format adds a case here, and changes none."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

import qnn_llama
from qnn_llama.bundle.manifest import read_manifest
from qnn_llama.bundle.weights import load_weights
from qnn_llama.checkpoint import open_checkpoint
from support.spy import assert_exact

FORMAT_1 = Path(__file__).with_name("format_1")  # the manifest of a tiny one-layer model


def test_a_manifest_of_format_1_loses_nothing():
    written = json.loads((FORMAT_1 / "manifest.json").read_bytes())
    read = json.loads(json.dumps(asdict(read_manifest(FORMAT_1))))
    assert written.keys() - read.keys() == {"format", "format_version", "checksum"}
    assert read == {key: written[key] for key in read}


def test_the_graphs_fit_the_ports_of_binaries_of_format_1():
    manifest = read_manifest(FORMAT_1)
    assert len(manifest.binaries) == 2
    for binary in manifest.binaries:
        assert {
            graph.name: {t.name: t.shape for t in graph.inputs}
            | {n: t.shape for n, t in graph.outputs.items()}
            for graph in manifest.layout.graphs(manifest.config, binary.stage, heads_apart=True)
        } == {graph.name: {p.name: p.shape for p in graph.inputs + graph.outputs} for graph in binary.graphs}


def test_weights_of_format_1_keep_their_values(tmp_path):
    arrays = {
        "a:codes": np.int8([[3, -127]]),
        "a:scales": np.float32([0.5]),
        "b:nibbles": np.uint8([[0x87, 0x1F]]),
        "b:scales": np.float32([0.5]),
        "b:block_scales": np.uint8([[2, 16]]),
        "norm": np.float32([1.5]),
    }
    save_file(arrays, tmp_path / "layer")
    weights = load_weights(tmp_path / "layer")
    assert weights["a"].real().tolist() == [[1.5, -63.5]]
    assert weights["b"].real().tolist() == [[7, -8, -8, 8]]
    assert weights["norm"].tolist() == [1.5]


def test_a_session_of_version_1_goes_on(checkpoint, reference, tmp_path):
    ids, messages = [5, 6, 7], [{"role": "user", "content": "Olá"}]
    with torch.no_grad():
        layers = reference(torch.tensor([ids]), use_cache=True).past_key_values.layers
    tensors = {"ids": np.int32(ids)} | {
        kind: torch.cat([getattr(layer, kind) for layer in layers]).contiguous().numpy()
        for kind in ("keys", "values")
    }
    content = b"".join(f"{name} {t.dtype} {t.shape}".encode() + t.tobytes() for name, t in tensors.items())
    metadata = {
        "format": "qnn-llama session",
        "version": "1",
        "model": open_checkpoint(checkpoint).fingerprint,
        "messages": json.dumps(messages),
        "sha256": hashlib.sha256(json.dumps(messages).encode() + content).hexdigest(),
    }
    save_file(tensors, tmp_path / "saved", metadata)
    with qnn_llama.load(checkpoint, engine="float", context=64, prefill=16) as model:
        session = model.session()
        session.restore(tmp_path / "saved")
        assert (session.tokens, session.messages) == (ids, messages)
        assert_exact(session, reference)
