"""The NPU's memory as QNN counts it when it loads a binary. By that count it places the binary, or refuses it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from qnn_llama.bundle.chips import Chip, find_chip
from qnn_llama.bundle.manifest import Binary, CompiledGraph, CompiledPort
from qnn_llama.files import readable_size
from qnn_llama.model.layout import Stage
from qnn_llama.model.plan import Plan

NPU_PROCESS_BYTES = 3.5e9  # as ExecuTorch's maintainers and users report it
_WEIGHT_PAGE, _PORT_PAGE = 2 << 20, 8192


@dataclass(frozen=True)
class GraphSizes:
    own_weights: int
    shared_weights: int
    program: int  # QNN's "runlist"
    ports: int
    spill: int = 0


def counted_bytes(chip: Chip, graphs: Sequence[GraphSizes]) -> int:
    """Of one binary. Each graph counts the chip's fast memory anew, and all its ports, the cache among them."""
    fast = chip.vtcm_mb << 20
    each = (fast + _paged(g.own_weights, _WEIGHT_PAGE) + g.program + g.ports + g.spill for g in graphs)
    return _paged(graphs[0].shared_weights, _WEIGHT_PAGE) + sum(each)


def own_constant_bytes(stage: Stage, contexts: int) -> int:
    """About, in a binary with shared weights. A few depend on the width, so only a second context shares them."""
    return 1024 if stage.kind == "layers" and contexts == 1 else 0


def ports_bytes(sizes: Iterable[int]) -> int:
    return sum(_paged(size, _PORT_PAGE) for size in sizes)


def port_bytes(port: CompiledPort) -> int:
    return math.prod(port.shape) * np.dtype(port.encoding.dtype).itemsize


def npu_bytes(binary: Binary, file_bytes: int, plan: Plan) -> int:
    """Where the compiler's figures weren't recorded, the file's size stands for the weights and programs."""
    constants = own_constant_bytes(binary.stage, len({shape.context for shape in plan.shapes}))

    def sizes(graph: CompiledGraph) -> GraphSizes:
        own, shared = (
            (constants, file_bytes) if binary.shared_weights else (file_bytes // len(binary.graphs), 0)
        )
        spill = binary.spill_buffer_bytes if graph.traffic.spill_bytes else 0
        return GraphSizes(own, shared, 0, ports_bytes(map(port_bytes, graph.inputs + graph.outputs)), spill)

    return binary.npu_bytes or counted_bytes(find_chip(binary.soc), list(map(sizes, binary.graphs)))


def npu_warning(counted: float) -> str | None:
    if counted <= NPU_PROCESS_BYTES:
        return None
    return (
        f"Warning: QNN counts {readable_size(counted)} for this model, and one process on the NPU is reported to "
        f"map about {readable_size(NPU_PROCESS_BYTES)}. If it runs slowly or fails to load with error 1002, export "
        "with fewer or shorter --context lengths, a 4-bit --ptq or --cache-bits 8, and leave --shards out."
    )


def _paged(size: int, page: int) -> int:
    return -(-size // page) * page
