"""The decoder in the form that Genie runs. Genie knows graphs and tensors only by their names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from qnn_llama.bundle.weights import EMBEDDING_FILE, HEAD_FILE, layer_file
from qnn_llama.model.blocks import ATTENTION, RESIDUAL, Scope
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import head, hidden_input, layer, model_caches
from qnn_llama.model.graph import Graph, GraphBuilder, Tensor
from qnn_llama.model.ports import FIRST_TOKEN, LOGITS, Port, mask_port, rope_ports
from qnn_llama.model.positions import FIRST_TOKEN_GAIN
from qnn_llama.model.quantized import DataType, Encoding
from qnn_llama.model.steps import StepShape

_IDS, _CLIPPED = "ids", "clipped"


@dataclass(frozen=True)
class Part:
    """What one context binary holds of the model."""

    embedding: bool
    layers: range
    head: range  # the token ids that it scores, if any

    @property
    def weight_files(self) -> list[str]:
        embedding, head = [EMBEDDING_FILE] if self.embedding else [], [HEAD_FILE] if self.head else []
        return [*embedding, *map(layer_file, self.layers), *head]


def part_graph(
    name: str, config: ModelConfig, part: Part, shape: StepShape, damped_from: int | None = None
) -> Graph:
    """From input_ids [1, T] or the part before, to logits [1, T, ids] or the part after."""
    graph, width, size = _Renaming(config), shape.width, config.hidden_size
    slots = shape.context - width  # Genie's context counts the new tokens too
    scope = Scope(config, width, slots, heads_apart=True, damped_from=damped_from, graph=graph)
    if part.embedding:
        ids = graph.input(Port("input_ids", "tokens"), (1, width), _IDS, _IDS)
        rows = graph.gather(ids, "embedding", size, "embedding", RESIDUAL)
        hidden = graph.reshape(rows, (1, 1, width, size))
    else:
        hidden = hidden_input(scope, part.layers.start, Port(f"hidden_{part.layers.start}", "hidden"))
    for index in part.layers:
        hidden = layer(scope, hidden, index)
    if part.head:
        graph.output(LOGITS, graph.reshape(head(scope, hidden, part.head), (1, width, len(part.head))))
    else:
        graph.output(Port(f"hidden_{part.layers.stop}", "hidden"), hidden)
    return graph.finish(name)


def with_genies_own(encodings: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """And the encodings that no graph of a bundle has: plain integers for ids, and 0 to 1 for a clipped value."""
    clipped = {
        f"{_CLIPPED}@{region}": Encoding("uint16", 1 / 65535) for region in (ATTENTION, RESIDUAL, "gating")
    }
    return {**encodings, **clipped, f"{_IDS}@{_IDS}": Encoding(cast(DataType, "int32"))}


class _Renaming(GraphBuilder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._ropes, self._gain = config.ropes, cast(Tensor | None, None)
        # Genie has one mask. Packing has checked that every sliding window covers the context.
        self._names = {mask_port(each.window): "attention_mask" for each in config.layers}
        for rope in range(len(config.ropes)):
            self._names |= zip(rope_ports(rope), ("position_ids_cos", "position_ids_sin"), strict=True)
        for cache in model_caches(config):
            name = f"past_{cache.kind.removesuffix('s')}_{cache.layer}"
            self._names |= {cache.port("in"): f"{name}_in", cache.port("out"): f"{name}_out"}

    def input(self, port: Port, shape: tuple[int, ...], quantity: str, region: str) -> Tensor:
        if port == FIRST_TOKEN:
            self._gain = self._gain or self._first_token_gain(shape)
            return self._gain
        return super().input(replace(port, name=self._names.get(port, port.name)), shape, quantity, region)

    def _first_token_gain(self, shape: tuple[int, ...]) -> Tensor:
        """Genie feeds no table of ours, but RoPE's fastest sine is 0 at position 0.

        It is all but 0 at about one later position in 1,500 too. Those tokens are damped as well, which any may be.
        """
        sines = self.input(rope_ports(0)[1], (*shape[:3], self._ropes[0].dim // 2), "rope", ATTENTION)
        fastest = self.reshape(self.rows(self.transpose(sines, (0, 1, 3, 2)), 0, 1), shape)
        up, down = (self.unary("scale", fastest, _CLIPPED, factor=factor) for factor in (1000.0, -1000.0))
        least = self.constant(np.full((1, 1, 1, 1), FIRST_TOKEN_GAIN), fastest, _CLIPPED)
        gain = self.binary("maximum", self.binary("maximum", up, down, _CLIPPED), least, _CLIPPED)
        return self.convert(gain, RESIDUAL)

    def output(self, port: Port, tensor: Tensor) -> None:
        super().output(replace(port, name=self._names.get(port, port.name)), tensor)
