"""Bundles and packs by a Hugging Face id, through the real client."""

import json
import subprocess

import pytest

import qnn_llama
from qnn_llama.bundle.pack import Pack
from qnn_llama.cli import main
from qnn_llama.errors import BundleError
from support.hub import COMMIT, disconnect, serving_as_hub


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda folder: serving_as_hub(folder, tmp_path / "cache", monkeypatch)


def tokens(model, adapter=None):
    with qnn_llama.load(model) as opened:
        return opened.session(adapter=adapter).chat("Hi", max_new_tokens=6).tokens


def test_show_fetches_no_chip_and_load_its_own_and_then_needs_no_network(
    seeing, serve, runtime, tmp_path, capsys
):
    with serve(seeing.pack) as hub:
        with pytest.raises(SystemExit):
            main(["show", "me/tiny", "--json"])
        assert json.loads(capsys.readouterr().out)["adapters"] == ["mine"]
        assert "pack.json" in hub.asked and not any(name.endswith(".bin") for name in hub.asked)
        expected = tokens(seeing.pack, "mine")
        assert tokens("me/tiny", "mine") == expected != tokens(f"me/tiny@{COMMIT}")
        disconnect(hub)
        assert tokens("me/tiny", "mine") == expected
    assert Pack(seeing.pack).manifest.optional_files.keys() == {"adapters/mine.safetensors"}
    links = tmp_path / "cache/models--me--tiny/snapshots" / COMMIT
    command = [runtime / "bin/qnn-chat", links, "Hi", "--adapter=mine", "--max-new-tokens=6", "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["tokens"] == expected


def test_a_glance_at_a_newer_upload_leaves_the_cached_one_usable(seeing, serve, monkeypatch, tmp_path):
    with serve(seeing.pack) as hub:
        expected = tokens("me/tiny")
        monkeypatch.setattr("support.hub.COMMIT", "beef" + "0" * 36)
        with pytest.raises(SystemExit):
            main(["show", "me/tiny"])
        disconnect(hub)
        with pytest.warns(UserWarning, match=f"me/tiny@{COMMIT}"):
            assert tokens("me/tiny") == expected
        (tmp_path / "cache/models--me--tiny/refs/experiment").write_text(COMMIT)
        with pytest.raises(BundleError, match="missing"):
            tokens("me/tiny")


def test_a_bundle_comes_without_the_repositorys_other_files(cpu_bundle, copied, serve):
    ((folder := copied(cpu_bundle)) / "modeling.py").write_text("raise SystemExit")
    with serve(folder) as hub:
        assert tokens("me/tiny") == tokens(cpu_bundle)
        assert "modeling.py" not in hub.asked


def test_mistakes_are_explained_and_a_mistyped_path_stays_here(checkpoint, serve, tmp_path):
    with serve(checkpoint) as hub:
        for name, said in [("me/tiny", "--engine float"), ("me/other", "Check the spelling")]:
            with pytest.raises(BundleError, match=said):
                qnn_llama.load(name)
        (tmp_path / "me").mkdir()
        with pytest.raises(BundleError, match="isn't a bundle: it doesn't exist"):
            qnn_llama.load("me/tiny")
        assert not hub.asked
