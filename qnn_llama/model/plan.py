"""A model as a runtime sees it: which graphs to call for each step, and which caches to keep."""

from dataclasses import dataclass, replace

from qnn_llama.errors import UsageError
from qnn_llama.model.images import ImageFormat
from qnn_llama.model.pooling import Pooling
from qnn_llama.model.ports import KvCache, State
from qnn_llama.model.steps import Step, StepShape, widest

# A wider graph is a prefill graph, which costs more than drafts win back.
MAX_DRAFT_WIDTH = 32
_DYNAMIC_DRAFT_WIDTH = 16
_DYNAMIC_ROW_COST = 0.2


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
    # A route's width is the most rows that it takes. Its graphs read only the cache slots that are in use, and
    # write their new entries into the cache themselves.
    dynamic: bool = False
    row_cost: float = 0.0  # what each further row of a step adds, as a share of a single token's time
    pooling: Pooling | None = None  # with it there is no cache and no head, and a step takes whole texts
    fixed_slots: bool = False  # the graphs expect position p in slot p, so every cache policy is smart mask

    def dynamic_form(self) -> "Plan":
        """The plan of the same stages on a CPU, where each has one graph."""

        def whole(route: Route, name: str, width: int) -> Route:
            return Route(name, width, route.context, tuple(Call(c.stage, c.stage) for c in route.calls))

        step = max(self.steps, key=lambda step: step.context)
        return replace(
            self,
            caches=tuple(cache.dynamic_form() for cache in self.caches),
            steps=(whole(step, "step", max(self.shapes).width),),
            heads=tuple(whole(head, "head", _DYNAMIC_DRAFT_WIDTH) for head in self.heads[:1]),
            dynamic=True,
            fixed_slots=True,  # its view has no idle slots to shift
            row_cost=_DYNAMIC_ROW_COST,
        )

    @property
    def draft_width(self) -> int | None:
        """The most rows of a tree of drafts. None if it can't verify any."""
        if self.states and self.dynamic:  # a CPU would pay for each row that is read again
            return None
        widths = (min(s.width, self.heads[-1].width) if self.dynamic else s.width for s in self.steps)
        return min((w for w in widths if 1 < w <= MAX_DRAFT_WIDTH), default=None)

    def check_generates(self, purpose: str) -> None:
        if self.pooling:
            raise UsageError(
                f"{purpose} is for a model that generates text, and this one "
                f"{'reranks' if self.pooling.reranks else 'embeds'}. Use `qnn-llama embed`, or see docs/embeddings.md."
            )

    def shape_for(self, rows: int, context: int) -> StepShape | None:
        """The cheapest that holds them."""
        fitting = min((s for s in self.shapes if s.context == context and s.width >= rows), default=None)
        return StepShape(rows, context) if fitting and self.dynamic else fitting

    @property
    def shapes(self) -> tuple[StepShape, ...]:
        return tuple(StepShape(step.width, step.context) for step in self.steps)

    @property
    def kept(self) -> list[KvCache | State]:
        """All that stays from one step to the next, in the order of the layers."""
        return sorted([*self.caches, *self.states], key=lambda each: each.layer)

    @property
    def can_rewind(self) -> bool:
        """Whether the latest tokens can be forgotten at no cost, and so a tree of drafts can have branches."""
        return not self.states

    def step(self, shape: StepShape) -> Route:
        fitting = (step for step in self.steps if step.context == shape.context and step.width >= shape.width)
        return min(fitting, key=lambda step: step.width)

    def heads_for(self, rows: int) -> list[Route]:
        """The narrowest head that holds `rows`, after as many calls of the widest as it takes."""
        widest = self.heads[-1]
        remaining = range(rows, 0, -widest.width)
        return [next((head for head in self.heads if head.width >= left), widest) for left in remaining]

    def usual_routes(self, step: Route) -> list[Route]:
        """With the head: a prefill reads one row of logits, and a narrower step all of its rows."""
        is_prefill = step.width == widest(self.shapes, step.context)
        return [step] if self.pooling else [step, *self.heads_for(1 if is_prefill else step.width)]

    def usual_calls(self, step: Route) -> tuple[Call, ...]:
        return tuple(call for route in self.usual_routes(step) for call in route.calls)

    def routes(self, step: Step) -> list[Route]:
        return [self.step(step.shape), *self.heads_for(len(step.rows))]
