"""Reads JSON and JSON Lines of any size in little memory."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TextIO

Opener = Callable[[], TextIO]

_CHUNK = 1 << 20  # characters, as is the next
_HELD_WHOLE = 4 << 20
_SPACE = re.compile(r"[\s\ufeff\0]*")  # joining files leaves their byte order marks between the records
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class LongValue:
    """An array or object too long to hold. Iterating reads its values from the file again."""

    open_text: Opener
    offset: int
    length: int
    first_key: str | None  # None for an array

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        with self.open_text() as file:
            for skipped in range(0, self.offset, _CHUNK):
                file.read(min(_CHUNK, self.offset - skipped))
            cursor = _Cursor(self.open_text, file, self.offset)
            for _ in cursor.members():
                yield cursor.value()


def json_values(open_text: Opener) -> Iterator[tuple[int, Any, bool]]:
    """Each top-level value, after its line number and before whether it is the file's only one."""
    with open_text() as file:
        cursor, first = _Cursor(open_text, file), True
        while cursor.peek():
            line = cursor.line()
            try:
                value = cursor.value()
            except RecursionError:
                raise ValueError("its JSON is nested hundreds of levels deep. Save a flat list") from None
            yield line, value, first and not cursor.peek()
            first = False


class _Cursor:
    def __init__(self, open_text: Opener, file: TextIO, offset: int = 0) -> None:
        self._open_text, self._file = open_text, file
        self._text, self._at, self._dropped, self._ended = "", 0, offset, False
        self._line, self._counted = 1, 0
        self._in_long_values = 0  # characters

    def peek(self) -> str:
        """Moves to the next character that isn't a space, and returns it. At the end that is ""."""
        while True:
            self._at = space.end() if (space := _SPACE.match(self._text, self._at)) else self._at
            if self._ended or len(self._text) - self._at > _CHUNK // 2:
                return self._text[self._at : self._at + 1]
            self._read(_CHUNK)

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def value(self) -> Any:
        start = self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                if start in ("[", "{") and not self._ended:  # it may only be longer than the buffer
                    return self._container()
                if self._ended or start != '"':
                    self._at = error.pos
                    raise self._invalid(error.msg) from None
                self._read(len(self._text))

    def members(self) -> Iterator[str | None]:
        """Steps through an array or object. The caller reads one value for each key that this yields."""
        closing = "]" if self.peek() == "[" else "}"
        self._at += 1
        more = self.peek() != closing
        while more:
            key = None
            if closing == "}":
                if self.peek() != '"':
                    raise self._invalid("Expecting a key")
                key = self.value()
                self._take(":")
            yield key
            if more := self.peek() != closing:
                self._take(",")
        self._at += 1

    def _container(self) -> Any:
        is_array, start, long_before = self.peek() == "[", self._offset, self._in_long_values
        held: list[tuple[str | None, Any]] = []
        length = 0
        for key in self.members():
            length += 1
            is_short = self._offset - start - (self._in_long_values - long_before) <= _HELD_WHOLE
            value = self.value()
            # An object with few keys is a record or a table of columns, which can't be read in parts.
            if len(held) == length - 1 and (is_short or (not is_array and length <= 32)):
                held.append((key, value))
        if len(held) == length:
            return [value for _, value in held] if is_array else dict(held)
        self._in_long_values = long_before + self._offset - start
        return LongValue(self._open_text, start, length, held[0][0])

    @property
    def _offset(self) -> int:
        return self._dropped + self._at

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {character!r}")
        self._at += 1

    def _read(self, characters: int) -> None:
        self.line()
        more = self._file.read(characters)
        self._text, self._dropped = self._text[self._at :] + more, self._offset
        self._at, self._counted, self._ended = 0, 0, len(more) < characters

    def _invalid(self, problem: str) -> ValueError:
        return ValueError(
            f"it isn't valid JSON ({problem} on line {self.line()}). Fix it, or name plain text *.txt"
        )
