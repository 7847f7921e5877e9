"""The decoder step: plans each call of the model, and knows which ids an engine's cache holds."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from qnn_llama.bundle.manifest import calls_bytes
from qnn_llama.errors import CacheLost, EngineError
from qnn_llama.model.steps import CacheEntries, Floats, Pick, Step, StepResult
from qnn_llama.runner.engines.base import Engine
from qnn_llama.runner.engines.policies import CachePolicy
from qnn_llama.runner.engines.stats import Tally
from qnn_llama.runner.images.store import Photo
from qnn_llama.runner.images.tiles import Tile, patch_rows

# A wider graph is a prefill graph, which costs more than drafts win back.
MAX_DRAFT_WIDTH = 32


def common_prefix(first: list[Any], second: list[Any]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


class Stepper:
    """Whatever fails, `ids` never lists an entry that the cache doesn't hold."""

    def __init__(self, engine: Engine, policy: CachePolicy, adapter: str | None = None) -> None:
        self.engine = engine
        self.ids: list[int] = []
        self.tally = Tally()
        self._shapes = engine.plan.shapes
        self.capacity = max(shape.context for shape in self._shapes)
        self.widths = sorted({shape.width for shape in self._shapes})
        self.draft_width = next((width for width in self.widths if 1 < width <= MAX_DRAFT_WIDTH), None)
        self._policy = policy
        self._cache = engine.open_cache(adapter)
        self._long_rope = False
        self._slots = 0
        self._photos: list[Photo] = []
        # The accepted drafts of a tree lie in the slots of their rows, until the next step moves them together.
        self._moves: tuple[tuple[int, int], ...] = ()

    def context_for(self, length: int) -> int:
        return min(shape.context for shape in self._shapes if shape.context >= length)

    def room_after(self, length: int) -> int:
        """The tokens that can follow `length` before a larger context or another RoPE takes over."""
        switch = self.engine.plan.long_positions_after
        limit = self.context_for(length)
        return (min(limit, switch) if switch and length <= switch else limit) - length

    def rewind(self, ids: list[int], at_most: int) -> None:
        """Get ready to feed `ids`: keep the entries that a fresh prefill of them would give as well."""
        long_rope = self._is_long(len(ids))
        self._truncate(min(common_prefix(self.ids, ids), at_most) if long_rope == self._long_rope else 0)
        self._long_rope = long_rope
        if self._moves and {self.context_for(n) for n in (self._moves[0][1], len(ids))} != {self._slots}:
            self.forget_scattered()  # a new layout carries over only what is in place

    def show(self, photos: list[Photo]) -> None:
        """Name the sequence's images. All images have the same ids, so the cache is cut where they first differ."""
        if (format := self.engine.plan.images) and photos is not self._photos:
            same = common_prefix([photo.key for photo in photos], [photo.key for photo in self._photos])
            rows = sum(format.image_rows(photo.grid) for photo in photos[:same])
            positions = [at for at, token in enumerate(self.ids) if token == format.token]
            if positions[rows:] and same < max(len(photos), len(self._photos)):
                self._truncate(positions[rows])
            self._photos = photos

    def encode_tile(self, tile: Tile) -> Floats:
        engine, started = self.engine, perf_counter()
        assert engine.plan.images
        rows = engine.encode_tile(patch_rows(tile, engine.plan.images))
        self.tally.count_tile(perf_counter() - started, calls_bytes(engine.binaries, engine.plan.encoder))
        return rows

    def forget_scattered(self) -> None:
        if self._moves:
            self._truncate(self._moves[0][1])

    def run(
        self,
        tokens: Sequence[int],
        rows: Sequence[int] = (),
        pick: Pick | None = None,
        parents: tuple[int, ...] | None = None,
        rough: bool = False,
    ) -> StepResult:
        """One call, on the cheapest graph. A chain joins the cache; of a tree, what `accept` then names."""
        context = self.context_for(len(self.ids) + len(tokens))
        shape = min(s for s in self._shapes if s.context == context and s.width >= len(tokens))
        view = self._policy.view(len(self.ids), context)
        step = Step(
            shape,
            view,
            tuple(tokens),
            tuple(rows),
            pick,
            parents,
            self._moves,
            self._long_rope,
            self._embeddings(tokens),
            rough,
        )
        started = perf_counter()
        try:
            result = self._cache.run(step)
        except BaseException as error:
            if isinstance(error, EngineError) and not isinstance(error, CacheLost):
                self.forget_scattered()
            else:  # an interrupt can leave the buffers in any state
                self._truncate(0)
            raise
        self.tally.count(step, result, perf_counter() - started)
        self._slots, self._moves = context, ()
        if parents is None:
            self.ids += tokens
        return result

    def accept(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Keep one branch of the tree of `tokens` that ran last."""
        base = len(self.ids)
        self._moves = tuple((base + row, base + depth) for depth, row in enumerate(rows) if row != depth)
        self.ids += [tokens[row] for row in rows]

    def read(self) -> CacheEntries:
        assert not self._moves
        try:
            return self._cache.read(len(self.ids))
        except CacheLost:
            self._truncate(0)
            raise

    def write(self, ids: list[int], entries: CacheEntries) -> None:
        self._truncate(0)
        self._slots, self._long_rope = self.context_for(len(ids)), self._is_long(len(ids))
        self._cache.write(self._policy.view(len(ids), self._slots), entries)
        self.ids = list(ids)

    def close(self) -> None:
        self._cache.close()

    def _embeddings(self, tokens: Sequence[int]) -> Floats | None:
        """The k-th image token of the sequence takes the k-th row of its images. Any further ones are just tokens."""
        format = self.engine.plan.images
        if not (format and self._photos and format.token in tokens):
            return None
        embeddings, start = self.engine.embed(tokens), -self.ids.count(format.token)
        marked = np.flatnonzero(np.equal(tokens, format.token))
        for photo in self._photos:  # `start` is where its rows begin, counted in this step's image tokens
            stop = start + format.image_rows(photo.grid)
            if len(wanted := marked[max(start, 0) : max(stop, 0)]):
                embeddings[wanted] = photo.embeddings(self.encode_tile)[max(-start, 0) :][: len(wanted)]
            start = stop
        return embeddings

    def _truncate(self, length: int) -> None:
        length = self._cache.resumable(min(length, len(self.ids)))
        del self.ids[length:]
        self._moves = tuple(move for move in self._moves if move[1] < length)

    def _is_long(self, length: int) -> bool:
        switch = self.engine.plan.long_positions_after
        return switch is not None and length > switch
