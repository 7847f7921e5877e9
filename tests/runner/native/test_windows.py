"""The crate compiles for Windows. No standard library for Windows on Arm is to be had, and the code is the same."""

import os
import subprocess
from pathlib import Path

import pytest

from qnn_llama.targets.native.cargo import SOURCES
from support.ndk import RUST, rust_environment

pytestmark = pytest.mark.slow_build


def test_it_compiles_for_windows():
    environment = (
        os.environ
        | rust_environment()
        | {
            "CARGO_TARGET_DIR": str(Path(os.environ["CARGO_TARGET_DIR"]) / "windows"),
        }
    )
    command = [RUST / "cargo", "check", "--lib", "--bins", "--target=x86_64-pc-windows-msvc"]
    done = subprocess.run(command, cwd=SOURCES, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
