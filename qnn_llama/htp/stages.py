"""Compiles all of a model's stages, several at once where cores and memory allow."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from threading import Event

import psutil
from pydantic import TypeAdapter

from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.manifest import Binary
from qnn_llama.bundle.weights import stage_files
from qnn_llama.files import write_text
from qnn_llama.htp.compiler import CompileJob, binary_identity, compile_binary, shares_weights
from qnn_llama.htp.cost import compiler_bytes
from qnn_llama.htp.options import backend_options
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.worker import Worker
from qnn_llama.memory import total_memory
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.quantized import Encoding, is_half

_BINARY = TypeAdapter(Binary)
_MOST_TOGETHER_BYTES = 11e9  # with this process, an export stays within 13 GB
_RESERVED_BYTES = 2e9  # for this process and everything else on the host


@dataclass(frozen=True)
class Build:
    config: ModelConfig
    layout: Layout
    encodings: Mapping[str, Encoding]
    weight_file: Callable[[str], Path]
    chips: tuple[Chip, ...]
    for_device: bool  # with shared weights. The emulator needs them apart, and each binary inside a .pte
    only: int | None = None  # of each stage's graphs, only this one

    @property
    def targets(self) -> list[tuple[Chip, Stage]]:
        stages = [stage for stage in self.layout.stages if (self.only or 0) < self.layout.graph_count(stage)]
        return [(chip, stage) for chip in self.chips for stage in stages]

    def graphs(self, stage: Stage) -> list[Graph]:
        graphs = self.layout.graphs(self.config, stage, heads_apart=True)
        return graphs if self.only is None else graphs[self.only : self.only + 1]

    def compiler_peak(self, chip: Chip, stage: Stage) -> float:
        size: float = sum(self.weight_file(name).stat().st_size for name in stage_files(stage))
        if stage.kind == "head":
            size *= len(stage.span) / self.config.vocab_size
        shared = self.for_device and shares_weights(chip)
        layout = self.layout if self.only is None else replace(self.layout, shapes=self.layout.shapes[-1:])
        return compiler_bytes(self.config, layout, stage, size, shared=shared)

    @cached_property
    def compiler_peaks(self) -> list[float]:
        return [self.compiler_peak(*target) for target in self.targets]

    def identity(self) -> str:
        """Equal for builds that make the same binaries from the same weights."""
        stages = [binary_identity(self.graphs(stage)) for stage in self.layout.stages]
        chips = [(chip.name, chip.soc_model) for chip in self.chips]
        return hashlib.sha256(repr((stages, self.encodings, chips, self.for_device)).encode()).hexdigest()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def parallel_compilers(peaks: Sequence[float]) -> int:
    """For stages that need this much memory. Several together leave half of the host's to everything else."""
    room = min(total_memory() / 2, _MOST_TOGETHER_BYTES, psutil.virtual_memory().available - _RESERVED_BYTES)
    totals = accumulate(sorted(peaks, reverse=True)[: _cores()])
    return max(1, sum(total <= room for total in totals))


def background_compilers(peaks: Sequence[float]) -> int:
    """Beside other work, which needs a core too. One more would finish no sooner, and take its own memory."""
    return max(1, min(parallel_compilers(peaks), _cores() - 1))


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
    most = parallel_compilers(build.compiler_peaks)
    pool = ThreadPoolExecutor(most)
    beside = background_compilers(build.compiler_peaks)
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
