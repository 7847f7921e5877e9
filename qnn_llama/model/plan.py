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


@dataclass(frozen=True, kw_only=True)
class Plan:
    vocabulary: int
    hidden_size: int
    long_positions_after: int | None  # a longer sequence uses the long position tables, from its start
    caches: tuple[KvCache, ...]
    steps: tuple[Route, ...]
    heads: tuple[Route, ...]  # narrowest first
    images: ImageFormat | None = None
    encoder: tuple[Call, ...] = ()  # from a tile's pixels to its embeddings, passing the hidden state along
    states: tuple[State, ...] = ()
    embedding_size: int | None = None  # of a token's row, if it has more columns than the hidden state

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

    def heads_for(self, rows: int) -> list[Route]:
        """The narrowest head that holds `rows`, after as many calls of the widest as it takes."""
        widest = self.heads[-1]
        remaining = range(rows, 0, -widest.width)
        return [next((head for head in self.heads if head.width >= left), widest) for left in remaining]

    def usual_calls(self, step: Route) -> tuple[Call, ...]:
        """With the head: a prefill reads one row of logits, and a narrower step all of its rows."""
        (head,) = self.heads_for(1 if step.width == max(self.shapes).width else step.width)
        return step.calls + head.calls
