"""Builds of the native runtime for the tests, and what to do on a machine that lacks a tool."""

import os
import shlex
import shutil

import pytest

from qnn_llama.bundle import Bundle
from qnn_llama.errors import UnsupportedHost
from qnn_llama.progress import Progress
from qnn_llama.targets.app.packing import write_pack
from qnn_llama.targets.native.cargo import SOURCES, compiled, find_cargo
from qnn_llama.targets.native.runtime import build_runtime

STAND_IN_VARIABLE = "QNN_LLAMA_TEST_STAND_IN"  # the command of another build, such as one under qemu
# Tests move the user's cache folder, and compiled dependencies must outlast that.
os.environ.setdefault("CARGO_TARGET_DIR", str(SOURCES / "target"))


def unavailable(reason):
    """CI must run these tests. Anywhere else, they skip."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need_programs(*names, installer=".ci/install-device-tools"):
    if missing := [str(name) for name in names if not shutil.which(name)]:
        unavailable(f"needs {', '.join(missing)}: run {installer}")


def need_cargo():
    try:
        find_cargo()
    except UnsupportedHost as problem:
        unavailable(str(problem))


@pytest.fixture(scope="session")
def runtime(tmp_path_factory):
    """The folder that build-runtime writes for this host. Don't change it."""
    need_cargo()
    build_runtime(folder := tmp_path_factory.mktemp("runtime") / "my runtime", None, Progress())
    if other := os.environ.get("QNN_LLAMA_TEST_ONNXRUNTIME"):  # another release's library, such as Android's
        shutil.copyfile(other, folder / "lib/libonnxruntime.so")
    return folder


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The command of the runtime with a hash in place of each graph: runner/native/examples/stand-in."""
    if command := os.environ.get(STAND_IN_VARIABLE):
        return shlex.split(command)
    need_cargo()
    with compiled(None, Progress(), also=["--examples"]) as built:
        return [shutil.copy(built / "examples" / "stand-in", tmp_path_factory.mktemp("stand_in"))]


@pytest.fixture(scope="session")
def emulator_pack(bundle, tmp_path_factory):
    """The tiny bundle, packed with --emulator. Don't change it."""
    return pack_for_emulator(bundle, tmp_path_factory.mktemp("emulator_pack") / "my pack")


def pack_for_emulator(bundle, folder, system=None):
    opened = Bundle(bundle)
    return write_pack(opened, folder, [opened.chip], system, True, Progress()).path
