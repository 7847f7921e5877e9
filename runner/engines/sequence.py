"""A sequence in an engine's cache: knows which ids the cache holds, and plans each call that adds to them."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from qnn_llama.bundle.manifest import calls_bytes, moved_bytes
from qnn_llama.bundle.timing import TILE
from qnn_llama.errors import EngineError
from qnn_llama.model.steps import CacheEntries, Floats, Step, widest
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.engines.policies import CachePolicy, SmartMask
from qnn_llama.runner.engines.prefixes import Prefix
from qnn_llama.runner.engines.stats import Stats
from qnn_llama.runner.images.store import StoredImage
from qnn_llama.runner.images.tiles import Tile, patch_rows


def common_prefix(first: list[Any], second: list[Any]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


class CachedSequence:
    """Whatever fails, `ids` never lists an entry that the cache doesn't hold."""

    def __init__(
        self,
        engine: Engine,
        policy: CachePolicy,
        adapter: str | None = None,
        *,
        token_by_token: bool = False,
        is_draft: bool = False,
    ) -> None:
        self.engine, self.ids, self.stats = engine, list[int](), Stats()
        self._shapes, self._is_draft = engine.plan.shapes, is_draft
        self._policy = SmartMask() if engine.plan.fixed_slots else policy
        self.capacity = max(shape.context for shape in self._shapes)
        self._most_rows = 1 if token_by_token else max(self._shapes).width
        self.draft_width = engine.plan.draft_width
        # A state can't forget a wrong draft. So the cache takes a reply in blocks of `draft_width` right tokens, and
        # each call reads the open block again from its start. A chunk's rounding then doesn't depend on the drafts.
        self._has_blocks = bool(engine.plan.states and self.draft_width)
        self._adapter, self._cache = adapter, engine.open_cache(adapter)
        self.is_isolated = False  # it neither borrows a prefix nor shares one
        self._long_rope, self._slots = False, 0
        self._images: list[StoredImage] = []
        # The accepted drafts of a tree lie in the slots of their rows, until the next step moves them together.
        self._moves: tuple[tuple[int, int], ...] = ()

    @property
    def chunk(self) -> int:
        """A call costs a pass over the weights whatever its width, so prefill takes its context's widest graph."""
        context = self._context_for(min(self.capacity, len(self.ids) + self._most_rows))
        return min(self._most_rows, widest(self._shapes, context))

    def open_block(self, ids: list[int]) -> list[int] | None:
        """What a tree whose root is the last of `ids` must follow in its call. None if that needs a prefill."""
        behind = ids[len(self.ids) : -1]
        return behind if len(behind) < ((self._has_blocks and self.draft_width) or 1) else None

    def room_after(self, length: int) -> int:
        """The tokens that can follow `length` before a larger context or another RoPE takes over."""
        switch, limit = self.engine.plan.long_positions_after, self._context_for(length)
        return (min(limit, switch) if switch and length <= switch else limit) - length

    def rewind(self, ids: list[int], at_most: int) -> None:
        """Get ready to feed `ids`: keep the entries that a fresh prefill of them would give as well."""
        long_rope = self.is_long(len(ids))
        self._truncate(min(common_prefix(self.ids, ids), at_most) if long_rope == self._long_rope else 0)
        self._long_rope = long_rope
        if self._moves and {self._context_for(n) for n in (self._moves[0][1], len(ids))} != {self._slots}:
            self._forget_scattered()  # a new layout carries over only what is in place

    def set_images(self, images: list[StoredImage]) -> None:
        """All images have the same ids, so the cache is cut where these first differ from the last ones."""
        if (format := self.engine.plan.images) and images is not self._images:
            same = common_prefix([image.key for image in images], [image.key for image in self._images])
            rows = sum(format.image_rows(image.grid) for image in images[:same])
            positions = [at for at, token in enumerate(self.ids) if token == format.token]
            if positions[rows:] and same < max(len(images), len(self._images)):
                self._truncate(positions[rows])
            self._images = images

    @property
    def adapts_images(self) -> bool:
        return any(source.startswith("encoder.") for source in self._cache.adapter)

    def encode_tile(self, tile: Tile) -> Floats:
        engine, started = self.engine, perf_counter()
        assert engine.plan.images
        rows = engine.encode_tile(patch_rows(tile, engine.plan.images), self._cache.adapter)
        self.stats.encoded_tiles += 1
        self.stats.image_seconds += perf_counter() - started
        self.stats.ddr_bytes += calls_bytes(engine.binaries, engine.plan.encoder)
        self.stats.estimated_seconds += engine.estimated_seconds.get(TILE, 0.0)
        return rows

    def encode_images(self, cancelled: Callable[[], bool]) -> bool:
        """Encodes the tiles that the cache lacks, ahead of the steps that read them. False if it was cancelled."""
        if format := self.engine.plan.images:
            fed, rows = self.ids.count(format.token), 0
            for image in self._images:
                rows += format.image_rows(image.grid)
                while rows > fed and image.tiles:
                    image.encode_next(self.encode_tile)
                    if cancelled():
                        return False
        return True

    def prefill(self, ids: list[int], read: int) -> Iterator[Floats]:
        """Runs the ids that the cache lacks. Each call yields its logits [rows, vocab] for the last `read` ids."""
        first_read = len(ids) - read
        self.rewind(ids, at_most=first_read)
        while (start := len(self.ids)) < len(ids):
            tokens = ids[start : start + self.chunk]
            yield self.run(tokens, rows=range(max(0, first_read - start), len(tokens)))

    def run(self, tokens: Sequence[int], rows: Sequence[int], parents: Sequence[int] | None = None) -> Floats:
        """One call, on the cheapest graph. A chain joins the cache; of a tree, what `accept` then names."""
        context = self._context_for(len(self.ids) + len(tokens))
        plan, is_block = self.engine.plan, parents is not None and self._has_blocks
        shape = plan.shape_for(self.draft_width if is_block and self.draft_width else len(tokens), context)
        assert shape
        step = Step(
            shape=shape,
            view=self._policy.view(len(self.ids), context),
            tokens=tuple(tokens),
            rows=tuple(rows),
            parents=None if parents is None else tuple(parents),
            moves=self._moves,
            long_rope=self._long_rope,
            embeddings=self._embeddings(tokens),
        )
        started = perf_counter()
        try:
            logits = self._cache.run(step)
        except EngineError:
            self._forget_scattered()
            raise
        except BaseException:  # an interrupt can leave the buffers in any state
            self._truncate(0)
            raise
        estimated = sum(self.engine.estimated_seconds.get(route.name, 0.0) for route in plan.routes(step))
        self.stats.spend(perf_counter() - started, moved_bytes(plan, self.engine.binaries, step), estimated)
        if self._is_draft:
            self.stats.draft_calls += 1
        else:
            self.stats.count(step)
        self._slots, self._moves = context, ()
        if parents is None:
            self.ids += tokens
        return logits

    def accept(self, tokens: Sequence[int], rows: Sequence[int]) -> None:
        """Keep one branch of the tree of `tokens` that ran last."""
        if self._has_blocks and len(rows) != self.draft_width:
            return
        base = len(self.ids)
        self._moves = tuple((base + row, base + depth) for depth, row in enumerate(rows) if row != depth)
        self.ids += [tokens[row] for row in rows]

    def read(self, ids: list[int]) -> CacheEntries:
        """The entries of `ids`, after running those that aren't in their place."""
        self._forget_scattered()
        list(self.prefill(ids, read=0))
        return self._cache.read(len(ids))

    def write(self, ids: list[int], entries: CacheEntries) -> None:
        self._truncate(0)
        self._slots, self._long_rope = self._context_for(len(ids)), self.is_long(len(ids))
        self._cache.write(self._policy.view(len(ids), self._slots), entries)
        self.ids = list(ids)

    def borrow_prefix(self, ids: list[int]) -> None:
        """Takes the start of `ids` from another session, if one has shared more of it than this cache holds."""
        prefix = self.engine.prefixes.find(self._adapter, ids[:-1])
        if prefix and len(prefix.ids) > len(self.ids) and not self._long_rope:
            self.write(prefix.ids, prefix.entries)

    def share_prefix(self, length: int) -> None:
        """Leaves a copy of its first `length` entries for other sessions, if it can still give them."""
        if length <= len(self.ids) and self._cache.resumable(length) == length and not self._long_rope:
            prefix = Prefix(self._adapter, self.ids[:length], self._cache.read(length))
            self.engine.prefixes.add(prefix, self.capacity)

    @property
    def keeps_prefixes(self) -> bool:
        """Whether later tokens leave the earlier ones' entries as they are: it has no state, and no ring."""
        return not (self.engine.plan.states or any(cache.slots for cache in self.engine.plan.caches))

    def close(self) -> None:
        self._cache.close()

    def _embeddings(self, tokens: Sequence[int]) -> Floats | None:
        """The k-th image token of the sequence takes the k-th row of its images. Any further ones are just tokens."""
        format = self.engine.plan.images
        if not (format and self._images and format.token in tokens):
            return None
        embeddings, start = self.engine.embed(tokens), -self.ids.count(format.token)
        marked = np.flatnonzero(np.equal(tokens, format.token))
        for image in self._images:  # `start` is where its rows begin, counted in this step's image tokens
            stop = start + format.image_rows(image.grid)
            if len(wanted := marked[max(start, 0) : max(stop, 0)]):
                embeddings[wanted] = image.embeddings(self.encode_tile)[max(-start, 0) :][: len(wanted)]
            start = stop
        return embeddings

    def _context_for(self, length: int) -> int:
        return min(shape.context for shape in self._shapes if shape.context >= length)

    def _forget_scattered(self) -> None:
        if self._moves:
            self._truncate(self._moves[0][1])

    def _truncate(self, length: int) -> None:
        length = self._cache.resumable(min(length, len(self.ids)))
        del self.ids[length:]
        self._moves = tuple(move for move in self._moves if move[1] < length)

    def is_long(self, length: int) -> bool:
        switch = self.engine.plan.long_positions_after
        return switch is not None and length > switch
