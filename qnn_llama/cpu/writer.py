"""Collects an ONNX graph, and streams its weights to a file of their own."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

# Those that ONNX Runtime 1.29, the oldest that we run on, has kernels for.
_OPSETS = {"": 23, "com.microsoft": 1}
_IR_VERSION = 11
_PAGE = 4096

Shape = Sequence[int | str]


class OnnxWriter:
    def __init__(self, weights: BinaryIO) -> None:
        self._weights, self._numbers = weights, count()
        self.loaded_bytes = 0
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, inputs, 1, **attributes)[0]

    def ops(self, kind: str, inputs: Sequence[str], outputs: int, **attributes: Any) -> list[str]:
        """A node with several outputs. `kind` may start with a domain, and an input that is left out is ""."""
        domain, _, name = kind.rpartition(".")
        names = [f"v{next(self._numbers)}" for _ in range(outputs)]
        self._nodes.append(helper.make_node(name, inputs, names, domain=domain, **attributes))
        return names

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype), f"c{next(self._numbers)}"))
        return str(self._constants[-1].name)

    def weights(self, values: ArrayLike) -> str:
        """A constant in the other file. ONNX Runtime maps it only until it has repacked it."""
        array, name = np.ascontiguousarray(values), f"c{next(self._numbers)}"
        self._weights.write(bytes(-self._weights.tell() % _PAGE))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
        file = Path(self._weights.name).name
        for key, value in (("location", file), ("offset", self._weights.tell()), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        self._weights.write(array.data)
        self._constants.append(tensor)
        return name

    def model(self, name: str, inputs: dict[str, Shape], outputs: dict[str, tuple[str, Shape]]) -> bytes:
        """`outputs` gives each one's value and shape. All are float32."""
        renamed = {value: port for port, (value, _) in outputs.items()}
        for node in self._nodes:  # an Identity would copy a whole cache
            node.input[:] = [renamed.get(each, each) for each in node.input]
            node.output[:] = [renamed.get(each, each) for each in node.output]
        given = [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in inputs.items()]
        made = [
            helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, (_, shape) in outputs.items()
        ]
        graph = helper.make_graph(self._nodes, name, given, made, self._constants)
        opsets = [helper.make_opsetid(*each) for each in _OPSETS.items()]
        model: bytes = helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION
        ).SerializeToString()
        return model
