"""How a model is cut into stages, each one context binary, and which graphs each stage holds."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

from qnn_llama.errors import UsageError
from qnn_llama.model.attention_cut import AttentionCut
from qnn_llama.model.blocks import ATTENTION, CACHE, Scope
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import head_graph, layers_graph, model_caches, model_states
from qnn_llama.model.encoder import encoder_graph
from qnn_llama.model.graph import Graph
from qnn_llama.model.plan import Call, Plan, Route
from qnn_llama.model.positions import position_tables
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import Floats, StepShape, widest

# Wide enough for a tree of drafts or a short turn, and narrow enough to cost what one token costs.
VERIFY_WIDTH = 16
# Steps up to this width get a head of their own width. Wider ones are prefills, which read one row at most.
WIDEST_HEAD = 32
DEFAULT_CONTEXT = 1024
DEFAULT_PREFILL = 128
MAX_CONTEXT = 131_072
MAX_CONTEXTS = 8
MAX_ADAPTER_RANK = 256
# For a model that pools: a query's width and a passage's, beside the context's own.
_TEXT_WIDTHS, _DEFAULT_TEXT_CONTEXT, _MAX_TEXT_CONTEXT = (32, 128), 512, 8192
Shapes = tuple[StepShape, ...]


@dataclass(frozen=True)
class Stage:
    """Layers start .. stop - 1, the head's rows for those token ids, or those blocks of the image encoder."""

    kind: Literal["layers", "head", "encoder"]
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.start}_{self.stop}"

    @property
    def span(self) -> range:
        return range(self.start, self.stop)


@dataclass(frozen=True)
class Layout:
    shapes: Shapes
    shards: tuple[Stage, ...]
    heads: tuple[Stage, ...]
    adapter_rank: int = 0
    encoders: tuple[Stage, ...] = ()
    damped_from: int | None = None  # see quantizers/transforms/damping.py
    # Adapters also reach what makes the layers' inputs: the image encoder, and per-layer embeddings.
    adapts_embeddings: bool = False
    cut: AttentionCut | None = None  # if a context is too long for the usual graphs

    @classmethod
    def whole(cls, config: ModelConfig, shapes: Shapes) -> "Layout":
        layers, head = Stage("layers", 0, len(config.layers)), Stage("head", 0, config.vocab_size)
        encoders = (Stage("encoder", 0, config.encoder.blocks),) if config.encoder else ()
        return cls(shapes, (layers,), () if config.pooling else (head,), encoders=encoders)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.shards + self.heads + self.encoders

    @property
    def encoder_rank(self) -> int:
        return self.adapter_rank if self.adapts_embeddings else 0

    @property
    def head_widths(self) -> tuple[int, ...]:
        return tuple(
            sorted({shape.width for shape in self.shapes if self.heads and shape.width <= WIDEST_HEAD})
        )

    def tables(self, config: ModelConfig) -> dict[str, Floats]:
        damped, piece_slots = self.damped_from is not None, self.cut.slots if self.cut else None
        return position_tables(config, self.shapes[-1].context, damped, piece_slots)

    def with_gates(self, encodings: dict[str, Encoding]) -> dict[str, Encoding]:
        """Those of a cut cache's gates aren't stored, so that adapters and saved sessions fit whatever the contexts."""
        types = {name.rpartition("@")[2]: encoding.dtype for name, encoding in encodings.items()}
        regions = (ATTENTION, CACHE) if self.cut else ()
        return encodings | {f"pattern@{region}": Encoding.of_pattern(types[region]) for region in regions}

    def graph_count(self, stage: Stage) -> int:
        return {"layers": len(self.shapes), "head": len(self.head_widths), "encoder": 1}[stage.kind]

    def plan(self, config: ModelConfig) -> Plan:
        def route(name: str, width: int, context: int, stages: tuple[Stage, ...]) -> Route:
            # ONNX Runtime pools graphs by name across a process, so each name starts with its binary's.
            return Route(name, width, context, tuple(Call(s.name, f"{s.name}_{name}") for s in stages))

        def kind(shape: StepShape) -> str:
            if config.pooling or shape.width == 1:
                return "encode" if config.pooling else "decode"
            return "prefill" if shape.width == widest(self.shapes, shape.context) else "verify"

        steps = tuple(
            route(f"{kind(s)}_w{s.width}_c{s.context}", s.width, s.context, self.shards) for s in self.shapes
        )
        longest = max(shape.context for shape in self.shapes)
        return Plan(
            vocabulary=config.vocab_size,
            hidden_size=config.hidden_size,
            long_positions_after=config.long_rope_after,
            caches=tuple(replace(c, slots=c.ring(longest)) for c in model_caches(config, rings=True)),
            steps=steps,
            heads=tuple(route(f"head_w{width}", width, 0, self.heads) for width in self.head_widths),
            images=config.encoder.format if config.encoder else None,
            encoder=route("tile", 0, 0, self.encoders).calls,
            states=model_states(config),
            embedding_size=config.embedding_size if config.per_layer_size else None,
            pooling=config.pooling,
            fixed_slots=self.cut is not None and longest > self.cut.slots,
        )

    def graphs(self, config: ModelConfig, stage: Stage, *, heads_apart: bool = False) -> list[Graph]:
        plan = self.plan(config)
        if config.encoder and stage.kind == "encoder":
            name = plan.encoder[self.encoders.index(stage)].graph
            return [encoder_graph(name, config.encoder, stage.span, self.encoder_rank)]
        routes = {c.graph: r for r in plan.steps + plan.heads for c in r.calls if c.stage == stage.name}
        if stage.kind == "head":
            return [head_graph(name, config, stage.span, route.width) for name, route in routes.items()]
        rings, graphs = any(cache.slots for cache in plan.caches), []
        build = partial(Scope, config, adapter_rank=self.adapter_rank, damped_from=self.damped_from)
        for name, route in routes.items():
            scope = build(
                route.width,
                0 if config.pooling else route.context,
                gives_entries=not config.pooling,
                heads_apart=heads_apart,
                rings=rings,
                cut=self.cut,
                adapts_embeddings=self.adapts_embeddings,
            )
            graphs.append(layers_graph(name, scope, stage.span))
        return graphs

    def graphs_by_call(self, config: ModelConfig) -> dict[Call, Graph]:
        return {Call(stage.name, g.name): g for stage in self.stages for g in self.graphs(config, stage)}


