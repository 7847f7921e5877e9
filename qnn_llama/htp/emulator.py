"""Runs .pte programs on Qualcomm's x86 HTP emulator, through ExecuTorch's runtime in a worker process."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_llama.bundle.manifest import Binary, CompiledGraph
from qnn_llama.errors import EngineError
from qnn_llama.htp.program import program_path
from qnn_llama.htp.worker import Worker, WorkerFailed


class Emulator:
    """The worker holds no state but loaded programs, so after a crash the next call starts a new one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.worker = folder, Worker()

    def execute(self, binary: Binary, graph: CompiledGraph, codes: list[NDArray[Any]]) -> list[NDArray[Any]]:
        if not self.worker.alive:
            self.worker.close()
            self.worker = Worker()
        try:
            return self.worker.call(_execute, program_path(self._folder, binary), graph.name, codes)
        except WorkerFailed as failure:
            raise EngineError(f"The HTP emulator failed on {graph.name}: {failure}") from None

    def close(self) -> None:
        self.worker.close()


@cache
def _load(program: Path) -> Any:
    from executorch.runtime import Runtime

    return Runtime.get().load_program(program)


def _execute(program: Path, graph: str, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    return [np.array(output) for output in _load(program).load_method(graph).execute(inputs)]
