import json

import pytest

from qnn_llama.cli import main
from qnn_llama.htp import libraries
from support.android import ARM, SKEL, fake_agent, fake_sdk


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        with pytest.raises(SystemExit) as ended:
            main(["doctor", *map(str, arguments)])
        assert ended.value.code == status
        return capsys.readouterr()[status]

    return run


def findings(printed):
    return {item["subject"]: (item["ok"], item["detail"]) for item in json.loads(printed)["findings"]}


def test_a_bare_host_is_told_how_to_get_each_thing(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(libraries, "host_problem", lambda: "this is Darwin on arm64")
    lines = doctor().splitlines()
    remedies = ["sim and float engines", "platform tools", "platform tools", "build-agent", "Maven"]
    for line, remedy in zip(lines[:5], remedies, strict=True):
        assert line.startswith("MISSING")
        assert remedy in line


@pytest.mark.adb
@pytest.mark.htp
def test_it_follows_a_phone_from_ready_to_broken(phone, doctor, tmp_path, monkeypatch):
    phone.set_properties(ARM)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fake_agent(sdk := fake_sdk(tmp_path / "sdk", "2.99.0"), "exit 1")
    found = findings(doctor("--json"))
    assert {subject for subject, (ok, _) in found.items() if ok} == {"host", "adb", "phone", "agent", "sdk"}
    assert "SM8650 (Snapdragon 8 Gen 3), Hexagon v75" in found["phone"][1]

    ok, detail = findings(doctor("--json", "--sdk", fake_sdk(tmp_path / "old", "2.28.0")))["sdk"]
    assert not ok
    assert "QAIRT 2.28.0" in detail
    (sdk / SKEL).unlink()
    assert f"MISSING sdk    {sdk / SKEL} is missing" in doctor()
    phone.set_properties({"ro.soc.model": "SM8950"})
    assert "has no Hexagon v85, use a later one" in findings(doctor("--json"))["sdk"][1]
    phone.set_properties({"ro.soc.manufacturer": "Google", "ro.soc.model": "Tensor G3"})
    assert "MISSING phone  Test Phone (127.0.0.1:15555) has Google Tensor G3" in doctor()


def test_it_explains_error_numbers(doctor):
    assert "Skel.so" in doctor(14001)
    assert "another chip" in json.loads(doctor(5005, "--json"))["advice"]
    assert "only on 1002" in doctor(42, status=1)
