"""Compiles one shard of random weights, and prints the compiler's peak memory and the sizes beside their forecasts.

uv run scripts/bench_compiler.py llama-3.2-3b --layers 2 --ptq 16a4w_block --contexts 4096
uv run scripts/bench_compiler.py llama-3.2-1b --layers 1 --unshared
"""

import argparse
import re
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from bench_time import SHAPES

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.weights import save_weights
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.htp.worker import Worker
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.layout import Layout, step_shapes
from qnn_llama.model.quantized import Matrix, Range, Weight
from qnn_llama.pipeline.forecast import Forecast
from qnn_llama.pipeline.support import fit_to_chip
from qnn_llama.quantizers.calibration.encodings import choose_encodings
from qnn_llama.quantizers.recipes.recipe import bits_of, block_of, resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme

RANDOM = np.random.default_rng(0)


def random_weight(shape: tuple[int, ...], format: str | None) -> Weight:
    """No two are equal, or the compiler would keep one for both."""
    if format is None:
        return np.ones(shape, np.float32)
    bits, block, scales = bits_of(format), block_of(format), RANDOM.uniform(1e-4, 2e-4, shape[0])
    if format == "float16":
        return Matrix(
            RANDOM.random(shape, np.float32).astype(np.float16), np.ones(shape[0], np.float32), bits
        )
    top = 2 ** (bits - 1) - 1
    codes = RANDOM.integers(-top, top + 1, shape, np.int16 if bits == 16 else np.int8)
    blocks = RANDOM.integers(1, 17, (shape[0], shape[1] // block), np.uint8) if block else None
    return Matrix(codes, scales.astype(np.float32), bits, blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--ptq", default="16a8w")
    parser.add_argument("--contexts", nargs="+", type=int, default=[1024])
    parser.add_argument(
        "--unshared", action="store_true", help="for SM8450, whose graphs can't share weights"
    )
    options = parser.parse_args()
    sizes, chip = SHAPES[options.shape], find_chip("SM8450" if options.unshared else "SM8650")
    config = ModelConfig("llama", 64, *sizes, 131_072, 1e-5, (Rope(sizes[-1]),), (Layer(),) * options.layers)
    recipe = fit_to_chip(config, resolve(config, [find_scheme(options.ptq)]), chip, None)
    layout = Layout.whole(config, step_shapes(tuple(options.contexts), 128))
    graphs = layout.graphs(config, layout.shards[0], heads_apart=True)
    tensors = (t for stage in layout.stages for t in layout.graphs(config, stage)[0].tensors())
    ranges = {tensor.quantity: Range((-8, 8), (-8, 8)) for tensor in tensors}
    encodings = choose_encodings(config, ranges, recipe.activations)
    with tempfile.TemporaryDirectory() as folder, closing(Worker()) as worker:
        files = [Path(folder, f"{index}.safetensors") for index in range(options.layers)]
        for index, file in enumerate(files):
            shapes = config.layer_shapes(index).items()
            save_weights(file, {n: random_weight(s, recipe.matrices.get(n[:-7])) for n, s in shapes})
        binary = Path(folder, "shard.bin")
        job = CompileJob(graphs, encodings, files, chip, share_weights=True)
        _, seconds, spill, counted = compile_binary(job, binary, worker)
        peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[0])
        size = binary.stat().st_size
    forecast = Forecast(config, recipe, layout, layout.shards[0])
    print(f"{seconds:.0f} s in the compiler, and a spill buffer of {spill / 1e6:.1f} MB")
    for name, found, expected in (
        ("The compiler's peak", peak, forecast.compiler_bytes(chip)),
        ("The binary", size, forecast.file_bytes(chip)),
        ("QNN's count", counted, forecast.npu_bytes(chip)),
    ):
        print(f"{name}: {found / 1e6:.1f} MB, forecast {expected / found - 1:+.1%}")


if __name__ == "__main__":
    main()
