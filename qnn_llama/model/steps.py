"""What a cache policy plans and an engine applies."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
CacheEntries = dict[str, Floats]  # real numbers: [heads, tokens, size] by cache, and each state in its shape


@dataclass(frozen=True, order=True)
class StepShape:
    """One compiled size of the model: `width` new tokens attend to `context` cache slots and to each other.

    Every width of a context has the same number of slots, so changing width never moves the cache.
    """

    width: int
    context: int


def widest(shapes: Iterable[StepShape], context: int) -> int:
    """That context's prefill width. A longer context's is never more."""
    return max(shape.width for shape in shapes if shape.context == context)


@dataclass(frozen=True)
class CacheView:
    """Where the graph's view of the cache lies in an engine's buffer, and where the entries lie in it.

    Smart mask keeps start = first_slot = 0. Shift pointer has start = length and
    first_slot = slots - length, so its entries end where the view does.
    """

    slots: int  # the context of the graph
    length: int  # entries that are valid, for positions 0 .. length - 1
    start: int  # slots between the buffer's beginning and the view's
    first_slot: int  # the slot of the view that holds position 0

    @property
    def origin(self) -> int:
        """The slot of the buffer that holds position 0. Position p is written at origin + p."""
        return self.start + self.first_slot


@dataclass(frozen=True)
class Step:
    """One call of the model.

    The engine lays the cache out for `view` if its slots or origin changed, applies `moves`, runs the
    graph on `tokens` padded to the width, and stores row i's key and value at position view.length + i.
    To forget entries, plan the next step with a shorter length.
    """

    shape: StepShape
    view: CacheView
    tokens: tuple[int, ...]
    rows: tuple[int, ...] = ()  # rows whose logits are wanted; the head isn't run for the others
    # For a tree of drafts: the earlier row that each row follows, or -1 for the cache. None is a chain.
    parents: tuple[int, ...] | None = None
    # (from, to) positions of entries to copy first, in order. They gather the accepted branch of a tree.
    moves: tuple[tuple[int, int], ...] = ()
    long_rope: bool = False  # the sequence is longer than Plan.long_positions_after
    embeddings: Floats | None = None  # [len(tokens), columns], in place of the tokens' rows of the embedding
