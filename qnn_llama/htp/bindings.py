"""The one module that touches ExecuTorch's QNN bindings. Import it only in a worker process."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as Qnn

from qnn_llama.htp.lowering import ChannelScales, QnnOp, QnnTensor
from qnn_llama.model.quantized import Encoding

_FIXED_POINT = {
    "uint8": "UFIXED_POINT_8",
    "uint16": "UFIXED_POINT_16",
    "int8": "SFIXED_POINT_8",
    "int16": "SFIXED_POINT_16",
}
_PLAIN = {
    "bool": "BOOL_8",
    "float16": "FLOAT_16",
    "float32": "FLOAT_32",
    "int32": "INT_32",
    "uint32": "UINT_32",
}


def build_id() -> str:
    return str(Qnn.GetQnnSdkBuildId("libQnnHtp.so"))


def compile_ops(graphs: Mapping[str, list[QnnOp]], options: bytes, path: Path) -> float:
    """Write the graphs' context binary to `path`, and return the seconds that the compiler took."""
    manager = Qnn.QnnManager(options)
    _check(manager.InitBackend(), "the HTP backend didn't start")
    _check(manager.InitContext(list(graphs)), "the HTP backend made no context")
    wrapped = [_wrap_ops(ops) for ops in graphs.values()]
    started = time.perf_counter()
    result = manager.Compile(list(graphs), wrapped)
    seconds = time.perf_counter() - started
    if not len(result):
        raise RuntimeError("it refused the graph")
    manager.Destroy()
    path.write_bytes(Qnn.StripProtocol(result))
    return seconds


def delegate_blob(path: Path, options: bytes) -> bytes:
    """A context binary with the header that ExecuTorch's QNN backend expects."""
    return bytes(Qnn.QnnManager(options).MakeBinaryInfo(path.read_bytes()))


def inspect(path: Path, options: bytes) -> tuple[dict[str, tuple[list[str], list[str]]], int]:
    """The names of each graph's inputs and outputs, in the binary's order, and its spill buffer's size."""
    blob = delegate_blob(path, options)
    manager = Qnn.QnnManager(options, blob)
    _check(manager.InitBackend(), "the HTP backend didn't start")
    # This reads the description only. Loading would fail for a weight-shared binary.
    _check(manager.InitContextCache(), "the binary it wrote can't be read")
    order = {}
    for graph in manager.GetGraphNames():
        _check(manager.AllocateTensor(graph), f"{graph} has no tensors")
        order[graph] = (
            [port.GetName() for port in manager.GetGraphInputs(graph)],
            # ExecuTorch marks outputs with this prefix; the binary itself has the bare names.
            [port.GetName().removeprefix("output_") for port in manager.GetGraphOutputs(graph)],
        )
    return order, manager.GetSpillFillBufferSize()


def _check(status: Any, problem: str) -> None:
    if status.value:
        raise RuntimeError(problem)


def _wrap_ops(ops: list[QnnOp]) -> list[Any]:
    tensors: dict[str, Any] = {}

    def wrap(tensor: QnnTensor) -> Any:
        if tensor.name not in tensors:
            tensors[tensor.name] = _wrap_tensor(tensor)
        return tensors[tensor.name]

    wrapped = []
    for op in ops:
        wrapper = Qnn.PyQnnOpWrapper(op.name, "qti.aisw", op.type)
        wrapper.AddInputTensors([wrap(tensor) for tensor in op.inputs])
        wrapper.AddOutputTensors([wrap(tensor) for tensor in op.outputs])
        for name, value in op.parameters.items():
            dtype = _data_type(_PLAIN[value.dtype.name])
            if value.ndim:
                wrapper.AddTensorParam(name, dtype, value.ndim, value.shape, value, True)
            else:
                wrapper.AddScalarParam(name, dtype, {"data": value})
        wrapped.append(wrapper.GetOpWrapper())
    return wrapped


def _wrap_tensor(tensor: QnnTensor) -> Any:
    kind, settings = _encoding(tensor.encoding, axis=len(tensor.shape) - 1)
    return Qnn.TensorWrapper(
        tensor.name,
        getattr(Qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{tensor.kind}"),
        _data_type((_FIXED_POINT if tensor.encoding else _PLAIN)[tensor.dtype.name]),
        getattr(Qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{kind}"),
        settings,
        len(tensor.shape),
        tensor.shape,
        [],
        np.empty(0) if tensor.data is None else tensor.data,
        False,  # no copy: the ops hold the data until the compiler is done
    )


def _data_type(name: str) -> Any:
    return getattr(Qnn.Qnn_DataType_t, f"QNN_DATATYPE_{name}")


def _encoding(encoding: Encoding | ChannelScales | None, axis: int) -> tuple[str, dict[str, Any]]:
    if encoding is None:
        return "UNDEFINED", {}
    if isinstance(encoding, Encoding):
        return "SCALE_OFFSET", {"scale": encoding.scale, "offset": -encoding.zero_point}
    channels = np.zeros(len(encoding.scales), [("scale", np.float32), ("offset", np.int32)])
    channels["scale"] = encoding.scales
    if encoding.block_scales is not None:
        storage = Qnn.Qnn_BlockwiseExpansionBlockScaleStorageType_t
        return "BLOCKWISE_EXPANSION", {
            "axis": axis,
            "block_scale_offset": channels,
            "num_blocks_per_axis": encoding.block_scales.shape[1],
            "block_scale_bitwidth": 4,
            "block_storage_type": storage.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
            "block_scales": encoding.block_scales.flatten(),
        }
    if encoding.bits < 8:
        return "BW_AXIS_SCALE_OFFSET", {"axis": axis, "scale_offset": channels, "bitwidth": encoding.bits}
    return "AXIS_SCALE_OFFSET", {"axis": axis, "scale_offset": channels}
