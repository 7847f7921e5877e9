"""Checks every graph of an engine against `sim` and against itself, and names the one at fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.evaluation.quality.metrics import kl_divergence
from qnn_llama.evaluation.verify import probes
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.evaluation.verify.probes import Outputs, Probe
from qnn_llama.model.layout import Layout
from qnn_llama.model.plan import Call
from qnn_llama.model.steps import Floats, StepShape
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.host import Engine

Wrong = NDArray[np.bool_]  # for each cache and state, and then for each part of the head

# Two correct implementations round differently, and how far that carries depends on the model, the scheme and
# the tokens. So it is measured: sim runs again with a little noise on its input, and a graph may differ from
# sim by a few times as much as that run does.
_INPUT_NOISE = 0.01
_NOISE_MULTIPLE = 4
_LEAST_LIMIT = 0.05


class EngineCheck:
    def __init__(self, sim: Engine, engine: Engine, layout: Layout, ids: Sequence[int]) -> None:
        self._sim, self._engine, self._layout, self._ids, self._plan = sim, engine, layout, ids, sim.plan
        # Both checks read these, and a call of the emulator can take minutes.
        self._short = cache(self._run_short)

    def causality(self, progress: Progress) -> Check:
        """Neither later tokens nor what lies in masked cache slots may change a single bit of an earlier row."""
        name, shapes = self._engine.name, self._plan.shapes
        advance = progress.stage(f"Checking causality on {name}", len(shapes))
        for shape in shapes:
            if failure := self._leak(shape):
                return failure
            advance()
        detail = f"on {name}, masked positions change nothing in {len(shapes)} sizes of step"
        return Check("causality", "passed", detail)

    def agreement(self, allowed_kl: float, adapter: str | None, progress: Progress) -> Check:
        """Every graph gets the same inputs on both engines: a nearly empty cache, then a full one with `adapter`."""
        name, plan = self._engine.name, self._plan
        advance = progress.stage(f"Comparing {name} with sim", 2 * len(plan.shapes))
        divergences: list[tuple[torch.Tensor, StepShape]] = []
        for probe, actual in self._all_probes(adapter):
            expected = probe.run(self._sim)
            if failure := self._disagreement(probe, expected, actual):
                return failure
            kl = kl_divergence(torch.from_numpy(expected.logits), torch.from_numpy(actual.logits))
            divergences.append((kl, probe.step.shape))
            advance()
        mean = float(torch.cat([kl for kl, _ in divergences]).mean())
        count = sum(len(route.calls) for route in plan.steps + plan.heads)
        detail = f"KL {mean:.5f} from sim over {count} graphs (limit {allowed_kl:.4f})"
        detail += f", also with the adapter {adapter}" if adapter else ""
        if mean <= allowed_kl:
            return Check(name, "passed", detail)
        worst = plan.step(max(divergences, key=lambda pair: float(pair[0].mean()))[1])
        return Check(name, "failed", f"{detail}, most of all in {worst.name}", "last layer or head")

    def _run_short(self, shape: StepShape) -> tuple[Probe, Outputs]:
        probe = probes.short_probe(self._sim, shape, self._ids)
        return probe, probe.run(self._engine)

    def _all_probes(self, adapter: str | None) -> Iterator[tuple[Probe, Outputs]]:
        yield from map(self._short, self._plan.shapes)
        past = probes.prefilled(self._sim, self._ids, self._plan.shapes[-1].context - 1)
        for shape in self._plan.shapes:
            probe = probes.full_probe(self._sim, shape, self._ids, past, adapter)
            yield probe, probe.run(self._engine)

    def _leak(self, shape: StepShape) -> Check | None:
        probe, plain = self._short(shape)
        tokens, kept = probe.step.tokens, probe.step.rows[0] + 1
        altered = (*tokens[:kept], *((token + 1) % self._plan.vocabulary for token in tokens[kept:]))
        disturbed = Probe(replace(probe.step, tokens=altered), probes.with_stale_entries(self._plan, probe))

        def changed(engine: Engine, before: Outputs) -> Wrong:
            return probes.differences(self._plan, self._layout, before, disturbed.run(engine), kept) > 0

        if not (wrong := changed(self._engine, plain)).any():
            return None
        location, graphs = self._locate(probe, wrong, lambda engine: changed(engine, probe.run(engine)))
        detail = f"on {self._engine.name}, {' or '.join(graphs)} lets masked positions change earlier ones"
        return Check("causality", "failed", detail, location, "mask", graphs)

    def _disagreement(self, probe: Probe, expected: Outputs, actual: Outputs) -> Check | None:
        rows = self._sim.embed(probe.step.tokens)
        noise = np.random.default_rng(0).normal(size=rows.shape) * _INPUT_NOISE * rows.std(1, keepdims=True)
        noisy = replace(probe, step=replace(probe.step, embeddings=(rows + noise).astype(np.float32)))

        def errors(outputs: Outputs) -> Floats:
            return probes.differences(self._plan, self._layout, expected, outputs)

        limits = _LEAST_LIMIT + _NOISE_MULTIPLE * errors(noisy.run(self._sim))
        found = errors(actual)
        if not (wrong := ~(found <= limits)).any():  # NaN is wrong too
            return None
        location, graphs = self._locate(probe, wrong, lambda engine: ~(errors(probe.run(engine)) <= limits))
        first, kept = int(wrong.argmax()), self._plan.kept
        what = f"the {kept[first].kind} of layer {kept[first].layer}" if first < len(kept) else "the logits"
        detail = (
            f"{' or '.join(graphs)} differs from sim {probe}: {what} are off by up to {found[first]:.2f} "
            f"standard deviations (limit {limits[first]:.2f})"
        )
        return Check(self._engine.name, "failed", detail, location, None, graphs)

    def _locate(
        self, probe: Probe, wrong: Wrong, check: Callable[[Engine], Wrong]
    ) -> tuple[str, tuple[str, ...]]:
        """The layer or head, and the graphs, that can explain the first wrong output."""
        plan, kept, first = self._plan, self._plan.kept, int(wrong.argmax())
        parts = wrong[len(kept) :]
        heads: list[Call] = []
        if first < len(kept):
            # Keys and values are a layer's first step, so damage before them shows in the next layer's.
            layers = [max(0, kept[first].layer - 1), kept[first].layer]
        else:
            (head,) = plan.heads_for(len(probe.step.rows))
            heads = [call for call, is_wrong in zip(head.calls, parts, strict=True) if is_wrong]
            layers = list(range(kept[-1].layer, self._layout.shards[-1].stop))  # the last may keep nothing
        shards = zip(self._layout.shards, plan.step(probe.step.shape).calls, strict=True)
        suspects = [call for shard, call in shards if any(layer in shard.span for layer in layers)] + heads
        if len(suspects) > 1 and isinstance(engine := self._engine, Engine):
            alone = {call: probes.with_one_graph_from(self._sim, engine, call) for call in suspects}
            suspects = [call for call in suspects if check(alone[call]).any()] or suspects
        elif len(heads) == 1 and len(parts) > 1:  # a wrong hidden state would spoil every part
            suspects = heads
        in_head = [call in heads for call in suspects]
        location = "head" if all(in_head) else "last layer or head" if any(in_head) else f"layer {layers[0]}"
        names = (c.graph if c.graph.startswith(c.stage) else f"{c.stage}/{c.graph}" for c in suspects)
        return location, tuple(names)
