"""Fits a call's cost and two generations' speeds to some published figures, and gives the error on the others.

uv run scripts/fit_time.py

The figures are from ai-hub-models' perf.yaml files, PowerServe's README and ExecuTorch's pull request 20587. None
states all of its formats, so each is taken to have 4-bit layers, an 8-bit head and an 8-bit cache.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from qnn_llama.bundle.timing import SPEEDS, Speed, route_seconds, usual_seconds
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.layout import Layout, Stage, even_spans
from qnn_llama.model.steps import StepShape
from qnn_llama.pipeline.forecast import forecasts
from qnn_llama.quantizers.recipes.recipe import Recipe, matrix_shapes

# Vocabulary, hidden size, MLP size, heads, key heads, head size; layers; and the binaries that peers cut those into.
SHAPES = {
    "Qwen3-0.6B": (151_936, 1024, 3072, 16, 8, 128, 28, 1),
    "Llama-3.2-1B": (128_256, 2048, 8192, 32, 8, 64, 16, 1),
    "Llama-3.2-3B": (128_256, 3072, 8192, 24, 8, 128, 28, 2),
    "Qwen3-4B": (151_936, 2560, 9728, 32, 8, 128, 36, 3),
    "SmolLM2-135M": (49_152, 576, 1536, 9, 3, 64, 30, 1),
}


class Published(NamedTuple):
    model: str
    runtime: str
    hexagon: int
    context: int
    prefill: float | None  # tokens a second
    decode: float


# Qualcomm's Llamas on both chips, and the only model that is small enough to show what a call costs.
FITTED = (
    Published("Llama-3.2-1B", "GenieX", 79, 4096, 3216, 60.2),
    Published("Llama-3.2-1B", "GenieX", 81, 4096, 4604, 75.5),
    Published("Llama-3.2-3B", "Genie", 79, 4096, 1560, 28.0),
    Published("Llama-3.2-3B", "Genie", 81, 4096, 1855, 32.7),
    Published("SmolLM2-135M", "ExecuTorch", 79, 128, None, 254),
)
HELD_OUT = (
    Published("Qwen3-4B", "GenieX", 79, 4096, 1951, 24.9),
    Published("Qwen3-4B", "GenieX", 81, 4096, 2639, 28.8),
    Published("Llama-3.2-1B", "PowerServe", 75, 2048, 1877, 59.0),
    Published("Llama-3.2-1B", "PowerServe", 79, 2048, 1952, 59.0),
    # Qualcomm compiles this model at optimization level 0.
    Published("Qwen3-0.6B", "GenieX", 79, 512, 6252, 85.9),
    Published("Qwen3-0.6B", "GenieX", 79, 1024, 5230, 79.9),
    Published("Qwen3-0.6B", "GenieX", 79, 4096, 3129, 48.7),
)


def estimated_rates(figure: Published, speed: Speed) -> tuple[float, float]:
    """Prefill and decode, in tokens a second. Only a prompt's last chunk has a head, so prefill leaves it out."""
    *sizes, layers, shards = SHAPES[figure.model]
    config = ModelConfig("llama", *sizes, figure.context, 1e-5, (Rope(sizes[-1]),), (Layer(),) * layers)
    layout = Layout.whole(config, (StepShape(1, figure.context), StepShape(128, figure.context)))
    layout = replace(layout, shards=tuple(Stage("layers", *span) for span in even_spans(layers, shards)))
    recipe = Recipe(dict.fromkeys(matrix_shapes(config), "int4") | {"head": "int8"}, {"cache": "uint8"})
    stages, plan = {each.stage.name: each for each in forecasts(config, recipe, layout)}, layout.plan(config)
    seconds = route_seconds(config, layout, speed, lambda call, graph: stages[call.stage].moved_bytes(graph))
    decode, prefill = plan.steps
    return prefill.width / seconds[prefill.name], 1 / usual_seconds(plan, seconds, decode)


def errors(figure: Published, speeds: dict[int, Speed]) -> tuple[float, float]:
    prefill, decode = estimated_rates(figure, speeds[figure.hexagon])
    return prefill / figure.prefill - 1 if figure.prefill else 0.0, decode / figure.decode - 1


def speeds_with(numbers: np.ndarray) -> dict[int, Speed]:
    call, *fitted = np.exp(numbers).tolist()
    newer = {79: Speed(*fitted[:2], call), 81: Speed(*fitted[2:], call)}
    return {75: replace(SPEEDS[75], call_seconds=call)} | newer


def main() -> None:
    fit = least_squares(
        lambda numbers: np.log1p([errors(each, speeds_with(numbers)) for each in FITTED]).ravel(),
        np.log([1e-3, 60, 1, 60, 1]),
        ftol=1e-4,
    )
    print(speeds_with(fit.x))
    for title, figures in (("Fitted", FITTED), ("Held out", HELD_OUT)):
        print(f"{title}, with the speeds that timing.py has:")
        for each in figures:
            prefill, decode = errors(each, SPEEDS)
            name = f"{each.model}, {each.runtime}, v{each.hexagon}, context {each.context}"
            print(f"  {name}: decode {decode:+.0%}" + f", prefill {prefill:+.0%}" * bool(each.prefill))


if __name__ == "__main__":
    main()
