"""What the compiler will make of a stage, from the config alone. scripts/bench_compiler.py measures how near it is.

Whether a graph spills can't be foreseen: that turns on the order in which the compiler happens to run its ops.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from qnn_llama.bundle.chips import CPU, Chip
from qnn_llama.bundle.npu_memory import GraphSizes, counted_bytes, own_constant_bytes, ports_bytes
from qnn_llama.cpu.products import loaded_bytes
from qnn_llama.cpu.stages import dynamic_graph
from qnn_llama.evaluation.report.footprint import HELD_ROLES
from qnn_llama.htp.compiler import shares_weights
from qnn_llama.htp.cost import compiler_bytes, stage_weights
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph, Tensor
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.quantized import Format
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of, block_of, by_width, matrix_bytes
from qnn_llama.quantizers.rounding.encoder import encoder_format

_CHANNEL_BYTES = 12  # that a binary holds for each output channel, beyond its scale
_GRAPH_FILE_BYTES = 38e3
# A graph's program grows with the tiles that its matrices and its attention are cut into.
_PROGRAM_BYTES = 40e3
_PROGRAM_BYTES_PER_WEIGHT = 5.2e-3
_PROGRAM_BYTES_PER_HEAD = 2e3
_PROGRAM_BYTES_PER_ATTENDED = 0.034
_ROWS_PER_PROGRAM = 300  # so many rows double it
_STORED_SHARE = 0.35  # of a program. The rest is made as the binary loads


@dataclass(frozen=True)
class Forecast:
    config: ModelConfig
    recipe: Recipe
    layout: Layout
    stage: Stage

    @cached_property
    def weight_bytes(self) -> int:
        """Of one copy, as a binary holds them."""
        if self.stage.kind == "encoder":
            return stage_weights(self.config, self.stage) * bits_of(encoder_format(self.recipe)) // 8
        return sum(
            matrix_bytes(shape, format) + shape[0] * _CHANNEL_BYTES for shape, format in self._matrices
        )

    @property
    def _matrices(self) -> list[tuple[tuple[int, int], Format]]:
        config, stage, formats = self.config, self.stage, self.recipe.matrices
        if stage.kind == "encoder":
            return [((1, stage_weights(config, stage)), encoder_format(self.recipe))]
        if stage.kind == "head":
            return [((len(stage.span), config.hidden_size), formats["head"])]
        return [
            (shape, formats[f"layers.{index}.{matrix}"])
            for index in stage.span
            for matrix, shape in config.projection_shapes(index).items()
        ]

    def device_bytes(self, chip: Chip) -> int:
        """Once it is loaded, with one full conversation."""
        if chip != CPU:
            return self.file_bytes(chip) + self.held_bytes()
        graph = dynamic_graph(self.config, self.layout, self.stage)
        held = sum(
            4 * math.prod(each.shape) for each in graph.inputs if graph.ports[each.name].role in HELD_ROLES
        )
        parts = (part for matrix in self._matrices for part in by_width(*matrix))
        return held + sum(loaded_bytes(math.prod(shape), bits_of(f), block_of(f)) for shape, f in parts)

    def copies(self, chip: Chip) -> int:
        return 1 if chip == CPU or shares_weights(chip) else self.layout.graph_count(self.stage)

    def compiler_bytes(self, chip: Chip) -> float:
        if chip == CPU:
            return 0
        shared = shares_weights(chip)
        return compiler_bytes(self.config, self.layout, self.stage, self.weight_bytes, shared=shared)

    @cached_property
    def graphs(self) -> list[Graph]:
        return self.layout.graphs(self.config, self.stage)

    def file_bytes(self, chip: Chip) -> int:
        if chip == CPU:
            return sum(
                matrix_bytes(shape, format.replace("int2", "int4")) for shape, format in self._matrices
            )
        programs = sum(_GRAPH_FILE_BYTES + _STORED_SHARE * self._program_bytes(g) for g in self.graphs)
        return self.copies(chip) * self.weight_bytes + int(programs)

    def npu_bytes(self, chip: Chip) -> int:
        if chip == CPU:
            return 0
        shares = shares_weights(chip) and len(self.graphs) > 1
        constants = own_constant_bytes(self.stage, len({shape.context for shape in self.layout.shapes}))
        own, shared = (constants, self.weight_bytes) if shares else (self.weight_bytes, 0)
        sizes = [GraphSizes(own, shared, self._program_bytes(g), self._ports_bytes(g)) for g in self.graphs]
        return counted_bytes(chip, sizes)

    def held_bytes(self, roles: Iterable[str] = HELD_ROLES) -> int:
        """Of the inputs that a runtime keeps between calls, in the longest context."""
        graph = self.graphs[-1]
        return sum(self._tensor_bytes(each) for each in graph.inputs if graph.ports[each.name].role in roles)

    def moved_bytes(self, graph: Graph) -> int:
        return self.weight_bytes + self._ports_bytes(graph)

    def _ports_bytes(self, graph: Graph) -> int:
        return ports_bytes(map(self._tensor_bytes, [*graph.inputs, *graph.outputs.values()]))

    def _tensor_bytes(self, tensor: Tensor) -> int:
        return math.prod(tensor.shape) * (1 if self.recipe.activations.get(tensor.region) == "uint8" else 2)

    def _program_bytes(self, graph: Graph) -> int:
        scores = [node.outputs[0].shape for node in graph.nodes if node.op == "softmax"]
        per_slot = _PROGRAM_BYTES_PER_ATTENDED * self.config.head_dim
        attention = sum(s[0] * s[1] * (_PROGRAM_BYTES_PER_HEAD + per_slot * s[3]) for s in scores)
        matrices = _PROGRAM_BYTES_PER_WEIGHT * stage_weights(self.config, self.stage)
        rows = graph.inputs[0].shape[2]
        return int(_PROGRAM_BYTES + (matrices + attention) * (1 + rows / _ROWS_PER_PROGRAM))


def forecasts(config: ModelConfig, recipe: Recipe, layout: Layout) -> list[Forecast]:
    return [Forecast(config, recipe, layout, stage) for stage in layout.stages]
