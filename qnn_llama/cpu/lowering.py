"""Our graph as ONNX ops. Activations are float32, and a step has as many rows as it has tokens.

A tensor [1, A, B, C] is [A, B, C] here, as ONNX Runtime's fused ops take it. Caches, masks and a delta rule's
memory keep four axes.
"""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
from onnx import TensorProto

from qnn_llama.cpu.products import layout_of, product
from qnn_llama.cpu.writer import OnnxWriter, Shape
from qnn_llama.model.blocks import ANY_WIDTH, CACHE
from qnn_llama.model.graph import Graph, Node, Tensor
from qnn_llama.model.positions import MASKED
from qnn_llama.model.quantized import Encoding, Matrix, Weight

_OP_TYPES = {
    "matmul": "MatMul",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "maximum": "Max",
    "exp": "Exp",
    "softmax": "Softmax",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
}


def port_shape(graph: Graph, name: str, tensor: Tensor) -> Shape:
    """With names for the sizes that differ from call to call."""
    rules = (node for node in graph.nodes if node.op == "delta_rule")
    match graph.ports[name].role:
        case "mask":
            return (1, 1, "rows", "slots")
        case "cache":
            return (1, tensor.shape[0], *tensor.shape[2:])
        case "state" if any(tensor in (rule.inputs[3], rule.outputs[1]) for rule in rules):
            return tensor.shape
    return ["rows" if size == ANY_WIDTH else size for size in _axes(tensor)]


