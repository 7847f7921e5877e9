"""The caches of system prompts, which a model's sessions share."""

import threading
from dataclasses import dataclass

from qnn_llama.model.steps import CacheEntries


@dataclass(frozen=True, eq=False)
class Prefix:
    adapter: str | None
    ids: list[int]
    entries: CacheEntries


class Prefixes:
    def __init__(self) -> None:
        self._kept: list[Prefix] = []  # the one that was used last comes last
        self._lock = threading.Lock()

    def find(self, adapter: str | None, ids: list[int]) -> Prefix | None:
        """The longest that `ids` start with."""
        with self._lock:
            fitting = (
                each for each in self._kept if (each.adapter, each.ids) == (adapter, ids[: len(each.ids)])
            )
            longest = max(fitting, key=lambda each: len(each.ids), default=None)
            self._kept.sort(key=lambda each: each is longest)
            return longest

    def add(self, prefix: Prefix, capacity: int) -> None:
        """Together they hold at most `capacity` tokens, and each counts as a quarter of that or more."""
        with self._lock:
            others = (each for each in self._kept if (each.adapter, each.ids) != (prefix.adapter, prefix.ids))
            self._kept = [*others, prefix]
            while sum(max(len(each.ids), capacity // 4) for each in self._kept) > capacity:
                del self._kept[0]
