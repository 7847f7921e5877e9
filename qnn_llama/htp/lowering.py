"""Our graph as QNN's ops and tensors, in plain data. bindings.py hands them to the compiler."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qnn_llama.bundle.chips import Chip
from qnn_llama.model.graph import Graph, Node, Tensor
from qnn_llama.model.quantized import HALF_MAX, DataType, Encoding, Matrix, Weight, vector_encoding
from qnn_llama.model.steps import Floats

_OP_TYPES = {
    "linear": "Conv2d",  # 1x1, the form that Qualcomm's own recipes use
    "bias": "ElementWiseAdd",
    "rms_norm": "RmsNorm",
    "layer_norm": "LayerNorm",
    "matmul": "MatMul",
    "add": "ElementWiseAdd",
    "subtract": "ElementWiseSubtract",
    "multiply": "ElementWiseMultiply",
    "scale": "ElementWiseMultiply",
    "maximum": "ElementWiseMaximum",
    "gain": "ElementWiseMultiply",
    "clip": "ElementWiseMinimum",  # after a maximum. The compiler silently drops a ReluMinMax after a convolution
    "exp": "ElementWiseExp",
    "rows": "StridedSlice",
    "softmax": "Softmax",
    "peak": "ReduceMax",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "gelu": "Gelu",  # also for the tanh form, which is within 0.0005 of it
    "concat": "Concat",
    "split": "Split",
    "transpose": "Transpose",
    "reshape": "Reshape",
    "convert": "Convert",
    "gather": "Gather",
}
# Beyond these inputs the HTP's float16 ops give NaN or noise, where the right result has stopped changing.
_HALF_DOMAINS = {"exp": (-20.0, 11.086), "gelu": (-20.0, 65440.0)}


@dataclass(frozen=True)
class ChannelScales:
    """A symmetric encoding for each slice of the last axis, with LPBQ's block scales if there are any."""

    scales: Floats
    bits: int
    block_scales: NDArray[np.uint8] | None = None


@dataclass(frozen=True)
class QnnTensor:
    name: str
    kind: Literal["APP_WRITE", "APP_READ", "NATIVE", "STATIC"]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    encoding: Encoding | ChannelScales | None  # None for floats and indices
    data: NDArray[Any] | None = None


@dataclass(frozen=True)
class QnnOp:
    name: str
    type: str
    inputs: list[QnnTensor]
    outputs: list[QnnTensor]
    parameters: dict[str, Any] = field(default_factory=dict)  # NumPy scalars and arrays, typed as QNN wants


