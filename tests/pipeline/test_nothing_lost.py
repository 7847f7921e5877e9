"""An export keeps what the user has, and one command always gives one bundle."""

import errno
import shutil
import stat

import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.files import readable_size, write_text
from qnn_llama.quantizers.job import QuantizationJob
from support import tiny

SMALL = {"soc": "SM8650", "context": 32, "prefill": 1}


@pytest.fixture
def no_compiler(monkeypatch):
    """Only the folders matter here."""
    monkeypatch.setattr("platform.machine", lambda: "arm64")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_modes_are_kept(checkpoint, tmp_path, no_compiler):
    output = qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)
    (output / "notes").mkdir()
    (output / "notes/today").touch()
    modes = {".": 0o700, "weights": 0o750, "manifest.json": 0o600, "notes": 0o710, "notes/today": 0o640}
    for name, private in modes.items():
        (output / name).chmod(private)
    qnn_llama.export(checkpoint, output=output, **SMALL)
    write_text(output / "notes/today", "again")
    assert {name: mode(output / name) for name in modes} == modes


def test_a_disk_that_fills_while_the_users_files_are_carried_over_costs_no_work(
    checkpoint, tmp_path, monkeypatch, no_compiler
):
    def full_at_the_second(source, target, **_):
        if source.name == "b":
            raise OSError(errno.ENOSPC, "No space left on device")
        shutil.copyfile(source, target)

    output = qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)
    for name in "ab":
        (output / name).write_text(name)
    with monkeypatch.context() as full, pytest.raises(qnn_llama.BundleError, match="are kept"):
        full.setattr("os.link", full_at_the_second)
        full.setattr("shutil.copy2", full_at_the_second)
        qnn_llama.export(checkpoint, ptq="16a16w", output=output, **SMALL)
    monkeypatch.setattr("qnn_llama.quantizers.job.LayerwiseQuantizer", lambda *_: pytest.fail("it quantized"))
    made = Bundle(qnn_llama.export(checkpoint, ptq="16a16w", output=output, **SMALL))
    assert [(output / name).read_text() for name in "ab"] == ["a", "b"]
    assert not {"a", "b"} & made.manifest.files.keys()


def test_checkpoints_of_one_name_get_a_bundle_each(tmp_path, monkeypatch, no_compiler):
    monkeypatch.chdir(tmp_path)
    sources = [
        tiny.save_checkpoint(tmp_path / run / "checkpoint-500", tiny.tiny_model(seed=ord(run)))
        for run in "ab"
    ]
    bundles = [qnn_llama.export(source, **SMALL) for source in sources]
    assert bundles[0].name == "checkpoint-500-SM8650-16a8w"
    assert [Bundle(path).manifest.source.name for path in bundles] == list(map(str, sources))
    monkeypatch.setattr(QuantizationJob, "run", lambda *_: pytest.fail("it quantized"))
    assert [qnn_llama.export(source, **SMALL) for source in sources] == bundles


@pytest.mark.parametrize("option", ["output", "report", "calib", "recipe", "tokenizer"])
def test_a_path_in_nobodys_home_gets_a_message(checkpoint, option):
    with pytest.raises(qnn_llama.UsageError, match=r"~/no-such-user or \./~no-such-user"):
        qnn_llama.export(checkpoint, **SMALL, **{option: "~no-such-user"})


def test_no_size_reads_as_zero():
    sizes = [readable_size(size) for size in (12, 4_300, 27e6, 3.04e9)]
    assert sizes == ["12 bytes", "4.3 kB", "27.0 MB", "3.0 GB"]
