"""Memory traffic, which bounds the speed of decoding: the compiler's figures, and the least they could be."""

from collections.abc import Sequence
from dataclasses import dataclass

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Binary, find_graph
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.plan import Plan, Route
from qnn_llama.model.steps import StepShape
from qnn_llama.quantizers.recipes.recipe import cache_bytes, npu_weight_bytes


@dataclass(frozen=True)
class StepTraffic:
    """One whole step, summed over its shards and its head."""

    name: str
    width: int
    context: int
    ddr_read_bytes: int
    ddr_write_bytes: int
    spill_bytes: int
    floor_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.ddr_read_bytes + self.ddr_write_bytes


def step_traffic(bundle: Bundle, shape: StepShape) -> StepTraffic:
    plan, step = bundle.plan, bundle.plan.step(shape)
    made = bundle.manifest.quantization
    floor = npu_weight_bytes(bundle.config, made.matrices)
    floor += cache_bytes(plan, made.activations[CACHE], shape.context)
    moved = moved_by_step(plan, bundle.binaries, step)
    return StepTraffic(step.name, shape.width, shape.context, **moved, floor_bytes=floor)


def moved_by_step(plan: Plan, binaries: Sequence[Binary], step: Route) -> dict[str, int]:
    parts = [find_graph(binaries, call)[1].traffic for call in plan.usual_calls(step)]
    return {
        "ddr_read_bytes": sum(part.read_bytes for part in parts),
        "ddr_write_bytes": sum(part.write_bytes for part in parts),
        "spill_bytes": sum(part.spill_bytes for part in parts),
    }
