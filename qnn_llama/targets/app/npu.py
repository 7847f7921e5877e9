"""The npu engine: a pack's context binaries on this machine's own NPU, through ONNX Runtime. It needs no torch."""

import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qnn_llama.bundle.chips import chip_of_part
from qnn_llama.bundle.embedding import StoredEmbedding
from qnn_llama.bundle.manifest import Binary, CompiledGraph
from qnn_llama.bundle.pack import Pack
from qnn_llama.errors import EngineError, UnsupportedHost, UsageError
from qnn_llama.runner.engines.compiled import Codes, CompiledBackend
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.remote.qnn_errors import explain_log

# ONNX Runtime pools a binary's graphs by name for the whole process, until each has been opened.
_LOADING = threading.Lock()


def npu_engine(pack: Pack) -> Engine:
    """Everything is checked before ONNX Runtime loads, because it crashes on some wrong binaries."""
    emulated = platform.machine().lower() in ("x86_64", "amd64")
    binaries = pack.binaries(_choose_chip(pack, emulated))
    for binary in binaries:
        for name in (binary.file, *(wrapper.file for wrapper in binary.wrappers)):
            pack.file(name)
    embed, tables = StoredEmbedding([pack.file(name) for name in pack.manifest.embedding]), pack.tables
    graphs = _Graphs(pack, binaries)
    return Engine(
        name="npu",
        plan=pack.plan,
        fingerprint=pack.manifest.fingerprint,
        backend=CompiledBackend(binaries, graphs.execute, graphs.close),
        embed=embed,
        tables=tables,
        binaries=binaries,
        adapter_files=pack.adapters,
        timed_on_device=not emulated,
    )


def _choose_chip(pack: Pack, emulated: bool) -> str:
    if emulated:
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


@cache
def _runtime() -> tuple[Any, list[Any], str]:
    """ONNX Runtime, the devices of Qualcomm's plugin, and the path of QNN's HTP backend."""
    if not find_spec("onnxruntime_qnn"):
        raise UnsupportedHost(
            "The npu engine needs Windows on Arm, Arm Linux or x86-64 Linux, where installing qnn-llama brings "
            "onnxruntime-qnn. On other hosts, run the bundle on the sim engine."
        )
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
    import onnxruntime
    import onnxruntime_qnn as plugin

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    on_npu = [each for each in devices if each.device.type == onnxruntime.OrtHardwareDeviceType.NPU]
    if not devices:
        raise UnsupportedHost("ONNX Runtime finds no Qualcomm NPU here. Install the NPU's driver.")
    return onnxruntime, (on_npu or devices)[:1], plugin.get_qnn_htp_path()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The emulator's library prints a line as it loads, which would spoil a program's results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


class _Graphs:
    """A session of ONNX Runtime for each graph. After a failure, such as a restart of the NPU, all load anew."""

    def __init__(self, pack: Pack, binaries: tuple[Binary, ...]) -> None:
        self._pack, self._binaries = pack, binaries
        self._sessions = self._load()

    def execute(self, binary: Binary, graph: CompiledGraph, codes: Codes) -> Codes:
        self._sessions = self._sessions or self._load()
        inputs = {port.name: values for port, values in zip(graph.inputs, codes, strict=True)}
        try:
            return list(self._sessions[binary.file, graph.name].run([p.name for p in graph.outputs], inputs))
        except Exception as error:  # its errors share no narrower class
            self.close()
            raise self._failure(f"run {graph.name}", error) from error

    def close(self) -> None:
        self._sessions = {}

    def _load(self) -> dict[tuple[str, str], Any]:
        with _LOADING, _stdout_to_stderr():
            return {(b.file, graph.name): self._open(b, graph) for b in self._binaries for graph in b.graphs}

    def _open(self, binary: Binary, graph: CompiledGraph) -> Any:
        runtime, devices, backend = _runtime()
        wrapper = next(wrapper for wrapper in binary.wrappers if wrapper.graphs == (graph.name,))
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # the CPU runs no op, so a pool of threads would only spin
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("ep.share_ep_contexts", "1")
        options.add_provider_for_devices(devices, {"backend_path": backend, "htp_performance_mode": "burst"})
        try:
            return runtime.InferenceSession(self._pack.file(wrapper.file), options, enable_fallback=False)
        except Exception as error:
            raise self._failure(f"load {binary.file}", error) from error

    def _failure(self, action: str, error: Exception) -> EngineError:
        advice = explain_log(str(error), self._pack.manifest.chips[self._binaries[0].soc].hexagon)
        return EngineError("\n".join([f"The NPU couldn't {action}: {error}", *(advice or ["Try again."])]))
