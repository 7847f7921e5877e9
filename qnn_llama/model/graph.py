"""A small typed graph: named tensors, static shapes, and the few ops that a Llama needs on the HTP."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.ports import Port

Op = Literal[
    "linear",
    "bias",
    "rms_norm",
    "layer_norm",  # with neither weight nor bias
    "matmul",
    "add",
    "subtract",
    "multiply",
    "maximum",
    "scale",
    "clip",
    "gain",
    "exp",
    "constant",
    "rows",
    "softmax",
    "sigmoid",
    "tanh",
    "gelu",
    "concat",
    "split",
    "transpose",
    "reshape",
    "convert",
    "peak",
    "piece_products",  # only simulated: the HTP gets a matmul for each piece
    "gather",  # only compiled, for Genie: our own engines look tokens up on the host
    # Only in a graph of any width, as a CPU has a kernel for each.
    "rope",
    "attention",
    "uncached_attention",
    "delta_rule",
]
# These only move values about, so their outputs keep the input's encoding.
LAYOUT_OPS = frozenset({"concat", "split", "rows", "transpose", "reshape"})


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    quantity: str  # the activation it holds, such as "layers.3.key". Calibration finds a range for each
    region: str  # a group of ops with one bit width: the HTP wants an op's input and output equally wide

    @property
    def encoding_name(self) -> str:
        return f"{self.quantity}@{self.region.rpartition('.')[2]}"


@dataclass(frozen=True)
class Node:
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    name: str
    inputs: tuple[Tensor, ...]
    outputs: dict[str, Tensor]  # by their ports' names
    nodes: tuple[Node, ...]
    ports: dict[str, Port]  # by name

    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *(tensor for node in self.nodes for tensor in node.outputs)]

    def cut(self, before: Sequence[int]) -> list["Graph"]:
        """Consecutive pieces that start at those nodes. Each passes on, by name, what the later ones read."""
        pieces, edges = [], [0, *before, len(self.nodes)]
        for start, stop in pairwise(edges):
            nodes = self.nodes[start:stop]
            made = {tensor.name for node in nodes for tensor in node.outputs}
            inputs = {t.name: t for node in nodes for t in node.inputs if t.name not in made}
            outputs = {t.name: t for node in self.nodes[stop:] for t in node.inputs if t.name in made}
            outputs |= {name: tensor for name, tensor in self.outputs.items() if tensor.name in made}
            pieces.append(Graph(f"{self.name}.{start}", tuple(inputs.values()), outputs, nodes, self.ports))
        return pieces


class GraphBuilder:
    """Appends ops and works out their shapes. An op's output is in the region of its first input."""

    def __init__(self) -> None:
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._ports: dict[str, Port] = {}
        self._nodes: list[Node] = []
        self._uses: Counter[str] = Counter()

    def input(self, port: Port, shape: tuple[int, ...], quantity: str, region: str) -> Tensor:
        """Declare an input, or return the one that this port already has."""
        self._ports[port.name] = port
        return self._inputs.setdefault(port.name, Tensor(port.name, shape, quantity, region))

    def output(self, port: Port, tensor: Tensor) -> None:
        self._ports[port.name], self._outputs[port.name] = port, tensor

    def finish(self, name: str) -> Graph:
        return Graph(name, tuple(self._inputs.values()), self._outputs, tuple(self._nodes), self._ports)

    def linear(self, x: Tensor, matrix: str, rows: range, quantity: str) -> Tensor:
        """x [..., in] times the given rows of `matrix`.weight [out, in]."""
        shape = (*x.shape[:-1], len(rows))
        return self._append("linear", [x], shape, quantity, matrix=matrix, rows=rows)

    def gather(self, ids: Tensor, table: str, size: int, quantity: str, region: str) -> Tensor:
        """ids [...] to those rows [..., size] of `table`.weight."""
        rows = replace(self._tensor((*ids.shape, size), quantity, ids), region=region)
        self._nodes.append(Node("gather", (ids,), (rows,), {"table": table}))
        return rows

    def rms_norm(self, x: Tensor, norm: str | None, epsilon: float, quantity: str) -> Tensor:
        """Times `norm`.weight, if it has one."""
        return self._append("rms_norm", [x], x.shape, quantity, norm=norm, epsilon=epsilon)

    def matmul(self, left: Tensor, right: Tensor, quantity: str) -> Tensor:
        """[A, B, M, K] x [A, 1 or B, K, N], or x [1, 1, K, N]"""
        return self._append("matmul", [left, right], (*left.shape[:-1], right.shape[-1]), quantity)

    def piece_products(
        self, weights: Tensor, cached: Tensor, new: Tensor, gates: Sequence[Tensor], slots: int, quantity: str
    ) -> Tensor:
        """[A, B, T, S + T] x values: side by side, the products of each piece and the new ones that it gates."""
        shape = (*weights.shape[:-1], new.shape[-1] * len(gates))
        return self._append("piece_products", [weights, cached, new, *gates], shape, quantity, slots=slots)

    def peak(self, x: Tensor) -> Tensor:
        """The largest value of [1, 1, rows, columns]."""
        return self._append("peak", [x], (1, 1, 1, 1), x.quantity)

    def binary(self, op: Op, left: Tensor, right: Tensor, quantity: str) -> Tensor:
        return self._append(op, [left, right], np.broadcast_shapes(left.shape, right.shape), quantity)

    def gain(self, x: Tensor, vector: str, quantity: str, may_overflow: bool = False) -> Tensor:
        """x times `vector`.weight, along the last axis. With `may_overflow`, x >= 0 and a huge result is clipped."""
        return self._append("gain", [x], x.shape, quantity, vector=vector, may_overflow=may_overflow)

    def constant(
        self, values: NDArray[Any], beside: Tensor, quantity: str, region: str | None = None
    ) -> Tensor:
        """Fixed values, by default in the region of `beside`."""
        fixed = replace(self._tensor(values.shape, quantity, beside), region=region or beside.region)
        self._nodes.append(Node("constant", (beside,), (fixed,), {"values": values.astype(np.float32)}))
        return fixed

    def unary(self, op: Op, x: Tensor, quantity: str, **attributes: Any) -> Tensor:
        return self._append(op, [x], x.shape, quantity, **attributes)

    def fused(
        self, op: Op, inputs: Sequence[Tensor], like: Sequence[Tensor], **attributes: Any
    ) -> tuple[Tensor, ...]:
        """An op with an output for each tensor that it is `like`."""
        outputs = tuple(self._tensor(each.shape, each.quantity, each) for each in like)
        self._nodes.append(Node(op, tuple(inputs), outputs, attributes))
        return outputs

    def convert(self, x: Tensor, region: str) -> Tensor:
        """Enter another region. It costs nothing where both have the same bit width."""
        converted = replace(self._tensor(x.shape, x.quantity, x), region=region)
        self._nodes.append(Node("convert", (x,), (converted,)))
        return converted

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = _resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self._append("concat", parts, shape, parts[0].quantity, axis=axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
        if len(sizes) == 1:
            return (x,)
        parts = tuple(self._tensor(_resized(x.shape, axis, size), x.quantity, x) for size in sizes)
        self._nodes.append(Node("split", (x,), parts, {"axis": axis, "sizes": tuple(sizes)}))
        return parts

    def rows(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A slice of axis 2."""
        return self._append("rows", [x], _resized(x.shape, 2, stop - start), x.quantity, start=start)

    def transpose(self, x: Tensor, order: tuple[int, ...]) -> Tensor:
        shape = tuple(x.shape[axis] for axis in order)
        return self._append("transpose", [x], shape, x.quantity, order=order)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        shape = tuple(math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape)
        assert math.prod(shape) == math.prod(x.shape)
        return x if shape == x.shape else self._append("reshape", [x], shape, x.quantity)

    def _append(
        self, op: Op, inputs: Sequence[Tensor], shape: tuple[int, ...], quantity: str, **attributes: Any
    ) -> Tensor:
        output = self._tensor(shape, quantity, inputs[0])
        self._nodes.append(Node(op, tuple(inputs), (output,), attributes))
        return output

    def _tensor(self, shape: tuple[int, ...], quantity: str, source: Tensor) -> Tensor:
        self._uses[quantity] += 1
        return Tensor(f"{quantity}.{self._uses[quantity]}", shape, quantity, source.region)


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
