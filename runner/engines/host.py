"""An engine applies steps to caches that it holds. It follows a plan and the ports' roles, and knows no model.

tests/runner/engines/test_contract.py holds it to transformers on every backend.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.adapters import AdapterCodes, Adapters, tensors_checksum
from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import Binary, cache_encodings
from qnn_llama.errors import EngineError, UsageError
from qnn_llama.model.plan import Call, Plan
from qnn_llama.model.ports import Port
from qnn_llama.model.positions import LONG, ancestry, attention_mask
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheEntries, CacheView, Floats, Step
from qnn_llama.runner.engines.buffers import Allocate, CacheBuffer
from qnn_llama.runner.engines.prefixes import Prefixes
from qnn_llama.runner.engines.states import Held, States

Feed = Callable[[Port], NDArray[Any]]


class Backend(Protocol):
    # By cache or state. One that has an encoding is fed and returned as codes, as adapters are.
    # Other ports have real numbers.
    cache_encodings: dict[str, Encoding]

    def run(self, call: Call, feed: Feed) -> Mapping[Port, NDArray[Any]]:
        """Run one graph, on what `feed` gives for each of its inputs."""

    def close(self) -> None: ...


@dataclass
class Engine:
    name: str
    plan: Plan
    fingerprint: str  # equal for engines whose caches are interchangeable: the same weights and encodings
    backend: Backend
    embed: Callable[[Sequence[int]], Floats]  # a fresh copy of the tokens' rows, [len(tokens), columns]
    tables: Mapping[str, Floats]
    binaries: Sequence[Binary] = ()  # whose traffic a step reports
    adapter_files: Adapters | None = None
    settings: str = ""  # a hash of whatever else shapes the cache, and may be edited: a float engine's config
    timed_on_device: bool = False
    estimated_seconds: Mapping[str, float] = field(default_factory=dict)  # on the chip, by route
    allocate: Allocate = np.zeros  # for caches: zeroed memory that the backend reads in place
    stored: Mapping[str, Encoding] = field(
        default_factory=dict
    )  # of the caches and states, once they are saved

    def __post_init__(self) -> None:
        self.lock = threading.Lock()  # a backend has one set of scratch buffers, or one worker process
        self.adapters = self.adapter_files.checksums() if self.adapter_files else {}
        self.prefixes = Prefixes()
        self._loaded: dict[str, AdapterCodes] = {}

    def open_cache(self, adapter: str | None = None) -> "Cache":
        """An empty cache, independent of all others. Several threads may each use their own."""
        if adapter is not None and adapter not in self.adapters:
            if self.name == "float":
                raise UsageError("The float engine swaps no adapters. Load the adapter's own folder on it.")
            remedy = f"Choose from {', '.join(self.adapters)}, or add" if self.adapters else "Add"
            raise UsageError(f"The model has no adapter {adapter!r}. {remedy} it with `qnn-llama adapt`.")
        with self.lock:
            if adapter and self.adapter_files and adapter not in self._loaded:
                self._loaded[adapter] = codes = self.adapter_files.load(adapter)
                self.adapters[adapter] = tensors_checksum(codes)  # the file may be newer than the listing
        return Cache(self, self._loaded[adapter] if adapter else {})

    def close(self) -> None:
        with self.lock:
            self.backend.close()

    def encode_tile(self, patches: Floats, adapter: AdapterCodes | None = None) -> Floats:
        """A tile's patch_rows to its embeddings [tile_tokens, hidden]."""

        def feed(port: Port) -> NDArray[Any]:
            return _adapter_input(adapter or {}, port) if port.role == "adapter" else patches

        with self.lock:
            for call in self.plan.encoder:
                (patches,) = self.backend.run(call, feed).values()
        return patches[0, 0]

    def run_head(self, hidden: Floats) -> Floats:
        """[rows, hidden] to logits [rows, vocabulary]"""
        logits, done = np.empty((len(hidden), self.plan.vocabulary), np.float32), 0
        for head in self.plan.heads_for(len(hidden)):
            rows = hidden[done : done + head.width]
            width = len(rows) if self.plan.dynamic else head.width
            for call in head.calls:
                for port, part in self.backend.run(call, partial(_padded, rows, width)).items():
                    part = part.reshape(width, -1)[: len(rows)]
                    logits[done : done + len(rows), port.first_id :][:, : part.shape[1]] = part
            done += len(rows)
        return logits


def bundle_engine(name: str, bundle: Bundle, backend: Backend) -> Engine:
    """On the bundle's `chip`, except that sim has the NPU's graphs even where that is the CPU."""
    plan = bundle.plan.dynamic_form() if name == "cpu" else bundle.plan
    compiled = bundle.is_compiled and (bundle.chip == CPU) == plan.dynamic
    return Engine(
        name=name,
        plan=plan,
        fingerprint=bundle.fingerprint,
        backend=backend,
        embed=bundle.embed,
        tables=bundle.tables,
        binaries=bundle.binaries if compiled else (),
        adapter_files=bundle.adapters,
        timed_on_device=plan.dynamic,
        estimated_seconds={} if plan.dynamic else bundle.estimated_seconds(),
        stored=cache_encodings(bundle.binaries) if plan.dynamic else bundle.kept_encodings,
    )