def _axes(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape[1:] if tensor.shape[0] == 1 else tensor.shape


class Lowering:
    def __init__(
        self,
        graph: Graph,
        weight: Callable[[str], Weight],
        encodings: Mapping[str, Encoding],
        writer: OnnxWriter,
    ) -> None:
        self._graph, self._weight, self._encodings, self._writer = graph, weight, encodings, writer
        self._values = {tensor.name: tensor.name for tensor in graph.inputs}
        self._lengths, self._in_use = cache(self._lengths_from), cache(self._slots_in_use)

    def model(self) -> bytes:
        graph, values = self._graph, self._values
        for node in graph.nodes:
            if node.op == "linear":
                self._products(node)
            else:
                made = self._lower(node, *(values[tensor.name] for tensor in node.inputs))
                names = (tensor.name for tensor in node.outputs)
                values.update(zip(names, [made] if isinstance(made, str) else made, strict=True))
        inputs = {t.name: port_shape(graph, t.name, t) for t in graph.inputs}
        outputs = {name: (values[t.name], port_shape(graph, name, t)) for name, t in graph.outputs.items()}
        return self._writer.model(graph.name, inputs, outputs)

    def _products(self, first: Node) -> None:
        """All matrices that share an input are one product, which rounds that input and wakes the threads once."""
        groups: dict[object, list[tuple[Tensor, Matrix]]] = {}
        for node in self._graph.nodes if first.outputs[0].name not in self._values else ():
            if node.op == "linear" and node.inputs == first.inputs:
                whole, rows = self._weight(f"{node.attributes['matrix']}.weight"), node.attributes["rows"]
                assert isinstance(whole, Matrix)
                matrix = whole.rows(slice(rows.start, rows.stop))
                groups.setdefault(layout_of(matrix), []).append((node.outputs[0], matrix))
        for group in groups.values():
            outputs, matrices = zip(*group, strict=True)
            stacked = product(self._writer, self._values[first.inputs[0].name], Matrix.stacked(matrices))
            parts = self._split(stacked, [tensor.shape[3] for tensor in outputs], -1)
            self._values.update(zip((tensor.name for tensor in outputs), parts, strict=True))

    def _lower(self, node: Node, x: str, *others: str) -> str | list[str]:
        op, constant, attributes = self._writer.op, self._writer.constant, node.attributes
        source, target = node.inputs[0], node.outputs[0]
        match node.op:
            case "convert":
                return (
                    self._rounded(x, self._encodings[target.encoding_name]) if target.region == CACHE else x
                )
            case "bias":
                return op("Add", x, self._vector(f"{attributes['matrix']}.bias"))
            case "gain":
                return op("Mul", x, self._vector(f"{attributes['vector']}.weight"))
            case "scale":
                return op("Mul", x, constant(attributes["factor"], np.float32))
            case "clip":
                return op("Clip", x, *(constant(attributes[end], np.float32) for end in ("low", "high")))
            case "constant":
                return constant(attributes["values"].reshape(_axes(target)))
            case "rms_norm" | "layer_norm":
                norm, ones = attributes.get("norm"), np.ones(source.shape[3], np.float32)
                kind = "RMSNormalization" if node.op == "rms_norm" else "LayerNormalization"
                gain = self._vector(f"{norm}.weight") if norm else constant(ones)
                return op(kind, x, gain, epsilon=float(attributes["epsilon"]))
            case "gelu":
                return op("Gelu", x, approximate="tanh" if attributes["tanh"] else "none")
            case "concat":
                return op("Concat", x, *others, axis=attributes["axis"] - 4)
            case "split":
                return self._split(x, list(attributes["sizes"]), attributes["axis"] - 4)
            case "rows":  # its end is counted from the last row, wherever that is
                start = attributes["start"]
                stop = start + target.shape[2] - source.shape[2] or np.iinfo(np.int64).max
                return op("Slice", x, *(constant([each], np.int64) for each in (start, stop, -2)))
            case "transpose":
                lost = 4 - len(_axes(source))
                return op("Transpose", x, perm=[axis - lost for axis in attributes["order"][lost:]])
            case "reshape":
                return op(
                    "Reshape", x, constant([-1 if n == ANY_WIDTH else n for n in _axes(target)], np.int64)
                )
            case "rope":
                heads, rotated = source.shape[3] // attributes["head_size"], 2 * node.inputs[1].shape[3]
                return op("RotaryEmbedding", x, *others, num_heads=heads, rotary_embedding_dim=rotated)
            case "attention":
                return self._attention(node, x, *others)
            case "uncached_attention":
                heads, key_heads = (each.shape[3] // attributes["head_size"] for each in node.inputs[:2])
                return op("Attention", x, *others, q_num_heads=heads, kv_num_heads=key_heads, scale=1.0)
            case "delta_rule":
                heads = node.inputs[3].shape[1]
                settings = {
                    "q_num_heads": heads,
                    "kv_num_heads": heads,
                    "update_rule": "gated_delta",
                    "scale": 1.0,
                }
                return self._writer.ops("com.microsoft.LinearAttention", (x, *others), 2, **settings)
        return op(_OP_TYPES[node.op], x, *others)

    def _attention(self, node: Node, queries: str, mask: str, keys: str, values: str, *new: str) -> list[str]:
        """It writes the new entries into the caches, whose outputs must be bound to their inputs' memory."""
        (key_heads, _, _, size), constant = node.inputs[2].shape, self._writer.constant
        heads = node.inputs[0].shape[3] // size
        if not new:
            return [self._shared_attention(queries, mask, keys, values, heads, size)]
        # A sink that takes no weight keeps it off its tiled kernel. That is no faster at our widths, and sizes its
        # tiles by the L2 cache, which Android's C library may report as 0.
        sinks = constant(np.full(heads, MASKED, np.float32))
        return self._writer.ops(
            "com.microsoft.GroupQueryAttention",
            (queries, *new, keys, values, *self._lengths(mask), "", "", "", mask, sinks),
            len(node.outputs),
            num_heads=heads,
            kv_num_heads=key_heads,
            scale=1.0,
            softcap=float(node.attributes["softcap"] or 0),
        )

    def _shared_attention(
        self, queries: str, mask: str, keys: str, values: str, heads: int, size: int
    ) -> str:
        """Over another layer's cache. Release 1.29's GroupQueryAttention crashes if it gets no new entries."""
        op, constant = self._writer.op, self._writer.constant
        by_head = op("Reshape", queries, constant([1, -1, heads, size], np.int64))
        inputs = (
            op("Transpose", by_head, perm=[0, 2, 1, 3]),
            self._in_use(keys, mask),
            self._in_use(values, mask),
        )
        by_token = op("Transpose", op("Attention", *inputs, mask, scale=1.0), perm=[0, 2, 1, 3])
        return op("Reshape", by_token, constant([1, -1, heads * size], np.int64))

    def _slots_in_use(self, cache: str, mask: str) -> str:
        op, constant = self._writer.op, self._writer.constant
        return op(
            "Slice", cache, constant([0], np.int64), op("Shape", mask, start=3), constant([2], np.int64)
        )

    def _lengths_from(self, mask: str) -> tuple[str, str]:
        """The last slot in use [1], and the count of them."""
        op, constant = self._writer.op, self._writer.constant
        used = op("Cast", op("Shape", mask, start=3), to=TensorProto.INT32)
        return op("Sub", used, constant(1, np.int32)), op("Squeeze", used)

    def _rounded(self, x: str, encoding: Encoding) -> str:
        """A cache holds only values that its codes can, so a saved one comes back exactly, here or on an NPU."""
        op, constant = self._writer.op, self._writer.constant
        if encoding.dtype == "float16":
            return op("Cast", op("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
        grid = constant(encoding.scale, np.float32), constant(encoding.zero_point, encoding.dtype)
        return op("DequantizeLinear", op("QuantizeLinear", x, *grid), *grid)

    def _split(self, x: str, sizes: list[int], axis: int) -> list[str]:
        if len(sizes) == 1:
            return [x]
        return self._writer.ops("Split", (x, self._writer.constant(sizes, np.int64)), len(sizes), axis=axis)

    def _vector(self, name: str) -> str:
        vector = self._weight(name)
        assert not isinstance(vector, Matrix)
        return self._writer.constant(vector, np.float32)
