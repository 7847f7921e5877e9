"""The contract that every engine keeps. tests/runner/engines/test_contract.py holds them to it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from qnn_llama.bundle.manifest import Binary
from qnn_llama.errors import EngineError, UsageError
from qnn_llama.model.plan import Plan
from qnn_llama.model.steps import CacheEntries, CacheView, Floats, Step, StepResult


class Cache(Protocol):
    """One conversation's keys, values and states, wherever the engine keeps them."""

    def run(self, step: Step) -> StepResult:
        """Apply a step. After an EngineError its moves are done and the view's entries are intact."""

    def resumable(self, length: int) -> int:
        """The greatest length, up to `length`, from which a step can go on. 0 always can.

        It is less if a sliding window has overwritten entries that the step would need, or if there are
        states and no snapshot of them at `length`.
        """

    def read(self, length: int) -> CacheEntries:
        """The entries before a resumable `length`, and the states at it. A ring gives only those that it holds."""

    def write(self, view: CacheView, entries: CacheEntries) -> None:
        """Replace the contents with `entries`, which end at the view's length if there are no more than that."""

    def close(self) -> None:
        """Free the buffers."""


class Engine(Protocol):
    """A loaded model that can run the steps of its plan."""

    name: str
    plan: Plan
    # Equal for engines whose caches are interchangeable: the same weights and encodings.
    fingerprint: str
    settings: str  # a hash of whatever else shapes the cache, and may be edited: a float engine's config
    timed_on_device: bool

    @property
    def adapters(self) -> Mapping[str, str]:
        """Each one's checksum, by name."""

    def open_cache(self, adapter: str | None = None) -> Cache:
        """An empty cache, independent of all others. Several threads may each use their own."""

    @property
    def binaries(self) -> Sequence[Binary]:
        """Those whose traffic it reports. The float engine has none."""

    def embed(self, tokens: Sequence[int], /) -> Floats:
        """A fresh copy of the tokens' rows of the embedding."""

    def encode_tile(self, patches: Floats) -> Floats:
        """A tile's patch_rows to its embeddings [tile_tokens, hidden], if the plan has `images`."""

    def close(self) -> None:
        """Release processes and devices."""


def check_adapter(engine: Engine, name: str | None) -> None:
    if name is not None and name not in engine.adapters:
        if engine.name == "float":
            raise UsageError("The float engine swaps no adapters. Load the adapter's own folder on it.")
        remedy = f"Choose from {', '.join(engine.adapters)}, or add" if engine.adapters else "Add"
        raise UsageError(f"The model has no adapter {name!r}. {remedy} it with `qnn-llama adapt`.")


def check_step(plan: Plan, step: Step) -> None:
    shape, view, count = step.shape, step.view, len(step.tokens)
    room = min(shape.width, view.slots - view.length)
    if shape not in plan.shapes or shape.context != view.slots or not 0 < count <= room:
        raise EngineError(f"{count} tokens after {view.length} don't fit a {shape}.")
    if plan.states and (step.parents or step.moves):
        raise EngineError("A model with states can't take drafts.")
