"""ONNX Runtime with its QNN plugin, once for the process: its sessions, its log and its shared memory."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qnn_llama.errors import EngineError, UnsupportedHost
from qnn_llama.targets.app.paths import plugin_folder

SHARED_MEMORY_OPTION = "enable_htp_shared_memory_allocator"
# An ONNX model with no nodes, for which the plugin starts no back end. runner/native/src/npu/memory.rs has it too.
_EMPTY_MODEL = (
    b"\x08\n:\x19\x12\x01gZ\t\n\x01x\x12\x04\n\x02\x08\x02b\t\n\x01x\x12\x04\n\x02\x08\x02B\x04\n\x00\x10\x15"
)
_HOST_ACCESSIBLE, _QUALCOMM = 5, 0x5143  # the plugin's memory, as its qnn_provider_factory.cc describes it
_VERBOSE, _ERROR = 0, 3
_MAX_ERRORS, _MAX_LINE = 8, 400
_VENDOR_DSP_FOLDERS = "/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/usr/lib/rfsa/adsp;/dsp"
REINSTALL = "Install qnn-llama again, which brings the onnxruntime and onnxruntime-qnn that belong together."


@cache
def load_plugin(emulated: bool) -> "Plugin":
    if not find_spec("onnxruntime_qnn"):
        raise UnsupportedHost(
            "The npu engine needs Windows on Arm, Arm Linux or x86-64 Linux, where installing qnn-llama brings "
            "onnxruntime-qnn. On other hosts, run the bundle on the sim engine."
        )
    return Plugin(emulated)


class Plugin:
    def __init__(self, emulated: bool) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
        import onnxruntime
        import onnxruntime_qnn as package

        self._runtime, name = onnxruntime, package.get_ep_name()
        paths = map(Path, (package.get_library_path(), package.get_qnn_htp_path()))
        library, self.backend_path = (str(plugin_folder(path.parent) / path.name) for path in paths)
        self._log_file, self._errors = os.environ.get("QNN_LLAMA_LOG"), list[str]()
        self._listeners, self._lock = 0, threading.Lock()
        self._allocated: WeakValueDictionary[int, NDArray[Any]] = WeakValueDictionary()  # by address
        put_skels_first(Path(self.backend_path).parent)
        onnxruntime.disable_telemetry_events()

        def devices() -> list[Any]:
            kinds = onnxruntime.OrtHardwareDeviceType
            wanted = (
                name,
                kinds.CPU if emulated else kinds.NPU,
            )  # the plugin offers the emulator as a CPU device
            return [
                each for each in onnxruntime.get_ep_devices() if (each.ep_name, each.device.type) == wanted
            ]

        if not devices():  # the program may have registered the plugin itself
            try:
                with self.listening():  # the plugin notes the level now, and never passes on a line below it
                    onnxruntime.register_execution_provider_library(name, library)
            except Exception as error:  # its errors share no narrower class
                raise EngineError(f"ONNX Runtime's QNN plugin didn't load: {error} {REINSTALL}") from error
            if not devices():
                onnxruntime.unregister_execution_provider_library(name)
                raise UnsupportedHost(
                    "This machine has no Snapdragon NPU that QNN can reach. On a Snapdragon, check that the NPU's "
                    "driver is installed. Elsewhere, run the bundle on the sim engine."
                )
        self._devices = devices()[:1]

    @contextmanager
    def listening(self) -> Iterator[list[str]]:
        """The errors that are logged meanwhile, which say more than an exception does.

        The plugin passes QNN's lines on at VERBOSE whatever they are, and lets QNN speak at the session's level. So
        with the default logger at VERBOSE and sessions at ERROR, just QNN's errors come through.
        """
        with self._lock:
            self._listeners += 1
            self._runtime.set_default_logger_callback(self._hear, _VERBOSE)
        try:
            yield self._errors
        finally:
            with self._lock:
                self._listeners -= 1
                if not self._listeners:
                    self._errors.clear()
                    self._runtime.set_default_logger_callback(None)
                    self._runtime.set_default_logger_severity(_ERROR)

    def session(self, model: bytes, settings: Mapping[str, str], provider: Mapping[str, str]) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads = 1  # the CPU runs no op, so a pool of threads would only spin
        options.log_severity_level = _VERBOSE if self._log_file else _ERROR
        for key, value in settings.items():
            options.add_session_config_entry(key, value)
        options.add_provider_for_devices(self._devices, {"backend_path": self.backend_path, **provider})
        return self._runtime.InferenceSession(model, options, enable_fallback=False)

    @cached_property
    def allocator(self) -> Any:
        """A session that only allocates, and so outlives a model's. None if the FastRPC library can't share memory."""
        try:
            with self.listening() as errors:
                session = self.session(_EMPTY_MODEL, {}, {SHARED_MEMORY_OPTION: "1"})
        except Exception:
            session = None
        errors.clear()
        return session

    def allocate(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        """Zeroed memory that the NPU reads in place or, when that is used up, the plain kind."""
        try:
            # The public wrapper of this method can't name the kind of memory.
            value = self.allocator._sess.create_ortvalue_from_shape_and_type(
                [size], dtype, self._device(True)
            )
        except RuntimeError:
            return np.zeros(size, dtype)
        array: NDArray[Any] = value.numpy()
        array.fill(0)
        self._allocated[array.ctypes.data] = array
        return array

    def is_shared(self, array: NDArray[Any]) -> bool:
        return array.ctypes.data in self._allocated

    def run(
        self,
        session: Any,
        inputs: Mapping[str, NDArray[Any]],
        outputs: Mapping[str, NDArray[Any]],
        shares: bool,
    ) -> None:
        """On the arrays' own memory. Without `shares`, QNN takes all of it for the plain kind, and copies it."""
        binding = session.io_binding()
        for bind, arrays in (
            (binding._iobinding.bind_input, inputs),
            (binding._iobinding.bind_output, outputs),
        ):
            for name, array in arrays.items():
                device = self._device(shares and self.is_shared(array))
                bind(name, device, array.dtype, array.shape, array.ctypes.data)
        session.run_with_iobinding(binding)

    def _device(self, shared: bool) -> Any:
        device = self._runtime.capi._pybind_state.OrtDevice
        return device(device.cpu(), *((_HOST_ACCESSIBLE, _QUALCOMM) if shared else (0, 0)), 0)

    def _hear(self, level: int, category: str, name: str, place: str, message: str) -> None:
        line = message.strip()
        if self._log_file:
            with Path(self._log_file).open("a", encoding="utf-8") as file:
                file.write(f"{time.time():.3f} {line}\n")
        is_new = len(self._errors) < _MAX_ERRORS and line[:_MAX_LINE] not in self._errors
        if is_new and (level >= _ERROR or "<E>" in line):
            self._errors.append(line[:_MAX_LINE])


def put_skels_first(folder: Path) -> None:
    """Makes the DSP's loader look in `folder` before any other. It reads DSP_LIBRARY_PATH instead, if that is set."""
    defaults = {"ADSP_LIBRARY_PATH": "" if sys.platform == "win32" else _VENDOR_DSP_FOLDERS}
    for name in ("ADSP_LIBRARY_PATH", "DSP_LIBRARY_PATH"):
        earlier = os.environ.get(name, defaults.get(name))
        if earlier is not None and earlier.split(";")[0] != str(folder):
            os.environ[name] = f"{folder};{earlier}"
