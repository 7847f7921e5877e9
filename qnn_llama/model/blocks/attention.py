"""Grouped-query attention with RoPE, over a KV cache that is an input and an output of the graph."""

from collections.abc import Sequence

import numpy as np

from qnn_llama.model.blocks import ATTENTION, CACHE, Scope
from qnn_llama.model.blocks.long_attention import attend_in_pieces
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Tensor
from qnn_llama.model.ports import KvCache, mask_port, query_gain_port, rope_ports

_QUANTITIES = {"q": "query", "k": "key", "v": "value"}


def ring_slots(window: int) -> int:
    """The window, and spare slots so that rejected drafts and an undo of a short turn need no new prefill."""
    spare = min(max(window // 2, 16), 256)
    return -(-(window + spare) // 32) * 32


def attention_caches(config: ModelConfig, index: int, rings: bool = False) -> tuple[KvCache, KvCache]:
    """The keys and values that a layer attends to: its own, or those of the layer that it shares."""
    layer, own = config.layers[index], config.at(index)
    owner = index if layer.shares is None else layer.shares
    sizes = (owner, own.num_kv_heads, own.head_dim)
    ring = (layer.window, ring_slots(layer.window)) if rings and layer.window else (None, None)
    keys = KvCache(f"keys_{owner}", "keys", *sizes, 3, *ring)
    return keys, KvCache(f"values_{owner}", "values", *sizes, 2, *ring)


def attention(scope: Scope, normed: Tensor, index: int) -> Tensor:
    graph, at = scope.graph, f"layers.{index}"
    normed = graph.convert(normed, f"{at}.qkv")
    mixed = (_attend_in_place if scope.is_dynamic else _attend_by_heads)(scope, normed, index)
    if scope.config.attention_gate:
        gate = graph.convert(scope.project(normed, index, "g_proj", "g"), ATTENTION)
        sigmoid = graph.unary("sigmoid", gate, f"{at}.g.sigmoid")
        mixed = graph.binary("multiply", mixed, sigmoid, f"{at}.mixed")
    return scope.project(graph.convert(mixed, f"{at}.o"), index, "o_proj", "attn_out")


def _attend_in_place(scope: Scope, normed: Tensor, index: int) -> Tensor:
    """One op for all heads. Its mask is [1, 1, T, slots in use], which ends with the T new ones."""
    graph, config, window = scope.graph, scope.config, scope.config.layers[index].window
    queries, caches = _projected(scope, normed, index, "q"), attention_caches(config, index)
    mask = graph.input(mask_port(window), (1, 1, scope.width, scope.slots), "mask", ATTENTION)
    if not scope.gives_entries:
        inputs = [queries, *(_projected(scope, normed, index, letter) for letter in "kv"), mask]
        return graph.fused("uncached_attention", inputs, [queries], head_size=config.head_dim)[0]
    held, new = list[Tensor](), list[Tensor]()
    for letter, cache in zip("kv", (each.dynamic_form() for each in caches), strict=True):
        if cache.name not in scope.attended:
            quantity = f"layers.{cache.layer}.{_QUANTITIES[letter]}"
            scope.attended[cache.name] = [
                graph.input(cache.port("in"), cache.shape(scope.slots), quantity, CACHE)
            ]
        held += scope.attended[cache.name]
        if cache.layer == index:
            new.append(graph.convert(_projected(scope, normed, index, letter), CACHE))
    inputs, like = [queries, mask, *held, *new], [queries, *held[: len(new)]]
    mixed, *written = graph.fused("attention", inputs, like, softcap=config.attention_softcap)
    for cache, tensor in zip(caches, written, strict=False):
        graph.output(cache.dynamic_form().port("out"), tensor)
        scope.attended[cache.name] = [tensor]
    return mixed


def _attend_by_heads(scope: Scope, normed: Tensor, index: int) -> Tensor:
    graph, at, caches = scope.graph, f"layers.{index}", attention_caches(scope.config, index, scope.rings)
    queries = _heads(scope, _projected(scope, normed, index, "q"))
    window = scope.config.layers[index].window
    is_cut = scope.cut is not None and scope.slots > scope.cut.slots and window is None
    for letter, cache in zip("kv", caches, strict=True):
        if cache.layer == index:
            new = _new_entries(scope, _projected(scope, normed, index, letter), cache)
            _after_cached(scope, new, cache, is_cut)
        elif cache.name not in scope.attended | scope.apart:  # an earlier graph's layer made them
            quantity = f"layers.{cache.layer}.{_QUANTITIES[letter]}"
            entries = graph.input(cache.entries_port, cache.shape(scope.width), quantity, CACHE)
            _after_cached(scope, _split_heads(scope, entries), cache, is_cut)
    port = mask_port(window, caches[0].ring(scope.slots))
    # One mask serves all heads: a mask tiled per head is reported to break causality on v79 and v81.
    mask = graph.input(
        port, (1, 1, scope.width, (port.slots or scope.slots) + scope.width), "mask", ATTENTION
    )
    if is_cut:
        key_pairs, value_pairs = (scope.apart[cache.name] for cache in caches)
        return _merged(scope, attend_in_pieces(scope, queries, key_pairs, value_pairs, mask, at))
    keys, values = (scope.attended[cache.name] for cache in caches)
    group = len(queries) // len(keys)
    heads = [_attend(scope, q, keys[n // group], values[n // group], mask, at) for n, q in enumerate(queries)]
    return _merged(scope, heads)


def _heads(scope: Scope, x: Tensor) -> Sequence[Tensor]:
    """[1, 1, T, heads * D] to a [1, 1, T, D] for each head, or to one [KV, heads / KV, T, D]."""
    size, key_heads = scope.config.head_dim, scope.config.num_kv_heads
    heads = x.shape[3] // size
    if scope.heads_apart:
        return scope.graph.split(x, [size] * heads, 3)
    grouped = scope.graph.reshape(x, (scope.width, key_heads, heads // key_heads, size))
    return [scope.graph.transpose(grouped, (1, 2, 0, 3))]


def _merged(scope: Scope, heads: Sequence[Tensor]) -> Tensor:
    if scope.heads_apart:
        return scope.graph.concat(heads, 3)
    key_heads, group, width, size = heads[0].shape
    by_token = scope.graph.transpose(heads[0], (2, 0, 1, 3))
    return scope.graph.reshape(by_token, (1, 1, width, key_heads * group * size))


def _new_entries(scope: Scope, x: Tensor, cache: KvCache) -> Sequence[Tensor]:
    """Outputs the T new entries, and returns each head's."""
    graph = scope.graph
    x = graph.convert(x, CACHE)
    new: Sequence[Tensor]
    if scope.width == 1:  # one token needs no transpose, so its entries leave in one write
        entries = graph.reshape(x, cache.shape(1))
        new = _split_heads(scope, entries)
    else:
        new = [graph.transpose(head, (0, 1, 3, 2)) if cache.axis == 3 else head for head in _heads(scope, x)]
        if not scope.gives_entries:
            return new
        entries = graph.concat(new, 0)
    graph.output(cache.port("out"), entries)
    return new


def _split_heads(scope: Scope, entries: Tensor) -> Sequence[Tensor]:
    return scope.graph.split(entries, [1] * entries.shape[0], 0) if scope.heads_apart else [entries]


def _after_cached(scope: Scope, new: Sequence[Tensor], cache: KvCache, is_cut: bool) -> None:
    """Leaves each head's cached and new entries in the scope."""
    if not scope.slots:
        scope.attended[cache.name] = new
        return
    shape = cache.shape(cache.ring(scope.slots) or scope.slots)
    cached = scope.graph.input(cache.port("in"), shape, new[0].quantity, CACHE)
    pairs = list(zip(_split_heads(scope, cached), new, strict=True))
    if is_cut:
        scope.apart[cache.name] = pairs
    else:
        scope.attended[cache.name] = [scope.graph.concat(pair, cache.axis) for pair in pairs]


def _projected(scope: Scope, normed: Tensor, index: int, letter: str) -> Tensor:
    """Queries, keys or values [1, 1, T, heads * D], after their norm and RoPE if they have them."""
    graph, config, at, quantity = scope.graph, scope.config, f"layers.{index}", _QUANTITIES[letter]
    has_norm = config.value_norm if letter == "v" else config.qk_norm
    rope = None if letter == "v" else config.layers[index].rope
    is_mixed = config.rotated_keys and letter != "v"
    own = f"unmixed_{quantity}" if is_mixed else quantity
    projected = scope.project(normed, index, f"{letter}_proj", f"raw_{quantity}" if has_norm else own)
    if letter == "v" and not has_norm:
        return projected
    projected, norm = graph.convert(projected, ATTENTION), (f"{at}.{letter}_norm", f"{at}.{own}")
    if has_norm and config.qk_norm_across_heads:
        projected, has_norm = scope.norm(projected, *norm), False

    def place(rows: Tensor) -> Tensor:
        rows = scope.norm(rows, *norm) if has_norm else rows
        rows = rows if rope is None else _rotated(scope, rows, rope)
        return _mixed(scope, rows, f"{at}.{quantity}") if is_mixed else rows

    if scope.is_dynamic:
        if has_norm:
            by_head = graph.reshape(projected, (1, scope.width, -1, config.head_dim))
            projected = graph.reshape(scope.norm(by_head, *norm), projected.shape)
        placed = projected if rope is None else _rotated(scope, projected, rope)
        if is_mixed:
            by_head = graph.reshape(placed, (1, scope.width, -1, config.head_dim))
            placed = graph.reshape(_mixed(scope, by_head, f"{at}.{quantity}"), placed.shape)
    elif scope.heads_apart:
        # All heads at once, as [1, T, heads, D]. If they were split this early, the compiler would cut the
        # projection into pieces, which costs traffic and can stop graphs from sharing its weights.
        shape = (1, scope.width, -1, config.head_dim)
        placed = graph.reshape(place(graph.reshape(projected, shape)), projected.shape)
    else:
        placed = _merged(scope, [place(*_heads(scope, projected))])
    return _grown(scope, placed, rope) if letter == "q" and rope is not None else placed


def _mixed(scope: Scope, heads: Tensor, quantity: str) -> Tensor:
    """[.., D] times an orthogonal matrix. Its entries have one size, so it is exact in the cache's width."""
    size = scope.config.hadamard_size
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))  # Sylvester's order
    matrix = np.kron(np.eye(heads.shape[3] // size), signs * size**-0.5)[None, None]
    return scope.graph.matmul(heads, scope.graph.constant(matrix, heads, "hadamard", CACHE), quantity)


def _grown(scope: Scope, queries: Tensor, rope: int) -> Tensor:
    settings = scope.config.ropes[rope]
    if not settings.query_growth or 0 < scope.slots <= settings.original_max_position_embeddings:
        return queries
    gain = scope.graph.input(query_gain_port(rope), (1, 1, scope.width, 1), "query_gain", ATTENTION)
    return scope.graph.binary("multiply", queries, gain, queries.quantity)


def _rotated(scope: Scope, x: Tensor, rope: int) -> Tensor:
    graph, half = scope.graph, scope.config.ropes[rope].dim // 2
    cos, sin = (graph.input(port, (1, 1, scope.width, half), "rope", ATTENTION) for port in rope_ports(rope))
    if scope.is_dynamic:
        return graph.fused("rope", [x, cos, sin], [x], head_size=scope.config.head_dim)[0]
    if scope.heads_apart:
        cos, sin = (graph.reshape(table, (1, scope.width, 1, half)) for table in (cos, sin))
    sizes = [size for size in (half, half, scope.config.head_dim - 2 * half) if size]
    first, second, *unrotated = graph.split(x, sizes, 3)

    def times(part: Tensor, table: Tensor) -> Tensor:
        return graph.binary("multiply", part, table, x.quantity)

    rotated_first = graph.binary("subtract", times(first, cos), times(second, sin), x.quantity)
    rotated_second = graph.binary("add", times(second, cos), times(first, sin), x.quantity)
    return graph.concat([rotated_first, rotated_second, *unrotated], 3)


def _attend(scope: Scope, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, at: str) -> Tensor:
    graph, masked = scope.graph, scope.masked_scores(queries, keys, mask, at)
    return graph.matmul(graph.unary("softmax", masked, f"{at}.softmax"), values, f"{at}.attended")
