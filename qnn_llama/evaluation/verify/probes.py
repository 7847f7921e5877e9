"""Single steps that test compiled graphs. The keys, values and states that a step returns show every layer."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.layout import VERIFY_WIDTH, Layout
from qnn_llama.model.plan import Call, Plan
from qnn_llama.model.ports import KvCache, Port, State
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheEntries, Floats, Step, StepShape
from qnn_llama.runner.engines.host import Backend, Engine, Feed
from qnn_llama.runner.engines.policies import ShiftPointer, SmartMask

_FEWEST_CACHED = 12
MOST_PREFILLED = 4096  # a longer cache is filled by repeating these entries


@dataclass(frozen=True)
class Outputs:
    logits: Floats  # [rows, vocabulary]
    entries: CacheEntries  # of the step's own tokens, and the states after them


@dataclass(frozen=True)
class Probe:
    """A step, and the cache that it starts from."""

    step: Step
    past: CacheEntries  # may hold more than the step's view, as a cache does after an undo
    adapter: str | None = None

    def run(self, engine: Engine) -> Outputs:
        view, count = self.step.view, len(self.step.tokens)
        with closing(engine.open_cache(self.adapter)) as cache:
            cache.write(view, self.past)
            logits = cache.run(self.step)
            entries = cache.read(view.length + count)
        for name in (each.name for each in engine.plan.caches):
            own = entries[name][:, -count:]  # a ring may hold fewer than that
            entries[name] = np.pad(own, ((0, 0), (count - own.shape[1], 0), (0, 0)))
        return Outputs(logits, entries)

    def __str__(self) -> str:
        view = self.step.view
        adapter = f" and the adapter {self.adapter}" if self.adapter else ""
        return f"with {view.length} of {view.slots} cache slots filled{adapter}"


def short_probe(sim: Engine, shape: StepShape, ids: Sequence[int]) -> Probe:
    """The cache's first slots, and the logits of one row in the middle."""
    length = min(max(_FEWEST_CACHED, shape.width), shape.context - shape.width)
    view, rows = SmartMask().view(length, shape.context), ((shape.width - 1) // 2,)
    return Probe(Step(shape, view, _tokens(ids, length, shape.width), rows), prefilled(sim, ids, length))


def full_probe(
    sim: Engine, shape: StepShape, ids: Sequence[int], past: CacheEntries, adapter: str | None
) -> Probe:
    """A cache filled up to its last slot, and as many rows of logits as the step's own head takes."""
    length = shape.context - shape.width
    has_head = any(head.width == shape.width for head in sim.plan.heads)
    spread = np.linspace(0, shape.width - 1, shape.width if has_head else VERIFY_WIDTH)
    policy = SmartMask() if sim.plan.fixed_slots else ShiftPointer()
    view, rows = policy.view(length, shape.context), tuple(map(int, spread))
    step = Step(shape, view, _tokens(ids, length, shape.width), rows)
    return Probe(step, repeated(sim.plan, past, length), adapter)


def prefilled(sim: Engine, ids: Sequence[int], length: int) -> CacheEntries:
    length = min(length, MOST_PREFILLED)
    context = min(shape.context for shape in sim.plan.shapes if shape.context >= length)
    shape = max(shape for shape in sim.plan.shapes if shape.context == context)
    with closing(sim.open_cache()) as cache:
        for done in range(0, length, shape.width):
            tokens = _tokens(ids, done, min(shape.width, length - done))
            cache.run(Step(shape, SmartMask().view(done, context), tokens))
        return cache.read(length)


def repeated(plan: Plan, entries: CacheEntries, length: int) -> CacheEntries:
    """Each cache's entries, over and over."""
    return entries | {cache.name: _cycled(entries[cache.name], length) for cache in plan.caches}


def with_stale_entries(plan: Plan, probe: Probe) -> CacheEntries:
    """The probe's past, and more in every slot that it leaves free."""
    past, context = probe.past, probe.step.view.slots
    slots = {cache.name: cache.ring(context) or context for cache in plan.caches}
    return past | {name: _cycled(past[name], n) for name, n in slots.items() if n > probe.step.view.length}


def _cycled(values: Floats, length: int) -> Floats:
    return values[:, np.arange(length) % values.shape[1]]


def _tokens(ids: Sequence[int], first: int, count: int) -> tuple[int, ...]:
    return tuple(ids[position % len(ids)] for position in range(first, first + count))


def differences(
    plan: Plan, layout: Layout, ours: Outputs, theirs: Outputs, tokens: int | None = None
) -> Floats:
    """The largest difference in each of plan.kept and then in each part of the head, in standard deviations.

    With `tokens`, only the entries of that many count. States don't then, as they follow from all of the step's.
    """

    def compared(outputs: Outputs, kept: KvCache | State) -> Floats:
        values = outputs.entries[kept.name]
        return values[:, :tokens] if tokens is None or isinstance(kept, KvCache) else np.zeros(1, np.float32)

    pairs = [(compared(ours, kept), compared(theirs, kept)) for kept in plan.kept]
    pairs += [(ours.logits[:, p.start : p.stop], theirs.logits[:, p.start : p.stop]) for p in layout.heads]
    return np.array([np.abs(b - a).max() / max(a.std(), 1e-20) for a, b in pairs])


def with_one_graph_from(sim: Engine, engine: Engine, call: Call) -> Engine:
    """`sim`, except that `engine` runs this graph."""
    return replace(sim, backend=_Swapped(sim.backend, engine.backend, call, sim.backend.cache_encodings))


@dataclass
class _Swapped:
    usual: Backend
    other: Backend
    call: Call
    cache_encodings: dict[str, Encoding]

    def run(self, call: Call, feed: Feed) -> Mapping[Port, NDArray[Any]]:
        if call != self.call:
            return self.usual.run(call, feed)

        def encoding(port: Port) -> Encoding | None:
            return self.other.cache_encodings.get(str(port.source))

        outputs = self.other.run(call, lambda p: e.encode(feed(p)) if (e := encoding(p)) else feed(p))
        return {p: e.decode(value) if (e := encoding(p)) else value for p, value in outputs.items()}

    def close(self) -> None:
        """Both backends belong to other engines."""
