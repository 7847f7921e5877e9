"""Feeds `json` a file of any size in parts, so that memory doesn't grow with the file.

The streaming parsers refuse what data sets are full of: ijson NaN and raw line breaks, json-stream split surrogates.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

Opener = Callable[[], TextIO]

_HELD_CHARACTERS = 4 << 20  # a value up to this long is parsed whole
_HELD_MEMBERS = 32  # a longer one with so few members is a record or a set of columns, and is held too
_SPACE = re.compile(r"[\s\ufeff\0]*")  # joining files leaves their byte order marks between the records
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class LongValue:
    """An array or object too long to hold. Iterating reads its values from the file again."""

    open_text: Opener
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        with self.open_text() as file:
            for skipped in range(0, self.offset, _HELD_CHARACTERS):
                file.read(min(_HELD_CHARACTERS, self.offset - skipped))
            yield from (value for _, value in _Cursor(self.open_text, file, self.offset).members())


def json_values(open_text: Opener) -> Iterator[tuple[int, Any, bool]]:
    """Each top-level value, after its line number and before whether it is the file's only one."""
    with open_text() as file:
        cursor, first = _Cursor(open_text, file), True
        try:
            while cursor.peek():
                yield cursor.line, cursor.value(), first and not cursor.peek()
                first = False
        except RecursionError:
            raise ValueError("its JSON is nested hundreds of levels deep. Save a flat list") from None


class _Cursor:
    def __init__(self, open_text: Opener, file: TextIO, offset: int = 0) -> None:
        self._open_text, self._file, self.line = open_text, file, 1
        self._text, self._at, self._dropped, self._ended = "", 0, offset, False

    def peek(self) -> str:
        """Moves to the next character that isn't a space, and returns it. At the end that is ""."""
        while True:
            self._move(space.end() if (space := _SPACE.match(self._text, self._at)) else self._at)
            if self._ended or len(self._text) - self._at > _HELD_CHARACTERS:
                return self._text[self._at : self._at + 1]
            self._read(_HELD_CHARACTERS // 4)

    def value(self) -> Any:
        start = self.peek()
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if self._ended or start not in '[{"':
                self._move(error.pos)
                raise self._invalid(error.msg) from None
        else:
            self._move(end)
            return value
        if start == '"':  # it may only be longer than the buffer, as may an array or object
            self._read(len(self._text))
            return self.value()
        offset, members = self._dropped + self._at, self.members()
        held = list(islice(members, _HELD_MEMBERS))
        if more := sum(1 for _ in members):
            return LongValue(self._open_text, offset, len(held) + more)
        return dict(held) if start == "{" else [value for _, value in held]

    def members(self) -> Iterator[tuple[Any, Any]]:
        """The keys and values of an object, or an array's values with None for each key."""
        closing = "]" if self._take("[{") == "[" else "}"
        while self.peek() != closing:
            key = None
            if closing == "}":
                key = self.value() if self.peek() == '"' else self._take('"')
                self._take(":")
            yield key, self.value()
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, expected: str) -> str:
        if not (found := self.peek()) or found not in expected:
            raise self._invalid(f"Expecting {expected!r}")
        self._at += 1
        return found

    def _move(self, to: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, to), to

    def _read(self, characters: int) -> None:
        more = self._file.read(characters)
        self._text, self._dropped = self._text[self._at :] + more, self._dropped + self._at
        self._at, self._ended = 0, len(more) < characters

    def _invalid(self, problem: str) -> ValueError:
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        return ValueError(
            f"it isn't valid JSON ({problem} on line {self.line}, at {found!r}). Fix it, or name plain text *.txt"
        )
