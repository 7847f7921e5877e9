"""The ONNX models through which ONNX Runtime opens context binaries: an EPContext node for each graph."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from onnx import helper

from qnn_llama.bundle.manifest import Binary, CompiledGraph, CompiledPort, Wrapper, find_graph
from qnn_llama.files import replacing
from qnn_llama.model.plan import Plan
from qnn_llama.targets.app.paths import FOLDER_ROOM

Calls = Sequence[tuple[Binary, CompiledGraph]]


def write_wrappers(folder: Path, plan: Plan, binaries: Sequence[Binary], emulator: bool) -> list[Binary]:
    """For one chip: a wrapper for each graph alone, and one for each step that has several shards.

    Shards share a spill buffer only if one model loads them together. The emulator has none, and refuses a size.
    """

    def write(name: str, calls: Calls) -> Wrapper:
        file = PurePosixPath(calls[0][0].file).with_name(f"{name}.onnx")
        with replacing(folder / file) as scratch:
            scratch.write_bytes(_model(calls, shares_spills=not emulator).SerializeToString())
        return Wrapper(str(file), tuple(graph.name for _, graph in calls))

    wrappers: dict[str, list[Wrapper]] = {binary.stage.name: [] for binary in binaries}
    for binary in binaries:
        stage = binary.stage.name
        for graph in binary.graphs:
            name = graph.name.removeprefix(f"{stage}_")
            wrappers[stage].append(write(f"{stage}_{name}", [(binary, graph)]))
    for step in plan.steps:
        if _can_chain(calls := [find_graph(binaries, call) for call in step.calls]):
            wrappers[step.calls[0].stage].append(write(step.name, calls))
    return [replace(binary, wrappers=tuple(wrappers[binary.stage.name])) for binary in binaries]


def _can_chain(calls: Calls) -> bool:
    """A node finds its graph by name, and takes the hidden state's codes as the node before gave them."""

    def hidden(ports: Sequence[CompiledPort]) -> object:
        return [port.encoding for port in ports if port.role == "hidden"]

    graphs = [graph for _, graph in calls]
    passes_on = all(hidden(first.outputs) == hidden(second.inputs) for first, second in pairwise(graphs))
    return passes_on and len({graph.name for graph in graphs}) == len(graphs) > 1


def _model(calls: Calls, shares_spills: bool) -> onnx.ModelProto:
    """Shards repeat their ports' names, which one model may not. So those of call N > 0 start with call_N_."""
    nodes, inputs, outputs = [], [], []
    written: dict[str | None, str] = {}  # the latest outputs by their source, which the hidden state lacks
    for number, (binary, graph) in enumerate(calls):
        prefix = f"call_{number}_" if number else ""
        names = {port.name: prefix + port.name for port in graph.inputs + graph.outputs}
        for port in graph.inputs:
            if number and port.role in ("hidden", "entries"):
                names[port.name] = written[port.source]
            else:
                inputs.append(_value(names[port.name], port))
        outputs += [_value(names[port.name], port) for port in graph.outputs]
        written |= {port.source: names[port.name] for port in graph.outputs}
        node = helper.make_node(
            "EPContext",
            inputs=[names[port.name] for port in graph.inputs],
            outputs=[names[port.name] for port in graph.outputs],
            name=graph.name,
            domain="com.microsoft",
            source="QNN",
            main_context=1,
            embed_mode=0,
            ep_cache_context=(FOLDER_ROOM if len(calls) > 1 else "") + PurePosixPath(binary.file).name,
            io_name_overrides="".join(f"{ours}={own};" for own, ours in names.items() if ours != own),
            max_size=binary.spill_buffer_bytes if shares_spills else 0,  # the one buffer gets the largest
        )
        nodes.append(node)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    whole = helper.make_graph(nodes, "qnn_llama", inputs, outputs)
    return helper.make_model(whole, ir_version=10, opset_imports=opsets)


def _value(name: str, port: CompiledPort) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(port.encoding.dtype))
    return helper.make_tensor_value_info(name, element, port.shape)
