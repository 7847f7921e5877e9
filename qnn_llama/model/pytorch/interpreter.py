"""Runs a graph in PyTorch: exactly, or with every op's output rounded to its encoding as the HTP does."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
from torch.nn import functional

from qnn_llama.model.graph import LAYOUT_OPS, Graph, Node, Tensor
from qnn_llama.model.ports import AS_CODES
from qnn_llama.model.pytorch.fixed_point import Kernel, QuantizedWeights, in_any_order
from qnn_llama.model.quantized import HALF_MAX, Encoding

Values = dict[str, torch.Tensor]
# Sees each computed tensor, and returns the value that later ops get.
Observer = Callable[[Tensor, torch.Tensor], torch.Tensor]


class Weights(Protocol):
    def vector(self, name: str) -> torch.Tensor:
        """A norm's weight or a bias."""

    def multiplier(self, name: str, rows: range) -> Callable[[torch.Tensor], torch.Tensor]:
        """x [..., in] to x times those rows of a matrix [out, in]."""


class FloatWeights:
    """Weights that are looked up at each use, so that a quantizer can replace them as it goes."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def vector(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def multiplier(self, name: str, rows: range) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda x: _linear(x, self._tensors[name][rows.start : rows.stop])


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """On AMD's processors, large products are half as fast again through oneDNN as through PyTorch's default."""
    large = x.numel() * len(weight) >= 1 << 26 and x.shape[-2] >= 64
    trains = x.requires_grad or weight.requires_grad
    if large and x.is_cpu and not trains and torch.backends.mkldnn.is_available():
        return functional.linear(x.to_mkldnn(), weight).to_dense()
    return functional.linear(x, weight)


def rounder(encoding: Encoding) -> Callable[[torch.Tensor], torch.Tensor]:
    """Rounds real values to the nearest that the encoding can hold."""
    if encoding.dtype == "float16":
        return lambda x: x.clamp(-HALF_MAX, HALF_MAX).half().float()
    # Wrapping a Python number costs as much as the arithmetic does on one token's tensors.
    scale = torch.tensor(encoding.scale)
    low, high = float(-encoding.zero_point), float(encoding.top - encoding.zero_point)
    return lambda x: x.div(scale).round_().clamp_(low, high).mul_(scale)


class Interpreter:
    def __init__(
        self,
        graph: Graph,
        weights: Weights | QuantizedWeights,
        encodings: Mapping[str, Encoding] | None = None,
    ) -> None:
        self.graph = graph
        self._encodings = encodings
        # Cached entries and states came out of a graph and adapters from codes, so they are rounded already.
        self._input_rounders = {
            tensor.name: rounder(encodings[tensor.encoding_name])
            for tensor in graph.inputs
            if encodings and tensor.name in graph.ports and graph.ports[tensor.name].role not in AS_CODES
        }
        last_use = {tensor.name: index for index, node in enumerate(graph.nodes) for tensor in node.inputs}
        kept = {tensor.name for tensor in graph.outputs.values()}
        self._program = [
            (
                node,
                self._kernel(node, weights),
                self._rounder_after(node),
                {t.name for t in node.inputs if last_use[t.name] == index and t.name not in kept},
            )
            for index, node in enumerate(graph.nodes)
        ]

    def _kernel(self, node: Node, weights: Weights | QuantizedWeights) -> Kernel:
        if node.op != "linear":
            vector = weights.vector
            if isinstance(weights, QuantizedWeights) and self._encodings:
                half = self._encodings[node.inputs[0].encoding_name].dtype == "float16"
                vector = partial(weights.vector, half=half)
            kernel = _kernel(node, vector)
            return in_any_order(node.op, kernel) if self._encodings else kernel
        name, rows = f"{node.attributes['matrix']}.weight", node.attributes["rows"]
        if isinstance(weights, QuantizedWeights):
            assert self._encodings
            return weights.product(name, rows, self._encodings[node.inputs[0].encoding_name])
        return weights.multiplier(name, rows)

    def _rounder_after(self, node: Node) -> Callable[[torch.Tensor], torch.Tensor] | None:
        if self._encodings is None or node.op in LAYOUT_OPS:
            return None
        encoding = self._encodings[node.outputs[0].encoding_name]
        if node.op == "convert" and encoding == self._encodings[node.inputs[0].encoding_name]:
            return None
        return rounder(encoding)

    def __call__(self, inputs: Mapping[str, torch.Tensor], observer: Observer | None = None) -> Values:
        values = {tensor.name: inputs[tensor.name] for tensor in self.graph.inputs}
        for name, round_input in self._input_rounders.items():
            values[name] = round_input(values[name])
        for node, kernel, round_output, finished in self._program:
            result = kernel(*[values[tensor.name] for tensor in node.inputs])
            if isinstance(result, tuple):
                values.update(zip((tensor.name for tensor in node.outputs), result, strict=True))
            else:
                if round_output:
                    result = round_output(result)
                if observer and node.op not in LAYOUT_OPS:
                    result = observer(node.outputs[0], result)
                values[node.outputs[0].name] = result
            for name in finished:
                del values[name]
        return {name: values[tensor.name] for name, tensor in self.graph.outputs.items()}


_PLAIN_KERNELS: dict[str, Kernel] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "maximum": torch.maximum,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": partial(torch.softmax, dim=-1),
    "peak": partial(torch.amax, dim=(2, 3), keepdim=True),
    "convert": lambda x: x,
}


def _piece_products(
    slots: int, weights: torch.Tensor, cached: torch.Tensor, new: torch.Tensor, *gates: torch.Tensor
) -> torch.Tensor:
    """The cache may lack its last slots, which an engine cuts off while they are idle."""
    of_cached, of_new = weights.flatten(1, 2).split([cached.shape[2], new.shape[2]], 2)
    products = []
    for index, gate in enumerate(gates):
        piece = slice(index * slots, (index + 1) * slots)
        products.append(of_cached[..., piece] @ cached[:, 0, piece] + of_new @ (new * gate)[:, 0])
    return torch.cat(products, 2).view(*weights.shape[:3], -1)


def _kernel(node: Node, vector: Callable[[str], torch.Tensor]) -> Kernel:
    attributes, shape = node.attributes, node.outputs[0].shape
    match node.op:
        case "bias":
            return lambda x: x + vector(f"{attributes['matrix']}.bias")
        case "rms_norm" if attributes["norm"] is None:
            return partial(torch.rms_norm, normalized_shape=shape[-1:], eps=attributes["epsilon"])
        case "rms_norm":
            weight = f"{attributes['norm']}.weight"
            return lambda x: torch.rms_norm(x, shape[-1:], vector(weight).to(x.dtype), attributes["epsilon"])
        case "layer_norm":
            return partial(functional.layer_norm, normalized_shape=shape[-1:], eps=attributes["epsilon"])
        case "gain":
            return lambda x: x * vector(f"{attributes['vector']}.weight")
        case "constant":
            return lambda beside: torch.from_numpy(attributes["values"]).to(beside.device)
        case "rows":
            return lambda x: x.narrow(2, attributes["start"], shape[2])
        case "matmul" if node.inputs[1].shape[:2] != (shape[0], 1):
            return torch.matmul
        case "matmul":
            # Broadcasting would copy the cache once per query head, so the heads become rows.
            return lambda a, b: torch.bmm(a.reshape(shape[0], -1, a.shape[3]), b[:, 0]).view(*shape[:3], -1)
        case "piece_products":
            return partial(_piece_products, attributes["slots"])
        case "scale":
            return lambda x: x * attributes["factor"]
        case "clip":
            return partial(torch.clamp, min=attributes["low"], max=attributes["high"])
        case "gelu":
            return partial(functional.gelu, approximate="tanh" if attributes["tanh"] else "none")
        case "concat":
            return lambda *parts: torch.cat(parts, attributes["axis"])
        case "split":
            return lambda x: x.split_with_sizes(attributes["sizes"], attributes["axis"])
        case "transpose":
            return lambda x: x.permute(attributes["order"])
        case "reshape":
            return lambda x: x.reshape(shape)
    return _PLAIN_KERNELS[node.op]