class Lowering:
    """Lowers the graphs of one binary. They get the same constants, which the compiler stores once."""

    def __init__(self, weights: Mapping[str, Weight], encodings: Mapping[str, Encoding], chip: Chip) -> None:
        self._weights, self._encodings, self._chip = weights, encodings, chip
        self._constants: dict[str, QnnTensor] = {}
        self._matrices: dict[str, list[QnnTensor]] = {}

    def lower(self, graph: Graph) -> list[QnnOp]:
        same_as: dict[str, str] = {}  # a conversion that changes nothing is left out
        for node in graph.nodes:
            source, target = node.inputs[0], node.outputs[0]
            if node.op == "convert" and self._encoding(source) == self._encoding(target):
                same_as[target.name] = same_as.get(source.name, source.name)
        inputs = {tensor.name for tensor in graph.inputs}
        outputs = {same_as.get(tensor.name, tensor.name): name for name, tensor in graph.outputs.items()}
        fixed = {node.outputs[0].name: self._fixed(node) for node in graph.nodes if node.op == "constant"}

        def activation(tensor: Tensor) -> QnnTensor:
            if tensor.name in fixed:
                return fixed[tensor.name]
            name, encoding = same_as.get(tensor.name, tensor.name), self._encoding(tensor)
            return QnnTensor(
                outputs.get(name, name),
                "APP_WRITE" if name in inputs else "APP_READ" if name in outputs else "NATIVE",
                np.dtype(encoding.dtype),
                tensor.shape,
                None if encoding.dtype in ("float16", "int32") else encoding,
            )

        ops = []
        for node in graph.nodes:
            if node.outputs[0].name not in same_as and node.op != "constant":
                op = QnnOp(
                    f"{node.outputs[0].name}.{node.op}",
                    self._op_type(node),
                    [*self._table(node), *map(activation, node.inputs), *self._constant_inputs(node)],
                    [*map(activation, node.outputs)],
                    _parameters(node),
                )
                if limit := self._lower_bound(node, op) if node.op == "clip" else _input_limit(node, op):
                    ops.append(limit)
                    op = replace(op, inputs=[*limit.outputs, *op.inputs[1:]])
                ops += _side_by_side(op) if node.op == "linear" else _with_flat_half_norm(op)
        return ops

    def _op_type(self, node: Node) -> str:
        source, target = (self._encoding(tensors[0]).dtype for tensors in (node.inputs, node.outputs))
        if node.op == "convert" and "float16" in (source, target):
            return "Quantize" if source == "float16" else "Dequantize"
        return _OP_TYPES[node.op]

    def _fixed(self, node: Node) -> QnnTensor:
        """Named by their contents, so that all layers and graphs share equal ones."""
        encoding = self._encoding(node.outputs[0])
        codes = encoding.encode(node.attributes["values"])
        name = f"constant_{hashlib.sha256(repr((encoding, codes.shape)).encode() + codes.tobytes()).hexdigest()[:16]}"
        return self._constants.setdefault(name, _static(name, codes, encoding))

    def _encoding(self, tensor: Tensor) -> Encoding:
        return self._encodings[tensor.encoding_name]

    def _table(self, node: Node) -> list[QnnTensor]:
        """Gather only copies, so its table is in the encoding of its output."""
        if node.op != "gather":
            return []
        name, encoding = f"{node.attributes['table']}.weight", self._encoding(node.outputs[0])
        if name not in self._constants:
            table = self._weights[name]
            assert isinstance(table, Matrix)
            codes = np.empty(table.codes.shape, encoding.dtype)
            for start in range(0, len(codes), 4096):  # a whole table in float32 takes gigabytes
                rows = slice(start, start + 4096)
                codes[rows] = encoding.encode(table.rows(rows).real())
            self._constants[name] = _static(name, codes, encoding)
        return [self._constants[name]]

    def _constant_inputs(self, node: Node) -> list[QnnTensor]:
        attributes, dtype = node.attributes, self._encoding(node.inputs[0]).dtype
        match node.op:
            case "linear":
                return self._matrix(f"{attributes['matrix']}.weight", attributes["rows"])
            case "bias":
                name = f"{attributes['matrix']}.bias"
                return [_constant(name, np.atleast_2d(self._vector(name))[None, None], dtype)]
            case "gain":
                name = f"{attributes['vector']}.weight"
                return [_constant(name, self._vector(name)[None, None, None], dtype)]
            case "rms_norm":
                name, ones = f"{attributes['norm']}.weight", np.ones(node.inputs[0].shape[-1], np.float32)
                gain = self._vector(name) if attributes["norm"] else ones
                # Rotation leaves most norms at one. As one constant, they are read from memory once.
                shared = f"{'half_' * (dtype == 'float16')}ones_{len(gain)}"
                return [_constant(shared if (gain == 1).all() else name, gain, dtype)]
            case "layer_norm":  # the HTP silently halves the output unless the weight's encoding is symmetric
                ones = np.ones(node.inputs[0].shape[-1], np.float32)
                encoding = Encoding.covering(-1, 1, dtype, symmetric=True)
                return [_static(f"signed_ones_{len(ones)}", encoding.encode(ones), encoding)]
            case "clip":
                return [self._number(node, "high")]
            case "scale":
                factor = np.full((1, 1, 1, 1), attributes["factor"], np.float32)
                return [_constant(f"{node.outputs[0].name}.factor", factor, dtype)]
        return []

    def _number(self, node: Node, attribute: str) -> QnnTensor:
        encoding, value = self._encoding(node.inputs[0]), node.attributes[attribute]
        codes = encoding.encode(np.full((1, 1, 1, 1), value, np.float32))
        return _static(f"{node.outputs[0].name}.{attribute}", codes, encoding)

    def _lower_bound(self, node: Node, op: QnnOp) -> QnnOp:
        raised = replace(op.inputs[0], name=f"{op.name}.in", kind="NATIVE")
        return QnnOp(
            f"{op.name}.low", "ElementWiseMaximum", [op.inputs[0], self._number(node, "low")], [raised]
        )

    def _vector(self, name: str) -> Floats:
        vector = self._weights[name]
        assert not isinstance(vector, Matrix)
        return vector

    def _matrix(self, name: str, rows: range) -> list[QnnTensor]:
        """One tensor, or for rows of mixed widths one for each run."""
        key = f"{name}.{rows.start}_{rows.stop}"
        if key not in self._matrices:
            whole = self._weights[name]
            assert isinstance(whole, Matrix)
            runs = whole.rows(slice(rows.start, rows.stop)).by_width()
            names = (f"{key}.{number}" if number else key for number in range(len(runs)))
            self._matrices[key] = [*map(self._run_of_rows, names, runs)]
        return self._matrices[key]

    def _run_of_rows(self, name: str, matrix: Matrix) -> QnnTensor:
        if matrix.bits == 2 and not self._chip.has_two_bits:
            matrix = replace(matrix, bits=4)
        if not self._chip.has_blocks:  # a scheme without blocks may still have a few, for finer sums
            matrix = matrix.without_blocks()
        codes = np.ascontiguousarray(matrix.codes.T)[None, None]  # [1, 1, in, out]
        if matrix.bits < 8 and matrix.block_scales is None:
            codes = codes & (1 << matrix.bits) - 1  # QNN reads the low bits, and wants the rest clear
        return _static(name, codes, ChannelScales(matrix.scales, matrix.bits, matrix.block_scales))


