"""Cuts a model into the fewest stages that the chip, Google Play and the host can take.

On the device every graph costs memory and every call costs time, so a shard is never there for the compiler's speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.npu_memory import NPU_PROCESS_BYTES
from qnn_llama.bundle.pack import ASSET_PACK_BYTES
from qnn_llama.errors import UsageError
from qnn_llama.files import readable_size
from qnn_llama.memory import total_memory
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import VERIFY_WIDTH, Layout, Stage, even_spans, without_decode
from qnn_llama.pipeline.forecast import Forecast, forecasts
from qnn_llama.quantizers.recipes.methods import layer_working_bytes
from qnn_llama.quantizers.recipes.recipe import Recipe, cache_bytes

GRAPH_LIMIT_BYTES = 2e9  # as ExecuTorch's maintainers and users report it
PROCESS_BYTES = 1.2e9  # Python with torch, transformers and ExecuTorch
# What an export may take of a 16 GB host. A larger host gets no more, so that all of them give one bundle.
_EXPORT_BYTES = 13e9
_SYSTEM_BYTES = 2e9
_LEAST_COMPILER_BYTES = 2e9  # below this, shards would multiply and save the host little
_PROGRAMS_SHARE = 0.1  # of a binary, at most
_HEAD_ALIGNMENT = 64
# The HTP pads a head's logits to 32 rows, and spills them to memory if they don't fit the 8 MB on the chip.
_HEAD_IDS = 65_536


def plan_layout(
    config: ModelConfig, recipe: Recipe, whole: Layout, chips: Sequence[Chip], shards: int | None
) -> tuple[Layout, list[str]]:
    """`whole` in stages, and what the user should know of them. Free memory plays no part."""
    if shards is not None and not 1 <= shards <= (layers := len(config.layers)):
        raise UsageError(f"--shards can't be {shards}: the model has {layers} layers. Use 1 to {layers}.")
    host = total_memory()
    cutter = _Cutter(config, recipe, chips, shards, min(_EXPORT_BYTES, host - _SYSTEM_BYTES))
    layout, notes = cutter.cut(whole), []
    narrowest = min((shape.width for shape in without_decode(whole.shapes)), default=0)
    if 1 < narrowest <= VERIFY_WIDTH and not cutter.fits_npu(layout):
        wider = cutter.cut(replace(whole, shapes=without_decode(whole.shapes)))
        if cutter.fits_npu(wider):
            layout = wider
            notes.append(
                f"To fit the NPU's memory, single tokens run on the graphs of width {narrowest}, which take about "
                "as long, and have none of their own."
            )
    fewest = len(replace(cutter, export_bytes=_EXPORT_BYTES).cut(layout).shards)
    if fewest < len(layout.shards):
        notes.append(
            f"This host has {readable_size(host)} of memory, so the model gets {len(layout.shards)} shards. One with "
            f"16 GB would make {fewest}, which take less memory and time on the device. It can compile this bundle "
            "again, without quantizing."
        )
    return layout, notes


@dataclass(frozen=True)
class _Cutter:
    config: ModelConfig
    recipe: Recipe
    chips: Sequence[Chip]
    shards: int | None
    export_bytes: float

    def cut(self, layout: Layout) -> Layout:
        config, heads = self.config, -(-self.config.vocab_size // _HEAD_IDS)
        blocks = config.encoder.blocks if config.encoder else 0
        head_spans = [even_spans(config.vocab_size, n, _HEAD_ALIGNMENT) for n in range(heads, heads + 32)]
        head_cuts = [tuple(Stage("head", *span) for span in spans) for spans in head_spans]
        encoder_cuts = [
            tuple(Stage("encoder", *span) for span in even_spans(blocks, n)) for n in range(1, blocks + 1)
        ]
        return replace(
            layout,
            shards=self._shards(layout),
            heads=self._first_that_fits(layout, head_cuts) if layout.heads else (),
            encoders=self._first_that_fits(layout, encoder_cuts) if blocks else (),
        )

    def fits_npu(self, layout: Layout) -> bool:
        stages = forecasts(self.config, self.recipe, layout)
        return all(sum(each.npu_bytes(chip) for each in stages) <= NPU_PROCESS_BYTES for chip in self.chips)

    def _shards(self, layout: Layout) -> tuple[Stage, ...]:
        layers = len(self.config.layers)

        def cut(count: int) -> tuple[Stage, ...]:
            return tuple(Stage("layers", *span) for span in even_spans(layers, count))

        fewest = next((count for count in range(1, layers + 1) if self._loads(layout, cut(count))), None)
        if fewest is None:
            raise UsageError(
                "A single layer and its cache exceed a graph's 2 GB. Use a 4-bit --ptq or a shorter --context."
            )
        if self.shards is None:
            return self._first_that_fits(layout, [cut(count) for count in range(fewest, layers + 1)])
        if self.shards < fewest:
            raise UsageError(
                f"With --shards {self.shards}, a shard exceeds a graph's 2 GB. Use {fewest} or more, or leave it out."
            )
        return cut(self.shards)

    def _first_that_fits(self, layout: Layout, cuts: Sequence[tuple[Stage, ...]]) -> tuple[Stage, ...]:
        """Or else the finest."""
        # Quality is measured while the compiler runs.
        room = max(
            _LEAST_COMPILER_BYTES, self.export_bytes - PROCESS_BYTES - layer_working_bytes(self.config)
        )

        def fits(stage: Stage, chip: Chip) -> bool:
            made = Forecast(self.config, self.recipe, layout, stage)
            ships = made.copies(chip) * made.weight_bytes <= ASSET_PACK_BYTES * (1 - _PROGRAMS_SHARE)
            return ships and made.compiler_bytes(chip) <= room

        fitting = (cut for cut in cuts if all(fits(stage, chip) for stage in cut for chip in self.chips))
        return next((cut for cut in fitting if self._loads(layout, cut)), cuts[-1])

    def _loads(self, layout: Layout, stages: Sequence[Stage]) -> bool:
        plan, dtype, context = (
            layout.plan(self.config),
            self.recipe.activations[CACHE],
            layout.shapes[-1].context,
        )

        def graph_bytes(stage: Stage) -> int:
            cache = cache_bytes(plan, dtype, context, stage.span) if stage.kind == "layers" else 0
            return Forecast(self.config, self.recipe, layout, stage).weight_bytes + cache

        return all(graph_bytes(stage) <= GRAPH_LIMIT_BYTES for stage in stages)