def default_contexts(config: ModelConfig) -> tuple[int, ...]:
    """With room for the largest image, and half of the usual context beside it, as far as training went."""
    needed = DEFAULT_CONTEXT // 2 + (config.encoder.format.most_tokens if config.encoder else 0)
    return (min(-(-needed // DEFAULT_CONTEXT) * DEFAULT_CONTEXT, config.max_positions),)


def default_shapes(contexts: tuple[int, ...] | None, prefill: int | None, earlier: Shapes = ()) -> Shapes:
    """What isn't given is as in `earlier`, or the default as far as the context allows."""
    if contexts is None:
        contexts = tuple(shape.context for shape in earlier) or (DEFAULT_CONTEXT,)
    if prefill is None:
        prefill = max((shape.width for shape in earlier), default=DEFAULT_PREFILL)
        if contexts and prefill >= min(contexts):
            prefill = max(1, min(contexts) // 4)
    shapes = step_shapes(contexts, prefill)
    # To fit the NPU, export may have left out width 1, and narrowed a long context's prefill.
    same_contexts = {shape.context for shape in earlier} == set(contexts)
    return earlier if same_contexts and max(earlier).width == prefill else shapes


def model_shapes(
    config: ModelConfig, contexts: tuple[int, ...] | None, prefill: int | None, earlier: Shapes = ()
) -> Shapes:
    """What isn't given is as in `earlier`, or this model's default."""
    if not (pooling := config.pooling):
        return default_shapes(
            contexts if earlier or contexts is not None else default_contexts(config), prefill, earlier
        )
    usual = earlier[0].context if earlier else min(pooling.max_tokens, _DEFAULT_TEXT_CONTEXT)
    context, *more = contexts or (usual,)
    least, most = len(pooling.template) + 1, min(pooling.max_tokens, _MAX_TEXT_CONTEXT)
    if more or prefill is not None or not least <= context <= most:
        raise UsageError(
            f"This model reads each text whole. Leave --prefill out, and give at most one --context, from {least} "
            f"to {most}: the tokens that a text is cut to."
        )
    return tuple(
        StepShape(width, context) for width in sorted({min(w, context) for w in _TEXT_WIDTHS} | {context})
    )


def without_decode(shapes: Shapes) -> Shapes:
    return tuple(shape for shape in shapes if shape.width > 1)


def step_shapes(contexts: tuple[int, ...], prefill: int) -> Shapes:
    """Decode, verification and prefill widths for each context."""
    if not 1 <= len(set(contexts)) <= MAX_CONTEXTS:
        raise UsageError(f"Give 1 to {MAX_CONTEXTS} context lengths, such as --context 256,1024.")
    if min(contexts) < 2 or max(contexts) > MAX_CONTEXT:
        raise UsageError(f"A context must be 2 to {MAX_CONTEXT} tokens long; got {list(contexts)}.")
    if not 1 <= prefill < min(contexts):
        raise UsageError(
            f"The prefill width must be 1 to {min(contexts) - 1}, below the context of {min(contexts)}; "
            f"got {prefill}. Try --prefill {max(1, min(128, min(contexts) // 4))}."
        )
    widths = sorted({1, min(VERIFY_WIDTH, prefill), prefill})
    return tuple(StepShape(width, context) for context in sorted(set(contexts)) for width in widths)


def even_spans(count: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut 0 .. count into at most `parts` near-equal spans that start at a multiple of `multiple`."""
    units = -(-count // multiple)
    edges = sorted({min(count, -(-units * part // parts) * multiple) for part in range(parts + 1)})
    return list(pairwise(edges))
