"""A model that quantizing ruined fails to export and to pack, and nothing is lost."""

import json
import shutil
from dataclasses import replace

import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import read_manifest, write_manifest
from qnn_llama.cli import main
from qnn_llama.pipeline import exporter
from support import tiny

pytestmark = pytest.mark.htp
SMALL = {"soc": "SM8650", "context": 32, "prefill": 1}


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ruined"), tiny.tiny_model()
    model.lm_head.weight.data *= 30  # the slightest error now changes its mind
    source = tiny.save_checkpoint(folder / "model", model)
    with pytest.raises(qnn_llama.QnnLlamaError, match=r"RUINED the model.*--effort best.*kept in") as raised:
        qnn_llama.export(source, ptq="16a4w", output=folder / "bundle", **SMALL)
    assert raised.value.path == folder / "bundle"
    return folder / "bundle"


@pytest.fixture
def command(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return command


def test_it_is_packed_only_by_force_and_the_pack_says_so(ruined, command, tmp_path):
    for runtime in ("app", "genie", "executorch"):
        code, _, err = command("pack", ruined, "--for", runtime, "-o", tmp_path / "pack")
        assert code == 1 and "RUINED" in err and "--force" in err and not any(tmp_path.iterdir())
    assert command("pack", ruined, "--for", "app", "--force", "-o", tmp_path / "pack")[0] == 0
    for path in (ruined, tmp_path / "pack"):
        assert "RUINED the model" in command("show", path)[1]
        assert json.loads(command("show", path, "--json")[1])["ruined"]


def test_the_users_own_data_decides(ruined, command, tmp_path):
    bundle, manifest = shutil.copytree(ruined, tmp_path / "bundle"), read_manifest(ruined)
    bad, good = manifest.quality, replace(manifest.quality, kl=0.01)
    for general, own, code in ((bad, good, 0), (good, bad, 1), (good, replace(good, kl=float("nan")), 1)):
        write_manifest(bundle, replace(manifest, quality=general, own_quality=own))
        ended, _, err = command("pack", bundle, "--for", "app", "-o", tmp_path / "pack")
        assert (ended, "RUINED" in err) == (code, bool(code))


def test_it_never_replaces_a_sound_bundle(ruined, bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs no compiler")
    output = shutil.copytree(bundle, tmp_path / "out")
    with pytest.raises(qnn_llama.RuinedError, match="the earlier one in") as raised:
        qnn_llama.export(ruined, output=output, **SMALL)
    assert Bundle(output).fingerprint == Bundle(bundle).fingerprint
    assert Bundle(raised.value.path).fingerprint == Bundle(ruined).fingerprint


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_other_encodings_dont_hide_it(ruined, has_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs no compiler")
    bundle, manifest = shutil.copytree(ruined, tmp_path / "bundle"), read_manifest(ruined)
    if not has_checkpoint:
        write_manifest(
            bundle, replace(manifest, source=replace(manifest.source, name=str(tmp_path / "gone")))
        )
    with pytest.raises(qnn_llama.RuinedError):
        qnn_llama.export(bundle, adapter_rank=2, output=tmp_path / "out", **SMALL)
    assert (read_manifest(tmp_path / "out").quality != manifest.quality) == has_checkpoint
