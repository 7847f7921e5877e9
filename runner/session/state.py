"""All of a session but its cache and its images: the whole transcript, and the window of it that the model sees."""

from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from qnn_llama.runner.engines.sequence import common_prefix

Messages = list[dict[str, Any]]
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class State:
    messages: Messages = field(default_factory=list)
    # The cache may hold more after an undo, or fewer after a failure. The next call mends that.
    tokens: list[int] = field(default_factory=list)
    dropped_turns: int = 0  # the oldest, which the model no longer sees. Each begins with a user's message
    dropped_tokens: int = 0
    date: int | None = None  # template.wall_clock at the first reply, which the template prints from then on

    @property
    def turns(self) -> list[int]:
        """The index of each turn's first message."""
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    @property
    def window(self) -> Messages:
        """What the model sees: every system message, and the turns that aren't dropped."""
        start = self.turns[self.dropped_turns] if self.dropped_turns else 0
        system = [each for each in self.messages[:start] if each["role"] in _SYSTEM_ROLES]
        return system + self.messages[start:]

    @property
    def system(self) -> Messages:
        return list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, self.messages))

    def with_messages(self, messages: Messages) -> "State":
        """The window and the date stay as far as the user's messages do, since the cache depends on both."""
        old, new = ([each for each in every if each["role"] == "user"] for every in (self.messages, messages))
        same = common_prefix(old, new)
        dropped = min(self.dropped_turns, same, max(0, len(new) - 1))
        return replace(self, messages=messages, dropped_turns=dropped, date=self.date if same else None)
