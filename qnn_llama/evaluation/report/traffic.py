"""Memory traffic, which bounds the speed of decoding: the compiler's figures, and the least they could be."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Binary, find_graph
from qnn_llama.files import readable_size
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
    plan, made = bundle.plan, bundle.manifest.quantization
    floor = npu_weight_bytes(bundle.config, made.matrices)
    floor += cache_bytes(plan, made.activations[CACHE], shape.context)
    return StepTraffic(**step_facts(plan, bundle.binaries, plan.step(shape)), floor_bytes=floor)


def spill_warning(steps: Sequence[StepTraffic], pools: bool) -> str | None:
    """About the step that spills most, if that adds half again to what it must move. A spill is written and read."""
    worst = max(steps, key=lambda step: step.spill_bytes / step.floor_bytes)
    if 2 * worst.spill_bytes < worst.floor_bytes / 2:
        return None
    remedy = "Use a shorter --context"
    if not pools:
        remedy += (
            " or a narrower --prefill" * (worst.width > 32) + ", or add a context for short conversations"
        )
    return (
        f"Warning: {worst.name} doesn't fit the NPU's own memory. It spills {readable_size(worst.spill_bytes)}, and "
        f"moves {worst.total_bytes / worst.floor_bytes:.1f} times its weights and cache, which takes time. {remedy}."
    )


def step_facts(plan: Plan, binaries: Sequence[Binary], step: Route) -> dict[str, Any]:
    """StepTraffic's fields but the floor, which a pack can't tell."""
    parts = [find_graph(binaries, call)[1].traffic for call in plan.usual_calls(step)]
    return {
        "name": step.name,
        "width": step.width,
        "context": step.context,
        "ddr_read_bytes": sum(part.read_bytes for part in parts),
        "ddr_write_bytes": sum(part.write_bytes for part in parts),
        "spill_bytes": sum(part.spill_bytes for part in parts),
    }
