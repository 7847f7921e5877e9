"""The float and sim engines: the static graphs, interpreted in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import stage_files
from qnn_llama.model.config import EMBEDDING, ModelConfig, settings_hash
from qnn_llama.model.graph import Tensor
from qnn_llama.model.layout import Layout
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import Port
from qnn_llama.model.positions import MASKED, position_tables
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import FloatWeights, Interpreter, Values, Weights
from qnn_llama.model.quantized import Encoding, is_half
from qnn_llama.model.steps import Floats, StepShape
from qnn_llama.runner.engines.host import Engine, Feed, bundle_engine

if TYPE_CHECKING:
    from qnn_llama.checkpoint import Checkpoint

_IDLE_SLOTS = 16


class PyTorchBackend:
    def __init__(
        self,
        config: ModelConfig,
        layout: Layout,
        weights: Weights | QuantizedWeights,
        encodings: Mapping[str, Encoding] | None = None,
    ) -> None:
        self.cache_encodings: dict[str, Encoding] = {}
        self._encodings = encodings or {}
        self._adapters: dict[int, torch.Tensor] = {}  # by the id of their codes, which the engine keeps
        self._interpreters = {
            Call(stage.name, graph.name): Interpreter(graph, weights, encodings)
            for stage in layout.stages
            for graph in layout.graphs(config, stage)
        }

    @torch.inference_mode()
    def run(self, call: Call, feed: Feed) -> dict[Port, Floats]:
        interpreter = self._interpreters[call]
        ports = interpreter.graph.ports
        inputs = {ports[t.name]: self._input(t, ports[t.name], feed) for t in interpreter.graph.inputs}
        return {
            ports[name]: value.numpy() for name, value in interpreter(_without_idle_slots(inputs)).items()
        }

    def _input(self, tensor: Tensor, port: Port, feed: Feed) -> torch.Tensor:
        values = feed(port)
        if port.role != "adapter":
            return torch.from_numpy(values)
        if not values.size:
            return torch.zeros(tensor.shape)
        if id(values) not in self._adapters:
            real = self._encodings[tensor.encoding_name].decode(values)
            self._adapters[id(values)] = torch.from_numpy(real)
        return self._adapters[id(values)]

    def close(self) -> None:
        self._interpreters.clear()


def _without_idle_slots(inputs: dict[Port, torch.Tensor]) -> Values:
    """Cuts off masked cache slots, so that a short conversation doesn't pay for a long context.

    They add exactly nothing. A few stay on either side, so that a mask that leaks still shows.
    """
    values = {port.name: value for port, value in inputs.items()}
    masks = {port: mask for port, mask in inputs.items() if port.role == "mask"}  # [1, 1, T, S + T]
    sizes = {port: mask.shape[3] - mask.shape[2] for port, mask in masks.items()}
    for slots in set(sizes.values()):  # a ring has fewer than the other caches
        group = {port: mask for port, mask in masks.items() if sizes[port] == slots}
        visible = (torch.cat([*group.values()])[..., :slots].amax((0, 1, 2)) > MASKED).nonzero()
        first, last = (int(visible[0]), int(visible[-1])) if len(visible) else (0, 0)
        start, stop = max(0, first - _IDLE_SLOTS), min(slots, last + 1 + _IDLE_SLOTS)
        for port, value in inputs.items():
            if port in group:
                values[port.name] = torch.cat([value[..., start:stop], value[..., slots:]], 3)
            elif port.axis is not None and value.shape[port.axis] == slots:
                values[port.name] = value.narrow(port.axis, start, stop - start)
    return values


def float_engine(checkpoint: "Checkpoint", shapes: tuple[StepShape, ...]) -> Engine:
    config, layout = checkpoint.config, Layout.whole(checkpoint.config, shapes)
    tensors = {name: checkpoint.tensor(name) for name in config.weight_shapes() if name != EMBEDDING}
    tensors |= checkpoint.encoder.tensors() if checkpoint.encoder else {}
    backend, plan = PyTorchBackend(config, layout, FloatWeights(tensors)), layout.plan(config)
    tables = position_tables(config, shapes[-1].context) | (
        checkpoint.dense_layers() if config.pooling else {}
    )
    engine = Engine("float", plan, checkpoint.fingerprint, backend, _float_embedding(checkpoint), tables)
    engine.settings = settings_hash(config, checkpoint.multipliers)
    return engine


def _float_embedding(checkpoint: "Checkpoint") -> Callable[[Sequence[int]], Floats]:
    if checkpoint.config.per_layer_size:  # whole, such a table would take more memory than all the layers
        row = lru_cache(4096)(lambda token: checkpoint.tensor(EMBEDDING, slice(token, token + 1)).numpy())
        return lambda tokens: np.concatenate([*map(row, tokens)])
    table = checkpoint.tensor(EMBEDDING).numpy()
    return lambda tokens: table[list(tokens)]


def sim_engine(bundle: Bundle) -> Engine:
    files = (name for stage in bundle.layout.stages for name in stage_files(stage))
    named = (item for file in dict.fromkeys(files) for item in bundle.weights(file).items())
    weights = QuantizedWeights(named, is_half(bundle.encodings))
    backend = PyTorchBackend(bundle.config, bundle.layout, weights, bundle.encodings)
    return bundle_engine("sim", bundle, backend)
