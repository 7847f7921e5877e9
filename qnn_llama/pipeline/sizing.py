"""Cuts a model into stages that the chip and the host can take, and says beforehand what the export needs."""

import shutil
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import psutil

from qnn_llama.bundle.chips import Chip
from qnn_llama.errors import UsageError
from qnn_llama.files import readable_size
from qnn_llama.htp.compiler import shares_weights
from qnn_llama.htp.cost import compiler_bytes, stage_weights
from qnn_llama.htp.stages import background_compilers, parallel_compilers
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import Layout, Shapes, Stage, even_spans
from qnn_llama.quantizers.recipes.methods import Methods, layer_working_bytes
from qnn_llama.quantizers.recipes.recipe import (
    Recipe,
    bits_of,
    cache_bytes,
    matrix_bytes,
    matrix_shapes,
    npu_weight_bytes,
)
from qnn_llama.quantizers.rounding.encoder import encoder_format

# Both as ExecuTorch's maintainers and users report them.
GRAPH_LIMIT_BYTES = 2e9
NPU_PROCESS_BYTES = 3.5e9
# Larger shards compile no faster, and two of this size leave room for the rest in 8 GB.
# It is fixed, and not what is free at the time, so that one command always gives one bundle.
_SHARD_COMPILER_BYTES = 2.65e9
_PROCESS_BYTES = 1.2e9  # Python with torch, transformers and ExecuTorch
_HEAD_ALIGNMENT = 64
# The HTP pads a head's logits to 32 rows, and spills them to memory if they don't fit the 8 MB on the chip.
_HEAD_IDS = 65_536


@dataclass(frozen=True)
class Needs:
    host_bytes: float
    disk_bytes: float
    device_bytes: float

    def __str__(self) -> str:
        host, disk, device = map(readable_size, astuple(self))
        return f"about {host} of memory and {disk} of disk here, and {device} of memory on the device"


def plan_layout(
    config: ModelConfig, recipe: Recipe, shapes: Shapes, shards: int | None, adapter_rank: int = 0
) -> Layout:
    layers, layout = len(config.layers), replace(Layout.whole(config, shapes), adapter_rank=adapter_rank)
    if shards is not None and not 1 <= shards <= layers:
        raise UsageError(f"--shards can't be {shards}: the model has {layers} layers. Use 1 to {layers}.")

    def cut(count: int) -> tuple[Stage, ...]:
        return tuple(Stage("layers", *span) for span in even_spans(layers, count))

    def loads(stages: tuple[Stage, ...]) -> bool:
        return all(_stage_bytes(config, recipe, layout, stage) <= GRAPH_LIMIT_BYTES for stage in stages)

    def compiles(stages: tuple[Stage, ...]) -> bool:
        return all(compiler_bytes(config, layout, stage) <= _SHARD_COMPILER_BYTES for stage in stages)

    fewest = next((count for count in range(1, layers + 1) if loads(cut(count))), None)
    if fewest is None:
        raise UsageError(
            "A single layer and its cache exceed a graph's 2 GB. Use a 4-bit --ptq or a shorter --context."
        )
    if shards is not None and shards < fewest:
        raise UsageError(
            f"With --shards {shards}, a shard exceeds a graph's 2 GB. Use {fewest} or more, or leave it out."
        )
    count = shards or next((n for n in range(fewest, layers) if loads(cut(n)) and compiles(cut(n))), layers)
    fewest = -(-config.vocab_size // _HEAD_IDS)
    for parts in range(fewest, fewest + 32):
        heads = tuple(Stage("head", *span) for span in even_spans(config.vocab_size, parts, _HEAD_ALIGNMENT))
        if loads(heads) and compiles(heads):
            break
    blocks = config.encoder.blocks if config.encoder else 0
    cuts = (tuple(Stage("encoder", *span) for span in even_spans(blocks, n)) for n in range(1, blocks + 1))
    encoders = next((stages for stages in cuts if compiles(stages) or len(stages) == blocks), ())
    return replace(layout, shards=cut(count), heads=heads, encoders=encoders)


def estimate_needs(
    config: ModelConfig, recipe: Recipe, layout: Layout, chips: Sequence[Chip], methods: Methods | None
) -> Needs:
    """`methods` is None if the quantized weights exist already."""
    weights = npu_weight_bytes(config, recipe.matrices)
    embedding = matrix_bytes(matrix_shapes(config)["embedding"], recipe.matrices["embedding"])
    compilers = sorted((compiler_bytes(config, layout, stage) for stage in layout.stages), reverse=True)
    working, scratch = (methods.memory_bytes(config), methods.scratch_bytes(config)) if methods else (0, 0)
    compiling = sum(compilers[: parallel_compilers(config, layout)])
    # Quality is measured while the first compilers run.
    measuring = sum(compilers[: background_compilers(config, layout)]) + layer_working_bytes(config)
    copies = [1 if shares_weights(chip) else len(layout.shapes) for chip in chips]
    stages = sum(_stage_bytes(config, recipe, layout, stage) for stage in layout.stages)
    encoder = sum(_stage_bytes(config, recipe, layout, stage) for stage in layout.encoders)
    return Needs(
        _PROCESS_BYTES + max(working, compiling, measuring if methods else 0),
        # The weights as they are, and in each binary.
        embedding + (1 + 1.1 * sum(copies)) * weights + (1 + 1.1 * len(chips)) * encoder + scratch,
        embedding + stages + (max(copies) - 1) * weights,
    )


def check_needs(needs: Needs, output: Path, already_written: int) -> str | None:
    """Refuses what can't work, and returns a warning about what may not."""
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    available += psutil.swap_memory().free
    if needs.host_bytes > available:
        raise UsageError(
            f"This export needs {needs}, and {readable_size(available)} of memory is free. "
            "Close other programs, or use more --shards, a shorter --context or --effort fast."
        )
    free = shutil.disk_usage(next(folder for folder in output.parents if folder.exists())).free
    if needs.disk_bytes > free + already_written:
        raise UsageError(
            f"This export needs {needs}, and the disk of {output} has {readable_size(free)} free. "
            "Make room, or choose another disk with -o."
        )
    if needs.device_bytes > NPU_PROCESS_BYTES:
        return (
            "One process on the NPU is reported to map about 3.5 GB at most. If loading fails with "
            "error 1002, use a 4-bit --ptq, --cache-bits 8 or a shorter --context."
        )
    return None


def _stage_bytes(config: ModelConfig, recipe: Recipe, layout: Layout, stage: Stage) -> int:
    if stage.kind == "encoder":
        return stage_weights(config, stage) * bits_of(encoder_format(recipe)) // 8
    if stage.kind == "head":
        return matrix_bytes((len(stage.span), config.hidden_size), recipe.matrices["head"])
    weights = sum(
        matrix_bytes(shape, recipe.matrices[f"layers.{index}.{matrix}"])
        for index in stage.span
        for matrix, shape in config.projection_shapes(index).items()
    )
    context = max(shape.context for shape in layout.shapes)
    return weights + cache_bytes(layout.plan(config), recipe.activations[CACHE], context, stage.span)
