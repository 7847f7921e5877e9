"""The cpu engine: ONNX Runtime's CPU provider runs the models that qnn_llama/cpu/ writes. It needs no torch."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_llama.bundle.folder import CheckedFolder
from qnn_llama.bundle.manifest import Binary, CompiledPort
from qnn_llama.errors import EngineError, UsageError
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import Port
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.host import Feed

MAX_THREADS = 256
_FATAL = 4  # an exception says what its log would
# runner/native/src/cpu/mod.rs has these too.
_SETTINGS = {
    "session.force_spinning_stop": "1",  # or a stage's idle threads would spin while the next one runs
    "session.disable_quant_qdq": "1",  # which would take the cache's rounding out
    "session.dynamic_block_base": "4",  # a faster core takes more of the work
}


def thread_count(given: int | None) -> int:
    """By default about the fast cores: half of a phone's eight are slow, and half of a laptop's are hyperthreads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = min(max(cores // 2, 4), 8, cores) if given is None else given
    if not (isinstance(count, int) and 1 <= count <= MAX_THREADS):
        raise UsageError(f"threads can't be {count}. Use 1 to {MAX_THREADS}, or leave it out.")
    return count


class CpuBackend:
    def __init__(self, folder: CheckedFolder, binaries: Sequence[Binary], threads: int | None) -> None:
        threads = thread_count(threads)
        for binary in binaries:
            folder.file(binary.file)
        models = [folder.file(binary.wrappers[0].file) for binary in binaries]
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library loads
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL
        options.enable_mem_pattern = False  # it would plan anew for every length of the cache
        for key, value in _SETTINGS.items():
            options.add_session_config_entry(key, value)
        self.cache_encodings: dict[str, Encoding] = {}
        self._adapters: dict[object, Floats] = {}  # by the id of their codes, which the engine keeps
        self._stages = {}
        for binary, model in zip(binaries, models, strict=True):
            try:
                session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            except Exception as error:  # its errors share no narrower class
                raise EngineError(f"ONNX Runtime couldn't load {model}: {error} Free some memory.") from error
            self._stages[binary.stage.name] = session, binary.graphs[0]

    def run(self, call: Call, feed: Feed) -> dict[Port, Floats]:
        if not self._stages:
            raise UsageError("The model was closed during this call. Load it again with qnn_llama.load.")
        session, graph = self._stages[call.stage]
        inputs = {port: self._input(port, feed(port)) for port in graph.inputs}
        rows = inputs[graph.inputs[0]].shape[-2]
        outputs = {port: _output(port, feed, rows, graph.inputs[0].shape[-2]) for port in graph.outputs}
        binding = session.io_binding()
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for port, array in arrays.items():
                bind(port.name, "cpu", 0, np.float32, array.shape[-len(port.shape) :], array.ctypes.data)
        try:
            session.run_with_iobinding(binding)
        except Exception as error:
            raise EngineError(f"The CPU couldn't run {call.graph}: {error} Free some memory.") from error
        return dict(outputs.items())

    def close(self) -> None:
        self._stages.clear()

    def _input(self, port: CompiledPort, values: NDArray[Any]) -> Floats:
        if port.role == "cache":
            return values.reshape(port.shape)
        if not port.stored:
            return np.ascontiguousarray(values, np.float32)
        if (key := id(values) if values.size else port.shape) not in self._adapters:
            self._adapters[key] = (
                port.stored.decode(values) if values.size else np.zeros(port.shape, np.float32)
            )
        return self._adapters[key]


def _output(port: CompiledPort, feed: Feed, rows: int, most_rows: int) -> Floats:
    """A graph writes its new entries into the cache itself. Outputs of three axes have a row for each token."""
    if port.role == "cache":
        return feed(port).reshape(port.shape)
    if len(port.shape) == 4:
        return np.empty(port.shape, np.float32)
    return np.empty((1, 1, port.shape[1] if rows == most_rows else rows, port.shape[2]), np.float32)