class Cache:
    """One conversation's keys, values and states."""

    def __init__(self, engine: Engine, adapter: AdapterCodes) -> None:
        self._engine, self.adapter = engine, adapter
        self._states = States(engine.plan.states, engine.backend.cache_encodings)
        self._lock, self._closed = threading.RLock(), False  # any thread may close it
        self.write(CacheView(0, 0, 0, 0), {})

    def run(self, step: Step) -> Floats:
        """Logits [len(step.rows), vocab]. After an EngineError the moves are done, and the view's entries intact."""
        with self._lock:
            if self._closed:
                raise UsageError(
                    "The session was closed during this call. Open another with model.session()."
                )
            return self._run(step)

    def _run(self, step: Step) -> Floats:
        engine, view, shape, count = self._engine, step.view, step.shape, len(step.tokens)
        room = min(shape.width, view.slots - view.length)
        if shape != engine.plan.shape_for(shape.width, view.slots) or not 0 < count <= room:
            raise EngineError(f"{count} tokens after {view.length} don't fit a {shape}.")
        if engine.plan.states and (step.moves or step.parents not in (None, tuple(range(-1, count - 1)))):
            raise EngineError("A model with states takes drafts only as one chain.")
        self._check_resumable(view.length)
        for source, target in step.moves if self._view.slots else ():
            for buffer in self._buffers.values():
                buffer.move(source, target)
        if (view.slots, view.origin) != (self._view.slots, self._view.origin):
            self._lay_out(view, {name: buffer.read(view.length) for name, buffer in self._buffers.items()})
        with engine.lock:
            hidden, outputs = self._run_layers(step)
            self._states.check_finite(outputs)
            logits = engine.run_head(hidden[list(step.rows)])
        for name, buffer in self._buffers.items():
            buffer.store(view.length, None if engine.plan.dynamic else outputs[name], count)
        self._states.advance(view.length, count, outputs, has_drafts=step.parents is not None)
        return logits

    def resumable(self, length: int) -> int:
        """The greatest length, up to `length`, from which a step can go on. 0 always can.

        It is less if a ring has overwritten entries that the step would need, or if the states have no snapshot there.
        """
        length = self._states.resumable(length)
        return length if all(buffer.can_resume(length) for buffer in self._buffers.values()) else 0

    def read(self, length: int) -> CacheEntries:
        """The entries before a resumable `length`, and the states at it. A ring gives only those that it holds."""
        self._check_resumable(length)
        entries = {name: buffer.read(length) for name, buffer in self._buffers.items()}
        return entries | self._states.read(length)

    def write(self, view: CacheView, entries: CacheEntries) -> None:
        """Replace the contents with `entries`, which end at the view's length if there are no more than that."""
        self._lay_out(view, entries)
        self._states.write(view.length, entries)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.write(CacheView(0, 0, 0, 0), {})

    def _check_resumable(self, length: int) -> None:
        if (held := self.resumable(length)) != length:
            raise EngineError(f"The cache can't go back to {length} tokens. Prefill again from {held}.")

    def _lay_out(self, view: CacheView, entries: CacheEntries) -> None:
        engine, encodings = self._engine, self._engine.backend.cache_encodings
        buffers = {
            c.name: CacheBuffer(c, view, encodings.get(c.name), engine.allocate) for c in engine.plan.caches
        }
        for name in buffers.keys() & entries.keys():
            buffers[name].write(view.length, entries[name])
        self._buffers, self._view = buffers, view

    def _run_layers(self, step: Step) -> tuple[Floats, Held]:
        """The last layer's output [T, hidden], and what the graphs gave for each cache and state."""
        engine, view, count, follows = self._engine, step.view, len(step.tokens), ancestry(step)
        positions = view.length + follows.sum(axis=1) - 1
        attended = replace(view, slots=view.length) if engine.plan.dynamic else view
        mask = cache(lambda port: attention_mask(follows, port, attended, count))
        rows = engine.embed(step.tokens) if step.embeddings is None else step.embeddings
        embedded = _padded(rows, step.shape.width)
        hidden, states = embedded[..., : engine.plan.hidden_size], self._states.at(view.length)
        outputs: Held = {}

        def feed(port: Port) -> NDArray[Any]:
            match port.role:
                case "cache":
                    return self._buffers[str(port.source)].graph_input(view.start)
                case "entries":
                    return outputs[str(port.source)]
                case "state":
                    return states[str(port.source)]
                case "valid":
                    return _padded(np.ones((count, 1), np.float32), step.shape.width)
                case "embedding" if port.columns:
                    return embedded[..., slice(*port.columns)]
                case "position":
                    name = f"{port.source}{LONG}" if step.long_rope else str(port.source)
                    return engine.tables[name][positions][None, None]
                case "adapter":
                    return _adapter_input(self.adapter, port)
                case "mask":
                    return mask(port)
            return hidden

        for call in engine.plan.step(step.shape).calls:
            for port, value in engine.backend.run(call, feed).items():
                if port.role == "hidden":
                    hidden = value
                else:
                    outputs[str(port.source)] = value
        return hidden.reshape(step.shape.width, -1), outputs


def _adapter_input(adapter: AdapterCodes, port: Port) -> NDArray[Any]:
    """An empty array stands for zeros."""
    return adapter.get(str(port.source), np.zeros(0))


def _padded(rows: Floats, width: int, _: Port | None = None) -> Floats:
    """[rows, hidden] to [1, 1, width, hidden]"""
    padded = np.zeros((1, 1, width, rows.shape[1]), np.float32)
    padded[0, 0, : len(rows)] = rows
    return padded
