"""The engines that run a pack on this machine, through ONNX Runtime: npu and cpu. They need no torch."""

import platform
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from qnn_llama.bundle.chips import CPU, chip_of_part
from qnn_llama.bundle.embedding import StoredEmbedding
from qnn_llama.bundle.manifest import cache_encodings
from qnn_llama.bundle.pack import Pack, PackManifest
from qnn_llama.errors import UnsupportedHost, UsageError
from qnn_llama.runner.engines.cpu import CpuBackend
from qnn_llama.runner.engines.host import Engine
from qnn_llama.targets.app.backend import NpuBackend
from qnn_llama.targets.app.options import NpuOptions


def pack_engine(pack: Pack, soc: str, options: NpuOptions) -> Engine:
    """Everything is checked before ONNX Runtime loads, because it crashes on some wrong binaries."""
    binaries, on_cpu = pack.binaries(soc), soc == CPU.name
    for name in (name for binary in binaries for name in binary.files):
        pack.file(name)
    embed, tables = StoredEmbedding([pack.file(name) for name in pack.manifest.embedding]), pack.tables
    npu = None if on_cpu else NpuBackend(pack, binaries, options, _is_x86())
    return Engine(
        name="cpu" if on_cpu else "npu",
        plan=pack.plan_for(soc),
        fingerprint=pack.manifest.fingerprint,
        backend=npu or CpuBackend(pack, binaries, options.threads),
        embed=embed,
        tables=tables,
        binaries=binaries,
        adapter_files=pack.adapters,
        timed_on_device=on_cpu or not _is_x86(),
        estimated_seconds=pack.manifest.chips[soc].estimated_seconds,
        allocate=npu.allocate if npu else np.zeros,
        stored=cache_encodings(binaries),
    )


def choose_chip(pack: PackManifest, name: str, engine: str | None) -> str:
    """With no engine given: an NPU that fits this machine, or else the CPU. Errors call the pack `name`."""
    has_cpu = CPU.name in pack.chips
    if engine == "cpu" and not has_cpu:
        raise UsageError(
            f"{name} is for {', '.join(pack.chips)}. Add cpu to the export's --soc, and pack again."
        )
    try:
        return CPU.name if engine == "cpu" else _choose_npu(pack, name, may_guess=bool(engine) or not has_cpu)
    except (UsageError, UnsupportedHost):
        if engine or not has_cpu:
            raise
        return CPU.name


def _choose_npu(pack: PackManifest, name: str, may_guess: bool) -> str:
    chips = {soc: chip for soc, chip in pack.chips.items() if soc != CPU.name}
    if not chips:
        raise UsageError(
            f"{name} is for cpu alone. Leave the engine out, or export it for this machine's NPU too."
        )
    processor = _processor_name()
    if _is_x86():
        if not pack.emulator and "Snapdragon" in processor:
            raise UnsupportedHost(
                "This is an x64 Python, which Windows emulates on this Snapdragon. To reach the NPU, install "
                "qnn-llama in a Python for ARM64."
            )
        if not pack.emulator:
            raise UsageError(
                f"{name} is for a Snapdragon, and this x86 machine has only Qualcomm's emulator, which can't "
                "load weight-shared binaries. Add cpu to the export's --soc, pack with --emulator, or run the "
                "bundle on the sim engine."
            )
        if not (may_guess or find_spec("onnxruntime_qnn")):
            raise UnsupportedHost("This machine has no emulator.")
        return next(iter(chips))
    words = processor.upper().replace("_", " ").split()
    if found := [soc for soc, chip in chips.items() if any(word.startswith(chip.parts) for word in words)]:
        return found[0]
    if known := next(filter(None, map(chip_of_part, words)), None):
        raise UsageError(
            f"{name} is for {', '.join(pack.chips)}, and this machine has {known}. "
            f"Export with --soc {known.name}, and pack again."
        )
    if len(chips) > 1 or not may_guess:
        raise UsageError(
            f"{name} is for several chips, and this machine calls its own {processor!r}, which names none of "
            "them. Pack with --soc for this machine's chip alone."
        )
    return next(iter(chips))  # QNN reports error 5005 if it is wrong


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _processor_name() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            name = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        return Path("/sys/devices/soc0/machine").read_text().strip()
    return ""
