"""An estimate of time on the NPU. Nothing here is measured on a device; docs/figures.md has the method and its error.

The formula's shape is fitted to the compiler's own estimates for QCS9100 (scripts/bench_time.py). A call's cost and the
newer generations' speeds are fitted to figures that others published (scripts/fit_time.py).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from qnn_llama.bundle.chips import Chip
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph
from qnn_llama.model.layout import Layout
from qnn_llama.model.plan import Call, Plan, Route

TILE = "tile"  # names the image encoder's calls
_SECONDS_PER_SCORE = 0.086e-9  # an attention score's product, mask, softmax and weighted sum
_SECONDS_PER_OUTPUT = 0.31e-9  # a matrix's output, with the norms and activations around it
_FEWEST_ROWS = 16  # fewer take as long
# The native runtime's own work, as scripts/bench_native.py measures it on an x86 core.
_HOST_SECONDS_PER_STEP, _HOST_SECONDS_PER_LOGIT = 0.13e-3, 0.4e-9


@dataclass(frozen=True)
class Speed:
    bandwidth_gb_s: float
    arithmetic: float = 1.0  # against QCS9100's
    call_seconds: float = 0.0

    def graph_seconds(self, graph: Graph, moved_bytes: float) -> float:
        """Reading the weights overlaps with the matrices' arithmetic, and attention comes on top."""

        def elements(op: str) -> float:
            shapes = (
                node.outputs[0].shape for node in graph.nodes if node.op == op
            )  # [.., .., rows, columns]
            return sum(math.prod(s) * max(1, _FEWEST_ROWS / s[2]) for s in shapes) / self.arithmetic

        reading = moved_bytes / self.bandwidth_gb_s / 1e9
        matrices = math.hypot(reading, _SECONDS_PER_OUTPUT * elements("linear"))
        return self.call_seconds + matrices + _SECONDS_PER_SCORE * elements("softmax")


_CALL_SECONDS = 1.04e-3
# By the first Hexagon version that has it. v73's is the compiler's own, and v75's bandwidth is from arXiv 2509.23324.
SPEEDS = {
    0: Speed(45.3, 1.0, _CALL_SECONDS),
    75: Speed(60.0, 1.0, _CALL_SECONDS),
    79: Speed(72.8, 0.96, _CALL_SECONDS),
    81: Speed(87.4, 1.30, _CALL_SECONDS),
}


def speed_of(chip: Chip) -> Speed:
    return SPEEDS[max(version for version in SPEEDS if version <= chip.hexagon)]


def route_seconds(
    config: ModelConfig, layout: Layout, speed: Speed, moved_bytes: Callable[[Call, Graph], float]
) -> dict[str, float]:
    """By the name of each step's layers and of each head, with the host's work; and TILE for an image encoder."""
    plan, graphs = layout.plan(config), layout.graphs_by_call(config)

    def on_npu(calls: tuple[Call, ...]) -> float:
        return sum(speed.graph_seconds(graphs[call], moved_bytes(call, graphs[call])) for call in calls)

    seconds = {step.name: on_npu(step.calls) + _HOST_SECONDS_PER_STEP for step in plan.steps}
    for head in plan.heads:
        seconds[head.name] = on_npu(head.calls) + _HOST_SECONDS_PER_LOGIT * head.width * plan.vocabulary
    return seconds | ({TILE: on_npu(plan.encoder)} if plan.encoder else {})


def usual_seconds(plan: Plan, seconds: Mapping[str, float], step: Route) -> float:
    """With its head."""
    return sum(seconds[route.name] for route in plan.usual_routes(step))
