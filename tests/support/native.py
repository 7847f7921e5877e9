"""Builds of the native runtime for the tests, and what to do on a machine that lacks a tool."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import find_chip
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


def pack_for_app(bundle, folder, emulator=False):
    """For all its chips."""
    opened = Bundle(bundle)
    return write_pack(opened, folder, [*map(find_chip, opened.socs)], None, emulator, Progress()).path


def compile_c(source, runtime, folder):
    """A function that runs the program under the sanitizers, and gives the JSON that it prints."""
    need_programs("gcc")
    flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-pedantic",
        "-Werror",
        "-fsanitize=address,undefined",
        "-pthread",
    ]
    linking = [f"-I{runtime}/include", f"-L{runtime}/lib", "-lqnn_llama", f"-Wl,-rpath,{runtime}/lib"]
    subprocess.run(["gcc", source, "-o", folder / source.stem, *flags, *linking], check=True)

    def run(*arguments):
        # Up to GCC 13 the leak checker misreads a loaded library's thread storage at some addresses, and crashes.
        env = {"ASAN_OPTIONS": "intercept_tls_get_addr=0"}
        done = subprocess.run([folder / source.stem, *arguments], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-4000:]
        lines = done.stdout.split(b"\n")
        return [json.loads(line) for line in lines if re.match(rb'[{["\d]', line) and b"[INFO]" not in line]

    return run
