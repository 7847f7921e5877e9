"""Attention over a cache that is too long for the NPU's own memory.

The values are weighted a piece of the cache at a time, and the rounded results added. A new token counts with the piece
that its position will lie in, so the result is the same whether it comes from the cache, a prefill or a draft.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

from qnn_llama.model.blocks import ATTENTION, CACHE, Scope
from qnn_llama.model.graph import Tensor
from qnn_llama.model.ports import piece_port

Entries = tuple[Tensor, Tensor]  # a head's cached keys or values, and the step's new ones


def attend_in_pieces(
    scope: Scope,
    queries: Sequence[Tensor],
    keys: Sequence[Entries],
    values: Sequence[Entries],
    mask: Tensor,
    at: str,
) -> list[Tensor]:
    """The attended values, in the form of the queries."""
    assert scope.cut
    sizes = scope.cut.piece_sizes(scope.slots)
    gates = [
        scope.graph.input(piece_port(piece), (1, 1, scope.width, 1), "pattern", ATTENTION)
        for piece in range(len(sizes))
    ]
    if scope.heads_apart:
        return list(_Heads(scope, mask, gates, sizes, at).attend(queries, keys, values))
    graph, (query,), (key,), (value,) = scope.graph, queries, keys, values
    masked = scope.masked_scores(query, graph.concat(key, 3), mask, at)
    products = graph.piece_products(
        graph.unary("softmax", masked, f"{at}.softmax"), *value, gates, scope.cut.slots, f"{at}.attended"
    )
    return [_total(scope, graph.split(products, [query.shape[3]] * len(sizes), 3))]


class _Heads:
    """One key head after the other. Left to itself, the compiler starts on all at once, and spills them."""

    def __init__(self, scope: Scope, mask: Tensor, gates: list[Tensor], sizes: list[int], at: str) -> None:
        self._scope, self._graph, self._gates, self._sizes, self._at = scope, scope.graph, gates, sizes, at
        cached, self._new_mask = scope.graph.split(mask, [scope.slots, scope.width], 3)
        # Every row sees the same of the cache, and reading all rows for each head would cost as much as the cache.
        self._cached_mask = scope.graph.rows(cached, 0, 1) if scope.width > 1 else cached
        self._last: Tensor | None = None

    def attend(
        self, queries: Sequence[Tensor], keys: Sequence[Entries], values: Sequence[Entries]
    ) -> Iterator[Tensor]:
        scope, graph, group = self._scope, self._graph, len(queries) // len(keys)
        assert scope.cut
        stacked = scope.cut.stacked_heads(group, scope.width, scope.slots)
        for head, (key, (cached, new)) in enumerate(zip(keys, values, strict=True)):
            pieces, joined = graph.split(cached, self._sizes, 2), list[Tensor]()
            for first in range(head * group, (head + 1) * group, stacked):
                weights = self._weights(queries[first : first + stacked], *key)
                *parts, self._last = graph.split(weights, [*self._sizes, scope.width], 3)
                of_new, products = self._last, []
                for index, part in enumerate(parts):
                    if index == len(joined):
                        gate = graph.convert(self._after_last(self._gates[index]), CACHE)
                        own = graph.binary("multiply", new, gate, new.quantity)
                        joined.append(graph.concat([pieces[index], own], 2))
                    both = graph.concat([part, of_new], 3)
                    self._last = graph.matmul(both, joined[index], f"{self._at}.attended")
                    products.append(self._last)
                yield from graph.split(_total(scope, products), [scope.width] * stacked, 2)

    def _weights(self, queries: Sequence[Tensor], cached: Tensor, new: Tensor) -> Tensor:
        """[1, 1, heads * T, S + T]: heads that share their keys are rows of one product, which reads those once."""
        graph, scores = self._graph, partial(self._scope.masked_scores, at=self._at)
        of_cached = scores(self._after_last(graph.concat(queries, 2)), cached, self._cached_mask)
        of_new = graph.concat([scores(query, new, self._new_mask) for query in queries], 2)
        return graph.unary("softmax", graph.concat([of_cached, of_new], 3), f"{self._at}.softmax")

    def _after_last(self, x: Tensor) -> Tensor:
        """x plus a zero that the compiler can't have before the last product."""
        if self._last is None:
            return x
        zero = self._graph.unary("scale", self._graph.peak(self._last), x.quantity, factor=0.0)
        return self._graph.binary("add", x, zero, x.quantity)


def _total(scope: Scope, parts: Iterable[Tensor]) -> Tensor:
    return reduce(lambda left, right: scope.graph.binary("add", left, right, left.quantity), parts)
