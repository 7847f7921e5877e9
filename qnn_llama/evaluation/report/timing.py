"""An estimate of a graph's time on the NPU. Nothing here is measured on a device; docs/figures.md has the method.

The compiler estimates time only for a few automotive and industrial chips. This formula is fitted to what it says
of our layers on one of them, QCS9100, and takes another chip's memory bandwidth in place of that one's.
"""

import math
from collections.abc import Sequence

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.manifest import calls_bytes
from qnn_llama.model.graph import Graph
from qnn_llama.model.plan import Call

QCS9100_GB_S = 45.3  # what the compiler assumes
_SECONDS_PER_SCORE = 0.086e-9  # an attention score's product, mask, softmax and weighted sum
_SECONDS_PER_OUTPUT = 0.31e-9  # a matrix's output, with the norms and activations around it
_FEWEST_ROWS = 16  # fewer take as long


def graph_seconds(graph: Graph, moved_bytes: float, bandwidth_gb_s: float) -> float:
    """Reading the weights overlaps with the matrices' arithmetic, and attention comes on top."""

    def elements(op: str) -> float:
        shapes = (node.outputs[0].shape for node in graph.nodes if node.op == op)  # [.., .., rows, columns]
        return sum(math.prod(shape) * max(1, _FEWEST_ROWS / shape[2]) for shape in shapes)

    matrices = math.hypot(moved_bytes / bandwidth_gb_s / 1e9, _SECONDS_PER_OUTPUT * elements("linear"))
    return matrices + _SECONDS_PER_SCORE * elements("softmax")


def assumed_bandwidth(chip: Chip) -> float:
    """Without a published figure: SM8650's for its generation and later ones, and QCS9100's for earlier ones."""
    return chip.bandwidth_gb_s or (60.0 if chip.hexagon >= 75 else QCS9100_GB_S)


def estimated_seconds(bundle: Bundle) -> dict[str, float]:
    """By the name of each step, with its head; and as "tile" for the image encoder, if there is one."""
    plan, layout, bandwidth = bundle.plan, bundle.layout, assumed_bandwidth(bundle.chip)
    graphs = layout.graphs_by_call(bundle.config)

    def seconds(calls: Sequence[Call]) -> float:
        return sum(graph_seconds(graphs[c], calls_bytes(bundle.binaries, [c]), bandwidth) for c in calls)

    steps = {step.name: seconds(plan.usual_calls(step)) for step in plan.steps}
    return steps | ({"tile": seconds(plan.encoder)} if plan.encoder else {})
