"""What an evaluation compares: a bundle on an engine, perhaps with an adapter, and its float checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.evaluation.quality.reference import float_checkpoint
from qnn_llama.model.layout import Layout, Shapes
from qnn_llama.model.plan import Plan
from qnn_llama.runner.engines.pytorch import float_engine, sim_engine
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.model import HostModel
from qnn_llama.text.spec import TokenizerSpec


@dataclass(frozen=True)
class Subject:
    bundle: Bundle
    engine: str
    open_compiled: Callable[[], Model] | None = None  # if the engine is neither float nor sim
    checkpoint: str | Path | None = None  # where the reference is now, if it has moved
    adapter: str | None = None

    @cached_property
    def reference(self) -> Checkpoint:
        return float_checkpoint(self.bundle, self.checkpoint, self.adapter)

    @property
    def tokenizer(self) -> TokenizerSpec:
        return self.bundle.tokenizer

    @property
    def plan(self) -> Plan:
        return self.bundle.plan

    def load(self, engine: str) -> Model:
        bundle = self.bundle
        if engine == "float":
            return HostModel(float_engine(self.reference, bundle.layout.shapes), bundle.tokenizer)
        if engine == "sim":
            return HostModel(sim_engine(bundle), bundle.tokenizer)
        assert self.open_compiled
        return self.open_compiled()

    def adapter_on(self, engine: str) -> str | None:
        """On float the adapter is merged into the weights, so a session doesn't name it."""
        return None if engine == "float" else self.adapter


@dataclass(frozen=True)
class Unexported:
    """A checkpoint by itself, which runs only on float."""

    reference: Checkpoint
    tokenizer: TokenizerSpec
    shapes: Shapes
    engine: str = "float"
    adapter: None = None

    @property
    def plan(self) -> Plan:
        return Layout.whole(self.reference.config, self.shapes).plan(self.reference.config)

    def load(self, engine: str) -> Model:
        return HostModel(float_engine(self.reference, self.shapes), self.tokenizer)

    def adapter_on(self, engine: str) -> None:
        return None
