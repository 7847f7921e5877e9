"""Wraps a context binary as an ExecuTorch program (.pte): one method a graph, each a single delegate call."""

from contextlib import closing
from pathlib import Path
from typing import Any

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.manifest import Binary, CompiledGraph, CompiledPort
from qnn_llama.errors import CompileError
from qnn_llama.files import replacing
from qnn_llama.htp.options import backend_options
from qnn_llama.htp.worker import Worker, WorkerFailed

_SCALAR_TYPES = {"uint8": "BYTE", "uint16": "UINT16", "float16": "HALF"}
_BINARY_ALIGNMENT = 256  # QNN_CTX_BIN_ALIGNMENT in ExecuTorch


def program_path(folder: Path, binary: Binary) -> Path:
    """Where the emulator finds it."""
    return (folder / binary.file).with_suffix(".pte")


def write_program(binary: Binary, folder: Path, path: Path, worker: Worker, *, shared_buffer: bool) -> None:
    """From the binary in `folder` to `path`. Ends the worker, to free its memory.

    `shared_buffer` lets a device's NPU read inputs in place when they lie in shared memory.
    """
    from executorch.exir import schema
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary

    source, graphs, chip = folder / binary.file, binary.graphs, find_chip(binary.soc)
    half = graphs[0].outputs[0].encoding.dtype == "float16"
    options = backend_options(chip, half=half, compiling=False, shared_buffer=shared_buffer)
    with closing(worker):
        try:
            header = worker.call(_delegate_header, source, options)
        except WorkerFailed as failure:
            raise CompileError(f"ExecuTorch couldn't wrap {source.name}: {failure}") from None
    program = schema.Program(
        version=0,
        execution_plan=[_method(graph, options) for graph in graphs],
        constant_buffer=[schema.Buffer(b"")],  # index 0 stands for "no constant"
        backend_delegate_data=[schema.BackendDelegateInlineData(header + source.read_bytes())],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    data = serialize_pte_binary(
        PTEFile(program), extract_delegate_segments=True, segment_alignment=_BINARY_ALIGNMENT
    )
    with replacing(path) as scratch, scratch.open("wb") as file:
        data.write_to_file(file)


def _delegate_header(binary: Path, options: bytes) -> bytes:
    from qnn_llama.htp import bindings

    return bindings.delegate_blob(binary, options)[: -binary.stat().st_size]


def _method(graph: CompiledGraph, options: bytes) -> Any:
    from executorch.exir import schema

    arguments = list(range(len(graph.inputs) + len(graph.outputs)))
    inputs, outputs = arguments[: len(graph.inputs)], arguments[len(graph.inputs) :]
    delegate = schema.BackendDelegate(
        "QnnBackend",
        schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0),
        [schema.CompileSpec("qnn_compile_spec", options)],
    )
    return schema.ExecutionPlan(
        name=graph.name,
        container_meta_type=schema.ContainerMetadata("", ""),
        values=[schema.EValue(_unplanned_tensor(port)) for port in graph.inputs + graph.outputs],
        inputs=inputs,
        outputs=outputs,
        chains=[schema.Chain(inputs, outputs, [schema.Instruction(schema.DelegateCall(0, arguments))], None)],
        operators=[],
        delegates=[delegate],
        non_const_buffer_sizes=[0],
    )


def _unplanned_tensor(port: CompiledPort) -> Any:
    """With no memory planned for it, a tensor is used where the caller has it, so the cache isn't copied."""
    from executorch.exir import schema

    return schema.Tensor(
        scalar_type=schema.ScalarType[_SCALAR_TYPES[port.encoding.dtype]],
        storage_offset=0,
        sizes=list(port.shape),
        dim_order=list(range(len(port.shape))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=0,
        allocation_info=None,
        shape_dynamism=schema.TensorShapeDynamism.STATIC,
    )
