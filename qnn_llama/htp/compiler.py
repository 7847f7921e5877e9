"""Compiles graphs to a context binary, in a worker process that takes the compiler's memory with it."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.manifest import CompiledGraph, CompiledPort, Traffic
from qnn_llama.bundle.npu_memory import counted_bytes
from qnn_llama.bundle.weights import load_weights
from qnn_llama.errors import CompileError
from qnn_llama.files import readable_size, replacing
from qnn_llama.htp import report
from qnn_llama.htp.lowering import Lowering
from qnn_llama.htp.options import backend_options
from qnn_llama.htp.worker import Worker, WorkerFailed, die_with_caller
from qnn_llama.model.graph import Graph
from qnn_llama.model.quantized import Encoding, is_half

PortOrder = dict[str, tuple[list[str], list[str]]]


@dataclass(frozen=True)
class CompileJob:
    graphs: Sequence[Graph]
    encodings: Mapping[str, Encoding]
    weight_files: Sequence[Path]
    chip: Chip
    share_weights: bool  # where the chip can. The emulator can't load such a binary

    @property
    def half(self) -> bool:
        return is_half(self.encodings)

    @property
    def shares(self) -> bool:
        return self.share_weights and shares_weights(self.chip) and len(self.graphs) > 1


def shares_weights(chip: Chip) -> bool:
    """Whether a binary's graphs can use one copy of the weights. ExecuTorch's Llama example says from v73."""
    return chip.hexagon >= 73


def unshared_note(chip: Chip, graphs: int, weight_bytes: int) -> str | None:
    if shares_weights(chip) or graphs < 2:
        return None
    return (
        f"Hexagon v{chip.hexagon} can't share weights between graphs, so for {chip.name} each of {graphs} graphs "
        f"has its own copy: about {readable_size(graphs * weight_bytes)} in place of "
        f"{readable_size(weight_bytes)}, on disk and in the device's memory. Fewer contexts make fewer graphs."
    )


def binary_identity(graphs: Sequence[Graph]) -> str:
    """Changes with the graphs, with our code that compiles them, and with the compiler."""
    modules = ("lowering", "bindings", "options", "program", "compiler")
    digest = hashlib.sha256(repr((graphs, qairt_version(), version("executorch"))).encode())
    for module in modules:
        digest.update(Path(__file__).with_name(f"{module}.py").read_bytes())
    return digest.hexdigest()


def compile_binary(
    job: CompileJob, path: Path, worker: Worker | None = None
) -> tuple[tuple[CompiledGraph, ...], float, int, int]:
    """Write the binary to `path`. Returns the fields of `Binary` from its graphs on.

    A worker compiles only once. Passing one lets another thread cancel the job by killing it.
    """
    options = backend_options(job.chip, half=job.half, compiling=True, share_weights=job.shares)
    reading = backend_options(job.chip, half=job.half, compiling=False)
    with replacing(path) as scratch, nullcontext(worker) if worker else closing(Worker()) as worker:
        try:
            seconds, order, spill = worker.call(_compile, job, options, reading, scratch)
        except WorkerFailed as failure:
            raise CompileError(f"The compiler failed on {path.stem} for {job.chip.name}: {failure}") from None
        log = worker.log()
        traffic, sizes = report.traffic(log), report.graph_sizes(log)
        if len(traffic) != len(job.graphs):
            raise CompileError(f"The compiler reported on only {len(traffic)} graphs of {path.stem}.")
    pairs = zip(job.graphs, traffic, strict=True)
    graphs = tuple(_describe(graph, job, order, moved) for graph, moved in pairs)
    return graphs, seconds, spill, counted_bytes(job.chip, sizes) if sizes else 0


@cache
def qairt_version() -> str:
    """As the library itself reports it, such as 2.51.0."""
    with closing(Worker()) as worker:
        try:
            build = worker.call(_build_id)
        except WorkerFailed as failure:
            raise CompileError(f"Qualcomm's libraries don't load on this host: {failure}") from None
    return ".".join(build.removeprefix("v").split(".")[:3])


def _build_id() -> str:
    from qnn_llama.htp import bindings

    return bindings.build_id()


def _compile(job: CompileJob, options: bytes, reading: bytes, path: Path) -> tuple[float, PortOrder, int]:
    from qnn_llama.htp import bindings

    die_with_caller()
    weights = (item for file in job.weight_files for item in load_weights(file).items())
    lowering = Lowering(dict(weights), job.encodings, job.chip)
    ops = {graph.name: lowering.lower(graph) for graph in job.graphs}
    del lowering  # frees the weights as they were loaded; the ops hold QNN's layout
    seconds = bindings.compile_ops(ops, options, path)
    return seconds, *bindings.inspect(path, reading)


def _describe(graph: Graph, job: CompileJob, order: PortOrder, traffic: Traffic) -> CompiledGraph:
    tensors = {tensor.name: tensor for tensor in graph.inputs} | graph.outputs

    def port(name: str) -> CompiledPort:
        shape, encoding = tensors[name].shape, job.encodings[tensors[name].encoding_name]
        return CompiledPort(**vars(graph.ports[name]), shape=shape, encoding=encoding)

    inputs, outputs = (tuple(map(port, names)) for names in order[graph.name])
    return CompiledGraph(graph.name, inputs, outputs, traffic)
