"""The grammar of the calls of some tools: a format's pieces, filled in from the tools' schemas.

Keys may come in any order. What a grammar can't hold, such as uniqueItems, is left to the check of the finished call.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qnn_llama.runner.sampling.grammar import with_exact_numbers
from qnn_llama.text.schemas import BOUNDS, Json, Schema, count, items, listed, mapped, required
from qnn_llama.text.spec import CallGrammar, Notation

# Beyond these, a value may be anything. llguidance compiles rules by recursion.
MAX_DEPTH = 24
MAX_RULES = 10_000
MAX_ITEMS = 1000  # that are counted
MAX_KEYS = 64  # that are ticked off, each in a bit of a rule's parameter
_OF_STRINGS = ("minLength", "maxLength", "pattern", "format")
_ANY = "(?s:.*)"


def fill(piece: str, **holes: object) -> str:
    """In one pass, so that a user's text is never taken for a hole."""
    return re.sub(r"\$([a-z]+)", lambda hole: str(holes.get(hole[1], hole[0])), piece)


class CallRules:
    """`compiles` tries a grammar. Only with `other_keys` may an object have keys that its schema is silent on."""

    def __init__(self, form: CallGrammar, other_keys: bool, compiles: Callable[[str], bool]) -> None:
        self._form, self._other_keys, self._compiles = form, other_keys, compiles
        self._lines: list[str] = []
        self._known: dict[str, str] = {}  # the rule of each piece
        self._values: dict[tuple[str, bool], str] = {}  # and of each part of the current tool's schema
        self._tool = Schema(None)

    def of(self, schemas: Json) -> str:
        """Defines `call`, for these tools' names and parameters."""
        calls = []
        for name, schema in schemas.items():
            self._tool, self._values = Schema(schema), {}
            variants = self._tool.variants(schema or {"properties": {}})
            objects = [each for each in variants if each["type"] == "object"] or [{}]
            arguments = " | ".join(self._object(each, self._form.arguments, 0) for each in objects)
            calls.append(fill(self._form.call, name=_quoted(name), arguments=self._add(f"v$n: {arguments}")))
        return "\n".join([f"call: {' | '.join(calls)}", *self._lines])

    def _add(self, piece: str, **holes: str) -> str:
        if (key := fill(piece, **holes)) not in self._known:
            self._known[key] = f"v{len(self._lines)}"
            self._lines.append(fill(piece, n=len(self._lines), **holes))
        return self._known[key]

    def _value(self, schema: Any, notation: Notation, depth: int) -> str:
        schema = None if depth > MAX_DEPTH or len(self._lines) > MAX_RULES else schema
        if (key := (json.dumps(schema), notation == self._form.values)) not in self._values:
            self._lines.append("")  # the rule may refer to itself
            self._values[key] = f"v{(line := len(self._lines) - 1)}"
            variants = self._tool.variants(schema) or self._tool.variants(None)
            options = [
                self._text(each, notation)
                if each["type"] == "string"
                else fill(notation.other, value=f"({self._other(each, depth + 1)})")
                for each in variants
            ]
            self._lines[line] = f"v{line}: {' | '.join(options)}"
        return self._values[key]

    def _text(self, schema: Json, notation: Notation) -> str:
        if texts := listed(schema, "enum"):
            characters = " | ".join(map(_quoted, texts))
            return self._add(
                notation.text, characters=characters, length="{0}", schema=_json({"enum": texts})
            )
        # zod's patterns have look-ahead, and pydantic has formats of its own.
        for left_out in ((), ("pattern",), ("format",), ("pattern", "format")):
            if kept := {key: schema[key] for key in _OF_STRINGS if key in schema and key not in left_out}:
                holes = {"characters": _characters(kept), "schema": _json({"type": "string"} | kept)}
                length = "{0}" if kept.keys() & {"pattern", "format"} else _length(kept)
                if rule := self._tried(notation.text, length=length, **holes):
                    return rule
        return self._add(notation.any_text)

    def _tried(self, piece: str, **holes: str) -> str | None:
        shared = self._form.tight.replace("start:", "unused:")
        alone = f"start: v0\n{fill(piece, n=0, **holes)}\n{shared}"
        return (
            self._add(piece, **holes)
            if fill(piece, **holes) in self._known or self._compiles(alone)
            else None
        )

    def _other(self, schema: Json, depth: int) -> str:
        kind, values = schema["type"], listed(schema, "enum")
        if kind == "array":
            return fill(self._form.values.array, items=self._items(schema, depth))
        if kind == "object":
            return self._object(schema, self._form.values, depth)
        if kind == "null":
            return "NULL"
        if kind == "boolean":
            return " | ".join("TRUE" if each else "FALSE" for each in values or (True, False))
        if values:
            return " | ".join(_quoted(json.dumps(each)) for each in values)
        if kept := {key: schema[key] for key in (*BOUNDS, "multipleOf") if key in schema}:
            with suppress(ValueError):
                bounded = _json(with_exact_numbers({"type": kind} | kept))
                if rule := self._tried("v$n: %json $schema", schema=bounded):
                    return rule
        return str(kind.upper())

    def _items(self, schema: Json, depth: int) -> str:
        (first, rest), least, most = items(schema), count(schema, "minItems") or 0, count(schema, "maxItems")
        most = min(len(first), len(first) if most is None else most) if rest is False else most
        least, first, rules = min(least, MAX_ITEMS), (first or [rest])[:most][:MAX_KEYS], '""'
        if most is None or most > len(first):
            limit = "" if most is None or most > MAX_ITEMS else max(most, least) - len(first)
            each = self._value(rest, self._form.values, depth)
            rules = f"({self._form.values.comma} {each}){{{max(least - len(first), 0)},{limit}}}"
        for index in reversed(range(len(first))):
            comma, each = (
                self._form.values.comma * bool(index),
                self._value(first[index], self._form.values, depth),
            )
            rules = self._add(f"v$n: ({comma} {each} {rules}){'?' * (index >= least)}")
        return rules

    def _object(self, schema: Json, notation: Notation, depth: int) -> str:
        def member(key: str, value: Any) -> str:
            return self._add(notation.member, key=key, value=self._value(value, notation, depth))

        properties, needed = mapped(schema, "properties"), dict.fromkeys(required(schema))
        others, patterns = schema.get("additionalProperties"), mapped(schema, "patternProperties")
        keys = {key: _quoted(_quoted(key)[1:-1]) for key in needed | properties}
        usable = [key for key in keys if key in needed or self._tool.variants(properties[key])]
        members = [member(keys[key], properties.get(key, others)) for key in usable]
        once, repeated = members[:MAX_KEYS], members[MAX_KEYS:]
        is_silent = others is None and not self._other_keys and "properties" in schema
        if values := [*patterns.values(), *[others] * (others is not False and not is_silent)]:
            unnamed = f" & ~({' | '.join(keys.values())})" * bool(keys)
            repeated.append(member(notation.any_key + unnamed, {"anyOf": values}))
        if not once:
            listing = f"({repeated[0]} ({notation.comma} {repeated[0]})*)?" if repeated else '""'
            return fill(notation.object, members=listing)
        # v is the next member and r the rest. Their parameter has a bit for each key so far, the required first.
        options = [f"{each} r$n::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(once)]
        options += [f"{each} r$n::_" for each in repeated]
        may_end = f" %if is_ones([0:{min(len(needed), MAX_KEYS)}])" * bool(needed)
        may_go_on = f" %if not(is_ones([0:{len(once)}]))" * (not repeated)
        rest = f'r$n::_ : ""{may_end} | {notation.comma} v$n::_{may_go_on}'
        first = self._add(f"v$n::_ : {' | '.join(options)}\n{rest}")
        return fill(notation.object, members=f"({first}::0x0){'?' * (not needed)}")


def _length(schema: Json) -> str:
    most = count(schema, "maxLength")
    return f"{{{count(schema, 'minLength') or 0},{'' if most is None else most}}}"


def _characters(schema: Json) -> str:
    parts = [f"/(?s:.{_length(schema)})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        # A schema's pattern is searched for, and a terminal matches whole.
        spelled = {"/": r"\x2f", r"\/": r"\x2f", "\n": r"\n", r"\d": "[0-9]", r"\$": r"\x24"}
        pattern = re.sub(r"(?s)\\.|.", lambda part: spelled.get(part[0], part[0]), pattern)
        before, after = _ANY * (not pattern.startswith("^")), _ANY * (not pattern.endswith("$"))
        parts.append(f"/{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}/")
    if isinstance(name := schema.get("format"), str):
        parts.append("FORMAT_" + re.sub("[^A-Za-z]", "_", name).upper())
    return " & ".join(parts)


def _json(schema: Json) -> str:
    return json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}, ensure_ascii=False)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
