"""The crate with the real libraries for Arm Linux, under qemu, where they find no Snapdragon."""

import os
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest

from qnn_llama.errors import QnnLlamaError
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.targets.native.cargo import SOURCES
from qnn_llama.targets.native.libraries import RUNTIME
from support.native import need_programs
from support.ndk import RUST, rust_environment

pytestmark = [pytest.mark.slow_build, pytest.mark.htp]
ARM_LINUX = "aarch64-unknown-linux-gnu"
WORK = Path(os.environ["CARGO_TARGET_DIR"]) / "arm"
# ONNX Runtime can't read the host's, which is an x86's.
CPUINFO = (
    "processor : {}\nFeatures : fp asimd\nCPU implementer : 0x41\nCPU architecture: 8\nCPU part : 0xd0b\n\n"
)


@pytest.fixture(scope="module")
def programs():
    need_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    environment = (
        os.environ
        | rust_environment()
        | {
            "CARGO_TARGET_DIR": str(WORK),
            "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER": "aarch64-linux-gnu-gcc",
        }
    )
    command = [RUST / "cargo", "build", "--bins", "--target", ARM_LINUX]
    subprocess.run(command, cwd=SOURCES, env=environment, check=True)
    return WORK / ARM_LINUX / "debug"


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    need_programs("uv", installer="pip install uv")
    folder = tmp_path_factory.mktemp("wheels")
    wheels = [f"{name}=={version(name)}" for name in ("onnxruntime", "onnxruntime-qnn")]
    options = ["--python", sys.executable, "--python-platform=aarch64-manylinux_2_34", "--target", folder]
    subprocess.run(["uv", "pip", "install", "--no-deps", *options, *wheels], check=True)
    (folder / "onnxruntime_qnn" / RUNTIME).symlink_to(next(folder.glob(f"onnxruntime/capi/{RUNTIME}.*")))
    return folder / "onnxruntime_qnn"


def qemu(root, has_driver):
    """With the driver's device file, the plugin offers an NPU."""
    for name in ("proc", "dev"):
        (root / name).mkdir()
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (root / "proc/cpuinfo").write_text("".join(map(CPUINFO.format, range(os.cpu_count()))))
    if has_driver:
        (root / "dev/fastrpc-cdsp").touch()
    return ["qemu-aarch64", "-cpu", "cortex-a76", "-L", str(root)]


@pytest.mark.parametrize(
    ("has_driver", "said"),
    [
        (False, "^This device has no Snapdragon NPU"),
        (True, "(?s)<E> No Snapdragon SOC detected.*QNN error 4000: .* no Snapdragon that it knows"),
    ],
)
def test_a_second_load_gives_the_same_reason(programs, libraries, emulator_pack, has_driver, said, tmp_path):
    request, messages = (
        {"folders": [str(emulator_pack)], "options": {"library_folder": str(libraries)}},
        set(),
    )
    with closing(Agent([*qemu(tmp_path, has_driver), str(programs / "qnn-llama-agent")], 300)) as agent:
        for _ in range(2):
            with pytest.raises(QnnLlamaError, match=said) as caught:
                agent.start("load", request).answer()
            messages.add(str(caught.value))
    assert len(messages) == 1


def test_the_self_test_gives_a_page(programs, libraries, emulator_pack, tmp_path):
    command = [programs / "qnn-chat", emulator_pack, "--self-test", "--library-folder", libraries]
    done = subprocess.run([*qemu(tmp_path, True), *command], capture_output=True, text=True)
    assert done.returncode == 1 and emulator_pack.name not in done.stdout
    for part in ("linux, aarch64", "FAILED. QNN couldn't load PACK/", "No Snapdragon SOC", "QNN error 4000"):
        assert part in done.stdout
