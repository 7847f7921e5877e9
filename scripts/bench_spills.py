"""What one layer spills and moves at long contexts, in the graphs that export would choose.

uv run scripts/bench_spills.py [SHAPE] [--soc SM7675] [--context 16384] [--cache-bits 16] [--prefill 128]

The weights are random, at 4 bits. The floor is those and the cache.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.weights import save_weights
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.layout import DEFAULT_PREFILL, Layout, step_shapes
from qnn_llama.model.quantized import Matrix, Range
from qnn_llama.pipeline.long_contexts import fit_attention
from qnn_llama.quantizers.calibration.encodings import choose_encodings
from qnn_llama.quantizers.recipes.recipe import Recipe, cache_bytes, matrix_shapes

# Hidden size, MLP size, heads, key heads and head size.
SHAPES = {
    "qwen3-1.7b": (2048, 6144, 16, 8, 128),
    "llama-3.2-1b": (2048, 8192, 32, 8, 64),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128),
    "granite-4.0-350m": (1024, 2048, 16, 4, 64),
}


def main(
    shape: Annotated[str, typer.Argument()] = "qwen3-1.7b",
    soc: str = "SM8650",
    context: int = 16384,
    cache_bits: int = 8,
    prefill: int | None = None,
) -> None:
    sizes, chip, random = SHAPES[shape], find_chip(soc), np.random.default_rng(0)
    config = ModelConfig("llama", 64, *sizes, context, 1e-5, (Rope(sizes[-1]),), (Layer(),))
    layout = Layout.whole(config, step_shapes((context,), prefill or DEFAULT_PREFILL))
    tensors = [t for stage in layout.stages for g in layout.graphs(config, stage) for t in g.tensors()]
    activations = {tensor.region: "uint16" for tensor in tensors} | {"cache": f"uint{cache_bits}"}
    recipe = Recipe(dict.fromkeys(matrix_shapes(config), "int4"), activations)
    layout = fit_attention(config, recipe, layout, [chip], chooses_widths=prefill is None)
    ranges = {tensor.quantity: Range((-4, 4), (-4, 4)) for tensor in tensors}
    encodings = layout.with_gates(choose_encodings(config, ranges, activations))
    weights = {
        name: Matrix(random.integers(-7, 8, size, np.int8), np.full(size[0], 1e-3, np.float32), 4)
        if len(size) == 2
        else np.ones(size, np.float32)
        for name, size in config.layer_shapes(0).items()
    }
    floor = config.layer_weights(0) / 2 + cache_bytes(layout.plan(config), activations["cache"], context)
    with tempfile.TemporaryDirectory() as folder:
        save_weights(file := Path(folder, "weights"), weights)
        graphs = layout.graphs(config, layout.shards[0], heads_apart=True)
        job = CompileJob(graphs, encodings, [file], chip, share_weights=True)
        for graph in compile_binary(job, Path(folder, "binary"))[0]:
            moved, spilled = graph.traffic.read_bytes + graph.traffic.write_bytes, graph.traffic.spill_bytes
            print(
                f"{shape} {soc} {graph.name}: spills {spilled / 1e6:.1f} MB, moves {moved / floor:.2f} floors"
            )


if __name__ == "__main__":
    typer.run(main)