def _side_by_side(op: QnnOp) -> list[QnnOp]:
    """A convolution for each of its matrices."""
    (x, *matrices), (target,) = op.inputs, op.outputs
    if len(matrices) == 1:
        return [op]
    ops = []
    for number, matrix in enumerate(matrices):
        shape = (*target.shape[:3], matrix.shape[3])
        part = replace(target, name=f"{op.name}.{number}.out", kind="NATIVE", shape=shape)
        ops.append(replace(op, name=f"{op.name}.{number}", inputs=[x, matrix], outputs=[part]))
    return [
        *ops,
        QnnOp(op.name, "Concat", [each.outputs[0] for each in ops], [target], {"axis": np.uint32(3)}),
    ]


def _with_flat_half_norm(op: QnnOp) -> list[QnnOp]:
    """In float16 the HTP silently gets RmsNorm wrong unless all rows lie on axis 2."""
    source, target = op.inputs[0], op.outputs[0]
    if op.type != "RmsNorm" or source.dtype != np.float16 or source.shape[:2] == (1, 1):
        return [op]
    shape = (1, 1, math.prod(source.shape[:3]), source.shape[3])
    rows = replace(source, name=f"{op.name}.in", kind="NATIVE", shape=shape)
    normed = replace(rows, name=f"{op.name}.out")
    return [
        QnnOp(f"{rows.name}.reshape", "Reshape", [source], [rows]),
        replace(op, inputs=[rows, *op.inputs[1:]], outputs=[normed]),
        QnnOp(f"{normed.name}.reshape", "Reshape", [normed], [target]),
    ]


def _input_limit(node: Node, op: QnnOp) -> QnnOp | None:
    """An op that keeps the first input of `op` where the HTP computes it rightly, if it needs one."""
    if (source := op.inputs[0]).dtype != np.float16:
        return None
    name, limited = f"{op.name}.limit", replace(source, name=f"{op.name}.in", kind="NATIVE")
    if node.op in _HALF_DOMAINS:
        low, high = map(np.float32, _HALF_DOMAINS[node.op])
        return QnnOp(name, "ReluMinMax", [source], [limited], {"min_value": low, "max_value": high})
    if node.attributes.get("may_overflow"):  # which would give NaN
        highest = HALF_MAX / 2 / np.maximum(np.abs(np.asarray(op.inputs[1].data, np.float32)), 0.5)
        bound = _constant(f"{op.inputs[1].name}.highest", highest.astype(np.float32), "float16")
        return QnnOp(name, "ElementWiseMinimum", [source, bound], [limited])
    return None


def _constant(name: str, real: Floats, dtype: DataType) -> QnnTensor:
    encoding = vector_encoding(real, dtype)
    return _static(name, encoding.encode(real), encoding)


def _static(name: str, codes: NDArray[Any], encoding: Encoding | ChannelScales) -> QnnTensor:
    scaled = None if codes.dtype == np.float16 else encoding
    return QnnTensor(name, "STATIC", codes.dtype, codes.shape, scaled, codes)


def _parameters(node: Node) -> dict[str, Any]:
    attributes, last_axis = node.attributes, len(node.outputs[0].shape) - 1
    match node.op:
        case "linear":
            return {
                "stride": np.ones(2, np.uint32),
                "pad_amount": np.zeros((2, 2), np.uint32),
                "dilation": np.ones(2, np.uint32),
                "group": np.uint32(1),
            }
        case "rms_norm" | "layer_norm":
            return {"epsilon": np.float32(attributes["epsilon"]), "axes": np.array([last_axis], np.uint32)}
        case "softmax":
            return {"axis": np.uint32(last_axis)}
        case "peak":
            return {"axes": np.array([2, 3], np.uint32), "keep_dims": np.True_}
        case "concat":
            return {"axis": np.uint32(attributes["axis"])}
        case "split":
            starts = np.array(list(accumulate(attributes["sizes"][:-1])), np.uint32)
            return {"axis": np.uint32(attributes["axis"]), "split_index": starts}
        case "rows":
            shape = node.outputs[0].shape
            starts = np.array([0, 0, attributes["start"], 0])
            return {"ranges": np.stack([starts, starts + shape, np.ones(4)], 1).astype(np.int32)}
        case "gather":
            return {"axis": np.int32(0)}
        case "transpose":
            return {"perm": np.array(attributes["order"], np.uint32)}
    return {}
