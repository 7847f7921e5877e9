"""Reads what the compiler's log says of the binary that it made."""

import re
from collections.abc import Sequence

from qnn_llama.bundle.manifest import Traffic
from qnn_llama.bundle.npu_memory import GraphSizes


def traffic(log: str) -> list[Traffic]:
    fields = ("read_total_bytes", "write_total_bytes", "spill_bytes", "fill_bytes")
    return [Traffic(*_numbers(text, fields)) for text in log.split("DDR bandwidth summary")[1:]]


def graph_sizes(log: str) -> list[GraphSizes]:
    fields = (
        "graphSize",
        "OpDataSize",
        "constSize",
        "SharedWeightSize",
        "graphIOTensorSize",
        "spillFillBufferSizes",
    )
    sizes = []
    for text in log.split("serializeGraphs: graph=")[1:]:
        whole, op_data, own, shared, ports, spill = _numbers(text, fields)
        sizes.append(GraphSizes(own, shared, whole - own + op_data, ports, spill))
    return sizes


def _numbers(text: str, names: Sequence[str]) -> list[int]:
    return [int(re.findall(rf"\b{name}=(\d+)", text)[0]) for name in names]
