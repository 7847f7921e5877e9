"""Compiles all of a model's stages, several at once where cores and memory allow."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil
from pydantic import TypeAdapter

from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.manifest import Binary
from qnn_llama.bundle.weights import stage_files
from qnn_llama.files import write_text
from qnn_llama.htp.compiler import CompileJob, binary_identity, compile_binary
from qnn_llama.htp.cost import compiler_bytes
from qnn_llama.htp.options import backend_options
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.worker import Worker
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.quantized import Encoding, is_half

_BINARY = TypeAdapter(Binary)
_RESERVED_BYTES = 2e9  # for this process and everything else on the host


@dataclass(frozen=True)
class Build:
    config: ModelConfig
    layout: Layout
    encodings: Mapping[str, Encoding]
    weight_file: Callable[[str], Path]
    chips: tuple[Chip, ...]
    for_device: bool  # with shared weights. The emulator needs them apart, and each binary inside a .pte

    @property
    def targets(self) -> list[tuple[Chip, Stage]]:
        return [(chip, stage) for chip in self.chips for stage in self.layout.stages]

    def graphs(self, stage: Stage) -> list[Graph]:
        return self.layout.graphs(self.config, stage, heads_apart=True)

    def identity(self) -> str:
        """Equal for builds that make the same binaries from the same weights."""
        stages = [binary_identity(self.graphs(stage)) for stage in self.layout.stages]
        chips = [(chip.name, chip.soc_model) for chip in self.chips]
        return hashlib.sha256(repr((stages, self.encodings, chips, self.for_device)).encode()).hexdigest()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def parallel_compilers(config: ModelConfig, layout: Layout) -> int:
    largest = max(compiler_bytes(config, layout, stage) for stage in layout.stages)
    affordable = int((psutil.virtual_memory().available - _RESERVED_BYTES) // largest)
    return max(1, min(_cores(), len(layout.stages), affordable))


def background_compilers(config: ModelConfig, layout: Layout) -> int:
    """Beside other work, which needs a core too. One more would finish no sooner, and take its own memory."""
    return max(1, min(parallel_compilers(config, layout), _cores() - 1))


@contextmanager
def compiling(
    build: Build, folder: Path, records: Path, advance: Callable[[], None]
) -> Iterator[Callable[[], tuple[Binary, ...]]]:
    """Compile into `folder` while the block runs. Yields a function that waits for the binaries.

    The block's own core joins the compilers when it waits.
    A stage with a note in `records` is done already. Leaving the block early stops the compilers.
    """
    workers: list[Worker] = []
    stopped = Event()
    remaining = iter(build.targets)
    binaries: dict[tuple[Chip, Stage], Binary] = {}
    records.mkdir(parents=True, exist_ok=True)

    def compile_stage(chip: Chip, stage: Stage) -> Binary:
        record = records / f"{chip.name}_{stage.name}.json"
        if not record.exists():
            worker = Worker()
            workers.append(worker)
            if stopped.is_set():
                worker.kill()
            write_text(record, _BINARY.dump_json(_build_stage(build, chip, stage, folder, worker)).decode())
        advance()
        return _BINARY.validate_json(record.read_bytes())

    def compile_next_stages() -> None:
        for target in remaining:
            if not stopped.is_set():
                binaries[target] = compile_stage(*target)

    def wait() -> tuple[Binary, ...]:
        late = [pool.submit(compile_next_stages) for _ in range(most - len(early))]
        for future in as_completed(early + late):
            future.result()
        return tuple(binaries[target] for target in build.targets)

    # ExecuTorch's first import isn't safe in two threads at once.
    backend_options(build.chips[0], half=is_half(build.encodings), compiling=False)
    most = parallel_compilers(build.config, build.layout)
    pool = ThreadPoolExecutor(most)
    beside = background_compilers(build.config, build.layout)
    early = [pool.submit(compile_next_stages) for _ in range(beside)]
    try:
        yield wait
    finally:
        stopped.set()
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
        pool.shutdown()
        for worker in workers:
            worker.close()


def _build_stage(build: Build, chip: Chip, stage: Stage, folder: Path, worker: Worker) -> Binary:
    files = [build.weight_file(name) for name in stage_files(stage)]
    job = CompileJob(build.graphs(stage), build.encodings, files, chip, build.for_device)
    name = f"binaries/{'' if chip == build.chips[0] else f'{chip.name}/'}{stage.name}.bin"
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    binary = Binary(chip.name, stage, name, job.shares, *compile_binary(job, folder / name, worker))
    if not build.for_device:
        write_program(binary, folder, program_path(folder, binary), worker, shared_buffer=False)
    worker.close()  # frees the compiler's memory
    return binary
