"""Reads tool calls written as Python: [find(text='a', count=2)]. An argument must be a literal, and nothing is run.

Python's own parser would refuse what models write: a name such as get-time, an argument named from, JSON's words,
007, or a line break or an apostrophe in a string. The native runtime has the same patterns.
"""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from qnn_llama.text.exact_json import INTEGERS, MAX_DEPTH

Item = TypeVar("Item")

_DIGITS = "[0-9](?:_?[0-9])*"
INTEGER = rf"[-+]?(?:0[xX](?:_?[0-9a-fA-F])+|0[oO](?:_?[0-7])+|0[bB](?:_?[01])+|{_DIGITS})"
_EXPONENT = f"[eE][-+]?{_DIGITS}"
FLOAT = rf"[-+]?(?:(?:{_DIGITS}\.(?:{_DIGITS})?|\.{_DIGITS})(?:{_EXPONENT})?|{_DIGITS}{_EXPONENT})"
STRING = (
    r"""(?s:([rRuU]?)(?:"{3}((?:"{0,2}(?:\\.|[^"\\]))*)"{3}|'{3}((?:'{0,2}(?:\\.|[^'\\]))*)'{3}"""
    r"""|"((?:\\.|[^"\\])*)"|'((?:\\.|' ?[A-Za-z]|[^'\\])*)'))"""
)
KEY = r"""[^\s=,:()\[\]{}<>"']+"""
_ESCAPE = re.compile(
    r"(?s)\\(?:u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    r"|(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|([0-7]{1,3})|N\{|.)"
)
_ESCAPED = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True)) | {"\n": ""}
_WORDS = {"True": True, "true": True, "False": False, "false": False, "None": None, "null": None}


def read(text: str, position: int) -> tuple[list[tuple[str, Any]], int]:
    """The names and arguments of the calls at `position`, in brackets or not, and the place after them."""
    parser, calls = _Parser(text, position), []
    is_listed = parser.eat(r"\[")
    while head := parser.eat(r"[\s,]*([\w.-]+)\("):
        arguments = {}
        while key := parser.eat(rf"[\s,]*({KEY})\s*="):
            arguments[key[1]] = parser.literal(0)
            parser.need("(?=[,)])")
        parser.need(r"[\s,]*\)")
        calls.append((head[1], arguments))
    if is_listed:
        parser.need(r"[\s,]*\]")
    return calls, parser.position


def literal(text: str) -> Any:
    """The value of a whole text, or a ValueError."""
    parser = _Parser(text.strip(), 0)
    value = parser.literal(0)
    parser.need(r"\Z")
    return value


class _Parser:
    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position

    def eat(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})").match(self.text, self.position):
            self.position = found.end()
        return found

    def need(self, pattern: str) -> re.Match[str]:
        if not (found := self.eat(pattern)):
            raise ValueError("not a call")
        return found

    def literal(self, depth: int) -> Any:
        def inner() -> Any:
            return self.literal(depth + 1)

        def entry() -> tuple[str, Any]:
            if isinstance(key := inner(), list | dict):
                raise ValueError("not a key")
            self.need(":")
            return key if isinstance(key, str) else json.dumps(key), inner()

        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self.eat(r"\["):
            return self._items(r"\]", inner)
        if self.eat(r"\("):
            items = self._items(r"\)", inner)
            has_comma = self.text[: self.position - 1].rstrip().endswith(",")
            return items[0] if len(items) == 1 and not has_comma else items
        if self.eat(r"\{"):
            return dict(self._items(r"\}", entry))
        if strings := list(iter(lambda: self.eat(STRING), None)):
            return "".join(map(_string, strings))
        if word := self.eat("|".join(_WORDS)):
            return _WORDS[word[0].strip()]
        return self._number()

    def _items(self, closing: str, item: Callable[[], Item]) -> list[Item]:
        """Up to `closing`, with commas between them and perhaps one after the last."""
        items = []
        while not self.eat(closing):
            items.append(item())
            self.need(f",|(?={closing})")
        return items

    def _number(self) -> float:
        if real := self.eat(FLOAT):
            if abs(number := float(real[0])) == float("inf"):
                raise ValueError("too large for JSON")
            return number
        digits = self.need(INTEGER)[0]
        if (whole := int(digits, 0 if re.search("[xXoObB]", digits) else 10)) not in INTEGERS:
            raise ValueError("too large for the native runtime")
        return whole


def _string(found: re.Match[str]) -> str:
    text = found[found.lastindex or 0]
    return text if found[1] in ("r", "R") else _ESCAPE.sub(_unescaped, text)


def _unescaped(found: re.Match[str]) -> str:
    """A backslash that begins no escape stays, as in C:\\users."""
    high, low, hexadecimal, octal = found.groups()
    if high:
        return bytes.fromhex(high + low).decode("utf-16-be")
    if found[0] == "\\N{":
        raise ValueError("the native runtime has no names of characters")
    if hexadecimal or octal:
        letter = chr(min(int(hexadecimal[1:], 16), 0x110000) if hexadecimal else int(octal, 8))
        return letter.encode().decode()  # refuses half of a surrogate pair
    return _ESCAPED.get(found[0][1], found[0])
