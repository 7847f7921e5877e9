"""The npu engine: a pack's context binaries on this machine's own NPU, through ONNX Runtime. It needs no torch."""

import platform
import sys
from contextlib import suppress
from pathlib import Path

from qnn_llama.bundle.chips import chip_of_part
from qnn_llama.bundle.embedding import StoredEmbedding
from qnn_llama.bundle.pack import Pack
from qnn_llama.errors import UnsupportedHost, UsageError
from qnn_llama.runner.engines.host import Engine
from qnn_llama.targets.app.backend import NpuBackend
from qnn_llama.targets.app.options import NpuOptions


def npu_engine(pack: Pack, options: NpuOptions) -> Engine:
    """Everything is checked before ONNX Runtime loads, because it crashes on some wrong binaries."""
    emulated = platform.machine().lower() in ("x86_64", "amd64")
    binaries = pack.binaries(_choose_chip(pack, emulated))
    for binary in binaries:
        for name in (binary.file, *(wrapper.file for wrapper in binary.wrappers)):
            pack.file(name)
    embed, tables = StoredEmbedding([pack.file(name) for name in pack.manifest.embedding]), pack.tables
    backend = NpuBackend(pack, binaries, options, emulated)
    return Engine(
        name="npu",
        plan=pack.plan,
        fingerprint=pack.manifest.fingerprint,
        backend=backend,
        embed=embed,
        tables=tables,
        binaries=binaries,
        adapter_files=pack.adapters,
        timed_on_device=not emulated,
        allocate=backend.allocate,
    )


def _choose_chip(pack: Pack, emulated: bool) -> str:
    if emulated:
        if not pack.manifest.emulator and "Snapdragon" in _processor_name():
            raise UnsupportedHost(
                "This is an x64 Python, which Windows emulates on this Snapdragon. To reach the NPU, install "
                "qnn-llama in a Python for ARM64."
            )
        if not pack.manifest.emulator:
            raise UsageError(
                f"{pack.path} is for a Snapdragon, and this x86 machine has only Qualcomm's emulator, which can't "
                "load weight-shared binaries. Pack with --emulator, or run the bundle on the sim engine."
            )
        return pack.socs[0]
    name = _processor_name()
    words, chips = name.upper().replace("_", " ").split(), pack.manifest.chips
    if found := [soc for soc, chip in chips.items() if any(word.startswith(chip.parts) for word in words)]:
        return found[0]
    if known := next(filter(None, map(chip_of_part, words)), None):
        raise UsageError(
            f"{pack.path} is for {', '.join(pack.socs)}, and this machine has {known}. "
            f"Export with --soc {known.name}, and pack again."
        )
    if len(chips) > 1:
        raise UsageError(
            f"{pack.path} is for several chips, and this machine calls its own {name!r}, which names none of "
            "them. Pack with --soc for this machine's chip alone."
        )
    return pack.socs[0]  # QNN reports error 5005 if it is wrong


def _processor_name() -> str:
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            name = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, name) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        return Path("/sys/devices/soc0/machine").read_text().strip()
    return ""
