"""What earlier releases wrote must go on opening. A new format adds a case here, and changes none."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import find_graph, read_manifest
from qnn_llama.bundle.pack import Pack
from qnn_llama.bundle.weights import load_weights
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.cli import main
from qnn_llama.evaluation.report.summary import summarize, summarize_pack
from qnn_llama.targets import upgrade
from support import tiny
from support.adapters import save_lora
from support.checkpoints import edit_json
from support.families import FAMILIES
from support.native import pack_for_emulator
from support.releases import checked_out
from support.spy import assert_exact
from support.wordy import save_wordy, wordy_model

FORMAT_1 = Path(__file__).with_name("format_1")  # the manifest of a tiny one-layer model
compiles = pytest.mark.htp


def run_release(commit, folder, code):
    """Fills `folder` with what that commit stores and computes, by its own code from git's history."""
    checked_out(commit, code)
    command = [sys.executable, Path(__file__).with_name("stored_by_release.py"), code]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, check=True)
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A bundle of format 1 in two shards, with two RoPEs and a sliding window, and sessions of version 1."""
    folder = tmp_path_factory.mktemp("first")
    tiny.save_checkpoint(folder / "model", FAMILIES["gemma3"]())
    return run_release("043e37c", folder, tmp_path_factory.mktemp("code"))


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """A bundle of format 2 and its packs of format 1, with rough heads, a draft model and an adapter.

    The window makes its sessions version 2. Its epsilon and the draft's soft cap are large enough to matter.
    """
    folder = tmp_path_factory.mktemp("second")
    model = wordy_model(
        "mistral", num_hidden_layers=1, intermediate_size=3072, sliding_window=12, rms_norm_eps=3e-3
    )
    save_lora(
        folder / "lora", model, save_wordy(folder / "model", model), target_modules=["v_proj"], strength=0.3
    )
    edit_json(folder / "model/generation_config.json", top_k=-1, max_new_tokens=5.0)
    draft = wordy_model("gemma2", num_hidden_layers=1, hidden_size=32, final_logit_softcapping=7.5)
    save_wordy(folder / "draft", draft)
    return run_release("977b15c", folder, tmp_path_factory.mktemp("code"))


def assert_as_recorded(stored, folder, engine, adapter=None, recorded=None):
    name = "_".join(filter(None, [recorded or engine, adapter]))
    with qnn_llama.load(folder, engine) as model:
        restored = model.session(adapter=adapter)
        restored.restore(stored / f"{name}.session")
        assert restored.messages[0] == {"role": "system", "content": "Olá"}
        found = {
            "logits": model.logits(range(20), adapter),
            "reply": model.session("Olá", adapter=adapter).chat("Hi", max_new_tokens=8, temperature=0).tokens,
            "next": restored.feed([5, 6]),
        }
    for key, expected in np.load(stored / f"{name}.npz").items():
        np.testing.assert_allclose(found[key], expected, rtol=0, atol=1e-5 * (engine == "float"), err_msg=key)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "emulator" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    return ended.value.code


@compiles
@pytest.mark.parametrize("engine", ["float", "sim", "htp"])
def test_a_bundle_of_format_1_runs_as_it_is(first, engine):
    before = contents(first / "bundle")
    assert_as_recorded(first, first / "bundle", engine)
    assert contents(first / "bundle") == before


@compiles
@pytest.mark.parametrize("engine", ["sim", "htp"])
def test_a_bundle_of_format_2_and_its_adapter_run_as_they_are(second, engine):
    assert_as_recorded(second, second / "bundle", engine, "tuned")


@compiles
@pytest.mark.parametrize("release", ["first", "second"])
def test_an_older_bundle_verifies_and_packs(release, request, tmp_path, native_reply):
    stored = request.getfixturevalue(release)
    assert {check.status for check in qnn_llama.verify(stored / "bundle", "htp").checks} == {"passed"}
    pack = pack_for_emulator(stored / "bundle", tmp_path / "pack")
    assert_as_recorded(stored, pack, "npu", recorded="htp")
    assert native_reply(pack) == np.load(stored / "htp.npz")["reply"].tolist()


@compiles
@pytest.mark.parametrize(("release", "adapter"), [("first", None), ("second", "tuned")])
@pytest.mark.parametrize("way", ["upgrade", "export"])
def test_an_older_bundle_is_written_anew_in_its_place(release, adapter, way, request, tmp_path):
    stored = request.getfixturevalue(release)
    bundle = shutil.copytree(stored / "bundle", tmp_path / "bundle")
    (bundle / "notes.txt").write_text("mine")
    assert command(way, bundle, *["--soc", "SM8750", "-o", bundle] * (way == "export")) == 0
    assert_as_recorded(stored, bundle, "sim", adapter)
    opened, files = Bundle(bundle), contents(bundle)
    assert json.loads(files["manifest.json"])["format_version"] == 3
    assert files.keys() - opened.manifest.files.keys() - {"adapters/tuned.safetensors"} == {
        "manifest.json",
        "notes.txt",
    }
    assert all(map(opened.is_intact, opened.manifest.files))
    names = [graph.name for binary in opened.binaries for graph in binary.graphs]
    assert len(names) == len(set(names))
    assert (command("upgrade", bundle), contents(bundle)) == (0, files)


@pytest.fixture
def native_reply(runtime):
    def reply(pack):
        options = ["--system", "Olá", "--max-new-tokens", "8", "--temperature", "0", "--json"]
        return json.loads(subprocess.check_output([runtime / "bin/qnn-chat", pack, "Hi", *options]))["tokens"]

    return reply


@compiles
def test_a_pack_of_format_1_is_refused_with_the_remedy(second, runtime):
    with pytest.raises(qnn_llama.BundleError, match="qnn-llama upgrade"):
        qnn_llama.load(second / "pack")
    refusal = subprocess.run(
        [runtime / "bin/qnn-chat", second / "pack", "Hi"], capture_output=True, text=True
    )
    assert f"qnn-llama upgrade {second / 'pack'}" in refusal.stderr


@compiles
@pytest.mark.parametrize("name", ["pack", "bundle"])
def test_a_draft_model_is_upgraded_only_with_its_parent(second, name, tmp_path, capsys):
    before = contents(parent := shutil.copytree(second / name, tmp_path / name))
    assert (command("upgrade", parent / "draft"), contents(parent)) == (1, before)
    assert f"Upgrade {parent}," in capsys.readouterr().err


@compiles
def test_an_upgraded_pack_gives_the_same_logits_and_replies(second, tmp_path, native_reply):
    pack = shutil.copytree(second / "pack", tmp_path / "pack")
    (pack / "notes.txt").write_text("mine")
    (pack / "link").symlink_to("notes.txt")
    before = contents(pack)
    assert command("upgrade", pack) == 0
    assert_as_recorded(second, pack, "npu", "tuned", recorded="htp")
    assert native_reply(pack) == np.load(second / "htp.npz")["reply"].tolist()
    old = np.load(second / "pack.npz")
    with qnn_llama.load(pack) as model, qnn_llama.load(pack / "draft") as draft:
        reply = model.session().chat("Hi")  # with the pack's system prompt, and its max_new_tokens of 5.0
        assert (reply.tokens, reply.stats.prefill_tokens) == (old["reply"].tolist(), len("Hi#\n#assistant\n"))
        assert model.tokenizer.conventions.call_grammars  # which the old pack lacked
        # The old pack scored on the CPU, which rounded a few logits to the next of their 65,536 levels.
        np.testing.assert_allclose(model.logits(range(8)), old["logits"], rtol=0, atol=1.4e-3)
        np.testing.assert_allclose(draft.logits(range(8)), old["draft"], rtol=0, atol=5e-3)  # and its tanh

    after = contents(pack)
    assert (
        all(after[name] == before[name] for name in ("notes.txt", "system.session"))
        and (pack / "link").is_symlink()
    )
    assert not [name for name in after if "rough" in name or name.endswith("head.safetensors")]
    for files, tells in ((before, True), (after, False)):
        assert any(bytes(second) in data for data in files.values()) == tells
    assert (command("upgrade", pack), contents(pack)) == (0, after)


@compiles
def test_a_devices_pack_gets_the_head_that_its_bundle_has(second, tmp_path, capsys):
    pack = shutil.copytree(second / "device_pack", tmp_path / "pack")
    # As if it had been for another chip too, whose folder an app left out.
    for folder in (pack / "draft", pack):
        content = json.loads((folder / "pack.json").read_bytes())
        content["chips"]["SM8550"] = content["chips"]["SM8650"]
        content["files"]["SM8550/layers_0_1.bin"] = content["files"]["SM8650/layers_0_1.bin"]
        for name in content["files"].keys() & {"draft/pack.json", "draft/pack.sha256"}:
            data = (folder / name).read_bytes()
            content["files"][name] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (folder / "pack.json").write_text(text := json.dumps(content))
        (folder / "pack.sha256").write_text(hashlib.sha256(text.encode()).hexdigest())
    assert command("upgrade", pack) == 0
    assert "no folder SM8550" in capsys.readouterr().err
    ours, bundle = Pack(pack), Bundle(second / "bundle")
    assert (ours.socs, ours.plan, ours.manifest.fingerprint) == (("SM8650",), bundle.plan, bundle.fingerprint)
    assert [(b.shared_weights, b.graphs) for b in ours.binaries("SM8650")] == [
        (True, b.graphs) for b in bundle.binaries
    ]
    found, expected = (facts["graphs"][0] for facts in (summarize_pack(ours), summarize(bundle)))
    assert found["estimated_seconds"] == pytest.approx(expected["estimated_seconds"], rel=0.1)


@compiles
def test_an_upgrade_that_fails_changes_nothing(second, tmp_path, monkeypatch, capsys):
    pack = shutil.copytree(second / "pack", tmp_path / "pack")
    before, finish = contents(pack), upgrade.finish_pack

    def full_disk(folder, manifest):
        finish(folder, manifest)
        raise OSError("No space left on device")

    monkeypatch.setattr(upgrade, "finish_pack", full_disk)
    assert (command("upgrade", pack), contents(pack), [*tmp_path.iterdir()]) == (1, before, [pack])
    (pack / "head.safetensors").write_bytes(before["head.safetensors"][:-1] + b"?")
    assert command("upgrade", pack) == 1
    assert "head.safetensors doesn't match its checksum" in capsys.readouterr().err


def holds(read, written):
    if isinstance(written, dict):
        return all(holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):
        return all(holds(*pair) for pair in zip(read, written, strict=True))
    return read == written


def test_a_manifest_of_format_1_loses_nothing_and_gains_a_plan():
    written, manifest = json.loads((FORMAT_1 / "manifest.json").read_bytes()), read_manifest(FORMAT_1)
    written["files"] = {name: record for name, record in written["files"].items() if ".pte" not in name}
    written["chat"]["chat_template"] = written["chat"].pop("template")
    kept = {key: value for key, value in written.items() if not key.startswith(("format", "checksum"))}
    assert holds(asdict(manifest), kept)
    for route in manifest.plan.steps + manifest.plan.heads:
        ((_, graph),) = (find_graph(manifest.binaries, call) for call in route.calls)
        assert graph.name == route.name
        assert [port.role for port in graph.inputs].count("cache") == (2 if route.context else 0)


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
