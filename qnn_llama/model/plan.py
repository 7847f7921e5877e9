"""A model as a runtime sees it: which graphs to call for each step, and which caches to keep."""

from dataclasses import dataclass

from qnn_llama.model.images import ImageFormat
from qnn_llama.model.ports import KvCache, State
from qnn_llama.model.steps import StepShape


@dataclass(frozen=True)
class Call:
    stage: str  # names the context binary
    graph: str


@dataclass(frozen=True)
class Route:
    """The calls that run the layers, or the head, at one size. Layers pass their hidden state along."""

    name: str
    width: int
    context: int  # 0 for the head
    calls: tuple[Call, ...]


@dataclass(frozen=True)
class Plan:
    vocabulary: int
    hidden_size: int
    long_positions_after: int | None  # a longer sequence uses the long position tables, from its start
    caches: tuple[KvCache, ...]
    steps: tuple[Route, ...]
    heads: tuple[Route, ...]  # narrowest first. A pack that has rough heads has none
    images: ImageFormat | None = None
    encoder: tuple[Call, ...] = ()  # from a tile's pixels to its embeddings, passing the hidden state along
    states: tuple[State, ...] = ()
    embedding_size: int | None = None  # of a token's row, if it has more columns than the hidden state
    rough_heads: tuple[Route, ...] = ()
    shortlist: int = 0  # how many of the rough head's likeliest ids the CPU scores exactly

    @property
    def shapes(self) -> tuple[StepShape, ...]:
        return tuple(StepShape(step.width, step.context) for step in self.steps)

    @property
    def kept(self) -> list[KvCache | State]:
        """All that stays from one step to the next, in the order of the layers."""
        return sorted([*self.caches, *self.states], key=lambda each: each.layer)

    @property
    def can_rewind(self) -> bool:
        """Whether the latest tokens can be forgotten at no cost, as rejected drafts must be."""
        return not self.states

    def step(self, shape: StepShape) -> Route:
        return next(step for step in self.steps if (step.width, step.context) == (shape.width, shape.context))

    def heads_for(self, rows: int, rough: bool = False) -> list[Route]:
        """The narrowest head that holds `rows`, after as many calls of the widest as it takes."""
        heads = self.rough_heads if rough or not self.heads else self.heads
        remaining = range(rows, 0, -heads[-1].width)
        return [next((head for head in heads if head.width >= left), heads[-1]) for left in remaining]

    def usual_calls(self, step: Route) -> tuple[Call, ...]:
        """With the head: a prefill reads one row of logits, and a narrower step all of its rows."""
        rows = 1 if step.width == max(self.shapes).width else step.width
        (head,) = self.heads_for(rows, rough=bool(self.rough_heads))
        return step.calls + head.calls

    def scored_bytes(self, ids: int) -> int:
        """What the CPU reads to score that many ids: a row of 8-bit codes and a scale for each."""
        return ids * (self.hidden_size + 4)
