"""A pack that is loaded on a device, and loaded again if its agent is lost."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from qnn_llama.bundle.manifest import Binary, CompiledGraph
from qnn_llama.errors import UsageError
from qnn_llama.runner.engines.compiled import Codes
from qnn_llama.runner.remote.agent import Agent


class Connection:
    """`folder` is the pack's as the agent sees it, and `options` are those of qnn_llama_model_load."""

    def __init__(self, start_agent: Callable[[], Agent], folder: str, options: dict[str, Any]) -> None:
        self._start_agent, self._arguments = start_agent, {"folders": [folder], "options": options}
        self._lock, self._closed = threading.Lock(), False
        self._load()

    def current(self) -> tuple[Agent, int]:
        """A live agent, and the model's handle in it."""
        with self._lock:
            if self._closed:
                raise UsageError("The model is closed. Load it again with qnn_llama.load.")
            if not self._agent.alive:
                self._agent.close()
                self._load()
            return self._agent, self._handle

    def execute(self, binary: Binary, graph: CompiledGraph, inputs: Codes) -> Codes:
        """Runs one graph, for a CompiledBackend."""
        (agent, model), data, outputs = self.current(), bytearray(), []
        request = agent.start("run_graph", {"model": model, "stage": binary.stage.name, "graph": graph.name})
        request.answer([b"".join(codes.tobytes() for codes in inputs)], data.extend)
        offset = 0
        for port in graph.outputs:
            outputs.append(np.ndarray(port.shape, port.encoding.dtype, data, offset))
            offset += outputs[-1].nbytes
        return outputs

    def close(self) -> None:
        self._closed = True
        self._agent.close()

    def _load(self) -> None:
        agent = self._start_agent()
        with ExitStack() as unless_loaded:
            unless_loaded.callback(agent.close)
            loaded = agent.start("load", self._arguments).answer()
            unless_loaded.pop_all()
        weakref.finalize(self, agent.outbox.put, None)  # ends the agent of a model that was never closed
        self._agent, self._handle, self.info = agent, loaded["handle"], loaded["info"]
