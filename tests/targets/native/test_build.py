"""build-runtime and build-agent. Scripts stand in for cargo and Maven; tests/runner/android builds in earnest."""

import json
import os
import shlex
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from qnn_llama.bundle.chips import find_chip
from qnn_llama.cli import main
from qnn_llama.targets.adb import build
from qnn_llama.targets.adb.device import DeviceError
from qnn_llama.targets.adb.sdk import agent_libraries
from qnn_llama.targets.native import aar, kotlin, notices
from qnn_llama.targets.native.cargo import SOURCES
from support.android import fake_sdk
from support.phone import script

CARGO = """
import json, os, sys
from pathlib import Path
if sys.argv[1] == "metadata":
    print(json.dumps({"packages": [], "resolve": {"root": "own", "nodes": [{"id": "own", "deps": []}]}}))
    sys.exit()
work = Path(os.environ["CARGO_TARGET_DIR"])
(work / "call.json").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
target = "aarch64-linux-android" if "--target" in sys.argv else ""
(built := work / target / "release").mkdir(parents=True, exist_ok=True)
for name in ("qnn-chat", "qnn-llama-agent", "libqnn_llama.so"):
    (built / name).write_text(name)
"""
MAVEN = """
import sys, zipfile
artifact = next(word for word in sys.argv if word.startswith("-Dartifact=")).split(":")[1]
names = {
    "onnxruntime-android": ["onnxruntime", "onnxruntime4j_jni"],
    "onnxruntime-android-qnn": ["onnxruntime_providers_qnn"],
    "qnn-runtime": ["QnnHtp", "QnnSystem", "QnnHtpPrepare", "QnnGpu", "QnnHtpV75Stub", "QnnHtpV75Skel"]
    + ["QnnHtpV73Stub", "QnnHtpV73Skel"],
}[artifact]
with zipfile.ZipFile(f"{artifact}.aar", "w") as archive:
    archive.writestr("NOTICE.txt", artifact)
    for abi in ("arm64-v8a", "x86_64"):
        for name in names:
            archive.writestr(f"jni/{abi}/lib{name}.so", abi)
"""
ONNX_RUNTIME = {"libonnxruntime.so", "libonnxruntime_providers_qnn.so"}
QNN = {f"libQnn{name}.so" for name in ("Htp", "System", "HtpV75Stub", "HtpV75Skel")}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tools := tmp_path / "tools").mkdir()
    for name, code in (("cargo", CARGO), ("mvn", MAVEN)):
        script(tools / name, f'exec {shlex.join([sys.executable, "-IS", "-c", code])} "$@"')
    # tests/runner/android compiles them.
    monkeypatch.setattr(kotlin, "compiled_classes", lambda platform, progress: platform.encode())
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("QNN_LLAMA_SDK", "ANDROID_NDK_ROOT", "ANDROID_NDK_HOME", "CARGO_TARGET_DIR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def ndk(tmp_path):
    (programs := tmp_path / "my ndk/toolchains/llvm/prebuilt/linux-x86_64/bin").mkdir(parents=True)
    (programs / "aarch64-linux-android30-clang").touch()
    return tmp_path / "my ndk"


def android_build(command, ndk, output, *arguments):
    """Its notes, and the AAR."""
    status, _, errors = command(
        "build-runtime", "-o", output, "--target", "android", "--ndk", ndk, *arguments
    )
    assert status == 0, errors
    return " ".join(errors.split()), zipfile.Path(next(output.glob("maven/**/*.aar")))


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_android_gets_the_ndks_linker_and_only_the_libraries_that_run_a_pack(command, ndk, tmp_path):
    _, archive = android_build(command, ndk, tmp_path / "out", "--soc", "8 Gen 3")
    assert names(tmp_path / "out/lib") == {"libqnn_llama.so"} | ONNX_RUNTIME | QNN
    assert (tmp_path / "out/lib/libQnnHtp.so").read_text() == "arm64-v8a"
    assert names(archive / "jni/arm64-v8a") == {aar.RENAMED_RUNTIME} | names(tmp_path / "out/lib") - {
        "libonnxruntime.so",
        "libQnnHtpV75Skel.so",
    }
    assert names(archive / aar.ASSETS / "skels") == {"libQnnHtpV75Skel.so"}
    assert (archive / aar.ASSETS / "licenses/qualcomm/qnn-runtime/NOTICE.txt").read_text() == "qnn-runtime"
    assert (tmp_path / "out/licenses/onnxruntime/onnxruntime-android/NOTICE.txt").is_file()
    assert os.access(tmp_path / "out/bin/qnn-chat", os.X_OK)
    arguments, environment = json.loads((tmp_path / "cache/qnn-llama/cargo/call.json").read_text())
    assert arguments[-2:] == ["--target", "aarch64-linux-android"]
    assert Path(environment["CARGO_TARGET_AARCH64_LINUX_ANDROID_LINKER"]).is_relative_to(ndk)


def test_by_default_it_ships_every_skel_and_says_which_chips_have_none(command, ndk, tmp_path):
    notes, archive = android_build(command, ndk, tmp_path / "out")
    assert names(archive / aar.ASSETS / "skels") == {"libQnnHtpV73Skel.so", "libQnnHtpV75Skel.so"}
    assert "runs on Hexagon v73, v75" in notes and "--soc" in notes
    lacking = notes.partition("has no skel for")[2]
    assert "SM8750" in lacking and "SM8650" not in lacking
    android_build(command, ndk, tmp_path / "out", "--soc", "SM8650")
    assert names(tmp_path / "out/lib") == {"libqnn_llama.so"} | ONNX_RUNTIME | QNN


def test_the_cpu_alone_fetches_and_ships_nothing_of_qualcomms(command, ndk, tmp_path):
    notes, archive = android_build(command, ndk, tmp_path / "out", "--soc", "cpu")
    assert "runs on the CPU alone" in notes
    assert names(archive / "jni/arm64-v8a") == {"libqnn_llama.so", aar.RENAMED_RUNTIME}
    assert names(archive / aar.ASSETS / "licenses") == {"crates.txt", "onnxruntime"}
    assert not list((tmp_path / "cache").glob("*/android/*qualcomm*"))
    _, archive = android_build(command, ndk, tmp_path / "out", "--soc", "SM8650,cpu")
    assert names(archive / aar.ASSETS / "skels") == {"libQnnHtpV75Skel.so"}
    android_build(command, ndk, tmp_path / "out", "--soc", "cpu")
    assert names(tmp_path / "out/lib") == {"libqnn_llama.so", "libonnxruntime.so"}


def test_only_the_jvm_target_needs_maven_and_writes_the_jar(command, tmp_path, monkeypatch):
    arguments = ["build-runtime", "--no-libraries", "-o", tmp_path / "out"]
    assert command(*arguments, "--target", "jvm")[0] == 0
    (jar,) = (tmp_path / "out/maven").glob("qnn/llama/qnn-llama-jvm/*/*[0-9].jar")
    assert jar.read_text() == "desktop" and (tmp_path / "out/lib/libqnn_llama.so").is_file()
    (tmp_path / "tools/mvn").unlink()
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    assert command(*arguments)[0] == 0
    assert "needs Maven" in command(*arguments, "--target", "jvm")[2]


def test_a_users_own_skel_is_never_deleted(command, ndk, tmp_path):
    (skel := tmp_path / "mine/lib/libQnnHtpV85Skel.so").parent.mkdir(parents=True)
    skel.write_text("mine")
    errors = command(
        "build-runtime", "-o", tmp_path / "mine", "--target", "android", "--ndk", ndk, "--soc", "SM8650"
    )[2]
    assert "didn't write it" in " ".join(errors.split())
    assert skel.read_text() == "mine"


def test_a_skel_that_maven_lacks_comes_from_an_sdk(command, ndk, tmp_path):
    arguments = ["-o", tmp_path / "out", "--target", "android", "--ndk", ndk, "--soc", "SM8650,SM8750"]
    status, _, errors = command("build-runtime", *arguments)
    assert status == 1 and not (tmp_path / "out").exists()
    assert "has no libQnnHtpV79Skel.so. Give a QAIRT SDK that has it with --sdk" in " ".join(errors.split())
    sdk = fake_sdk(tmp_path / "my sdk", "2.51.0")
    (sdk / "LICENSE.pdf").write_text("terms")
    _, archive = android_build(command, ndk, tmp_path / "out", "--soc", "SM8650", "--sdk", sdk)
    for name in ("jni/arm64-v8a/libQnnHtp.so", f"{aar.ASSETS}/skels/libQnnHtpV75Skel.so"):
        assert (archive / name).read_text() == "2.51.0"
    assert (archive / aar.ASSETS / "licenses/qualcomm/qairt/LICENSE.pdf").read_text() == "terms"


def test_a_host_without_the_notices_is_told_where_they_are(command, ndk, tmp_path, monkeypatch):
    monkeypatch.setattr(notices, "find_spec", lambda name: None)
    monkeypatch.setattr(notices, "package_notices", lambda package: [])
    notes, _ = android_build(command, ndk, tmp_path / "out")
    assert "Add those in the wheel of onnxruntime_qnn" in notes


def test_the_agent_takes_qnn_from_maven_or_from_an_sdk(command, ndk, tmp_path):
    sdk = fake_sdk(tmp_path / "my sdk", "2.51.0")
    for arguments, source, text in (
        ([], None, "arm64-v8a"),
        (["--sdk", sdk], sdk, "2.51.0"),
    ):
        status, printed, errors = command("build-agent", "--ndk", ndk, *arguments)
        assert status == 0, errors
        assert build.android_agent() == (Path(printed.strip()), source)
        libraries = {
            path.name: path for path in agent_libraries(*build.android_agent(), find_chip("SM8650"), "2.51")
        }
        assert libraries.keys() == ONNX_RUNTIME | QNN
        assert libraries["libQnnHtpV75Skel.so"].read_text() == text


def test_mistakes_are_refused_at_once(command, ndk, tmp_path):
    (tmp_path / "mine/lib").mkdir(parents=True)
    (tmp_path / "mine/lib/libqnn_llama.so").write_text("the user's own")
    android = ["--target", "android", "--ndk", ndk, "--no-libraries"]
    for arguments, problem in [
        (["build-agent"], "Give --ndk"),
        (["build-agent", "--ndk", tmp_path], "isn't an Android NDK"),
        (["build-agent", "--ndk", ndk, "--sdk", ndk], "isn't a QAIRT SDK"),
        (["build-runtime", "-o", tmp_path / "out", "--target", "android"], "needs its NDK"),
        (["build-runtime", "-o", tmp_path / "out", "--ndk", ndk], "Add --target android"),
        (["build-runtime", "-o", tmp_path / "out", "--soc", "SM8650"], "Add --target android"),
        (
            ["build-runtime", "-o", tmp_path / "out", *android, "--soc", "SM8650"],
            "choose among the libraries",
        ),
        (["build-runtime", "-o", tmp_path / "out", *android[:-1], "--soc", "SM8651"], "Unknown chip"),
        (["build-runtime", "-o", tmp_path / "out", *android[:-1], "--sdk", ndk], "with --soc"),
        (
            ["build-runtime", "-o", tmp_path / "out", *android[:-1], "--sdk", ndk, "--soc", "cpu"],
            "Leave out --sdk",
        ),
        (
            ["build-runtime", "-o", tmp_path / "out", "--target", "jvm", "--soc", "cpu"],
            "Add --target android",
        ),
        (["build-runtime", "-o", tmp_path / "tools/mvn"], "is a file"),
        (["build-runtime", "-o", tmp_path / "mine", *android], "build-runtime didn't write it"),
    ]:
        status, _, errors = command(*arguments)
        assert status == 1
        assert problem in " ".join(errors.split())
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("tool", "output", "message"),
    [
        ("cargo", "error: linking failed", "linking failed"),
        ("cargo", "note: the `aarch64-linux-android` target may not be installed", "rustup target add"),
        ("mvn", "[ERROR] Could not transfer artifact", "Could not transfer"),
    ],
)
def test_a_failed_build_shows_why_and_leaves_no_agent(command, ndk, tmp_path, tool, output, message):
    script(tmp_path / "tools" / tool, f"echo {shlex.quote(output)}; exit 1")
    status, _, errors = command("build-agent", "--ndk", ndk)
    assert status == 1
    assert message in " ".join(errors.split())
    with pytest.raises(DeviceError, match="isn't built"):
        build.android_agent()


def test_without_cargo_it_says_where_to_get_it(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    status, _, errors = command("build-runtime", "-o", tmp_path / "out")
    assert status == 1
    assert "rustup.rs" in errors


@pytest.mark.parametrize("name", ["tokenizers", "llguidance"])
def test_what_decides_the_ids_has_one_version_in_both_languages(name):
    crate = tomllib.loads((SOURCES / "Cargo.toml").read_text())["dependencies"][name]["version"]
    package = tomllib.loads((SOURCES.parents[1] / "pyproject.toml").read_text())["project"]["dependencies"]
    wheel = {"=0.23.2": "=0.23.3"}.get(crate, crate)  # that release of tokenizers had no crate of its own
    assert f"{name}={wheel}" in package
