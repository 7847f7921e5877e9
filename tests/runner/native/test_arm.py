"""The crate for Arm Linux, under qemu."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from qnn_llama.targets.native.cargo import SOURCES
from support.native import STAND_IN_VARIABLE, need_programs
from support.ndk import RUST, rust_environment

pytestmark = pytest.mark.slow_build
ARM_LINUX, QEMU = "aarch64-unknown-linux-gnu", "qemu-aarch64 -L /usr/aarch64-linux-gnu"
WORK = Path(os.environ["CARGO_TARGET_DIR"]) / "arm"


def cargo(*arguments):
    environment = os.environ | rust_environment()
    environment |= {
        "CARGO_TARGET_DIR": str(WORK),
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER": "aarch64-linux-gnu-gcc",
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER": QEMU,
    }
    done = subprocess.run(
        [RUST / "cargo", *arguments], cwd=SOURCES, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_on_arm_linux_it_passes_its_own_tests_and_the_conformance_cases():
    need_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    assert "test result: ok" in cargo("test", "--lib", "--target", ARM_LINUX).stdout
    cargo("build", "--example=stand-in", "--target", ARM_LINUX)
    environment = os.environ | {STAND_IN_VARIABLE: f"{QEMU} {WORK / ARM_LINUX}/debug/examples/stand-in"}
    chosen = "test_case and smart_mask"
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "-k", chosen]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout
