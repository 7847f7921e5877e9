"""Cache policies: where a conversation's entries lie in the view that the graph sees."""

from typing import Protocol

from qnn_llama.errors import UsageError
from qnn_llama.model.steps import CacheView


class CachePolicy(Protocol):
    def view(self, length: int, slots: int) -> CacheView:
        """The view for a step that follows `length` cached entries, on a graph with `slots` cache slots."""


class SmartMask:
    """The view stays in place. New entries take the next free slots, and the mask opens over them."""

    def view(self, length: int, slots: int) -> CacheView:
        return CacheView(slots, length, start=0, first_slot=0)


class ShiftPointer:
    """The entries end where the view does, and the view moves on through a buffer twice as long."""

    def view(self, length: int, slots: int) -> CacheView:
        return CacheView(slots, length, start=length, first_slot=slots - length)


POLICIES: dict[str, CachePolicy] = {"smart_mask": SmartMask(), "shift_pointer": ShiftPointer()}


def find_policy(name: str) -> CachePolicy:
    if name not in POLICIES:
        raise UsageError(f"There is no KV updater {name!r}. Use {' or '.join(POLICIES)}.")
    return POLICIES[name]
