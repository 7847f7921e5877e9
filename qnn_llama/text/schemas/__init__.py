"""Reads a tool's JSON schema: whether a value fits it, and which kinds of value it leaves open.

No schema is refused. A keyword that is malformed or unknown says nothing, and `format` is an annotation.
"""

import operator
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import regex

Json = dict[str, Any]

# A schema may come from a client, and references can make a short one take any time.
MAX_STEPS = 200_000
MAX_DEPTH = 100
_MAX_SHARED = 16  # of the schemas that a variant keeps for one key
_PATTERN_SECONDS = 1
_PATTERN_PARTS = regex.compile(r"(?s)\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|(\$)")
_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Tools that were written by hand often have Python's names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_ALIASES |= {"list": "array", "tuple": "array", "dict": "object"}
_RESOLVED = ("$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions")
BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class Schema:
    """A tool's parameters. Its methods take any part of `root`, from which references start."""

    def __init__(self, root: Any) -> None:
        self.root, self._steps = root, MAX_STEPS

    def fits(self, value: Any, schema: Any) -> bool:
        return self._fits(value, schema, 0) and self._steps > 0

    def variants(self, schema: Any, depth: int = 0) -> list[Json]:
        """Schemas with one `type` each, no references or unions, and `const` as `enum`. They may allow more."""
        if schema is False:
            return []
        if not (isinstance(schema, dict) and self._step(depth)):
            return [{"type": name} for name in _TYPES]
        own = {key: value for key, value in schema.items() if key not in _RESOLVED}
        own |= {"enum": [own.pop("const")]} if "const" in own else {}
        found = [both for name in _types(schema) if (both := _both(own | {"type": name}, {"type": name}))]
        unions = [[part] for part in self._parts(schema)]
        for union in unions + list(filter(None, (listed(schema, "anyOf"), listed(schema, "oneOf")))):
            others = [each for part in union for each in self.variants(part, depth + 1)]
            self._steps -= len(found) * len(others)
            if self._steps > 0:
                found = [both for one in found for other in others if (both := _both(one, other))]
        return found + [{"type": "null"}] * (schema.get("nullable") is True)

    def names(self, key: str) -> bool:
        """Whether the tool has an argument of this name."""
        return any(key in mapped(each, "properties") for each in self.variants(self.root))

    def argument(self, key: str) -> Json:
        """The schema of an argument."""
        objects = [each for each in self.variants(self.root) if each["type"] == "object"]
        named: list[Any] = [{"allOf": parts} for each in objects if (parts := _of_key(each, key))]
        return {"anyOf": named or [each.get("additionalProperties") for each in objects]}

    @cached_property
    def _named(self) -> Json:
        """The parts that have an $id or an $anchor, by the reference to each."""
        found: Json = {}
        pending = [self.root]
        while pending:
            if isinstance(part := pending.pop(), dict):
                for prefix, name in (("", part.get("$id")), ("#", part.get("$anchor"))):
                    if isinstance(name, str):
                        found[prefix + name] = part
            pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else []
        return found

    def _step(self, depth: int) -> bool:
        self._steps = self._steps - 1 if depth < MAX_DEPTH else 0
        return self._steps > 0

    def _parts(self, schema: Json) -> list[Any]:
        """The other schemas that all apply too."""
        reference, target = schema.get("$ref"), self.root
        if not isinstance(reference, str):
            return listed(schema, "allOf")
        if not (reference + "/").startswith("#/"):
            return [self._named.get(reference), *listed(schema, "allOf")]
        for step in unquote(reference).split("/")[1:]:
            children = {str(n): each for n, each in enumerate(target)} if isinstance(target, list) else target
            key = step.replace("~1", "/").replace("~0", "~")
            target = children.get(key) if isinstance(children, dict) else None
        return [target, *listed(schema, "allOf")]

    def _fits(self, value: Any, schema: Any, depth: int) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        # OpenAPI's keyword, with which transformers describes an Optional.
        is_null = value is None and schema.get("nullable") is True
        return self._step(depth) and (is_null or all(self._checks(value, schema, depth + 1)))

    def _checks(self, value: Any, schema: Json, depth: int) -> Iterator[bool]:
        def fits(part: Any, item: Any = value) -> bool:
            return self._fits(item, part, depth)

        yield any(_is(value, name) for name in _types(schema))
        yield "const" not in schema or _among(value, [schema["const"]])
        yield not listed(schema, "enum") or _among(value, schema["enum"])
        yield all(map(fits, self._parts(schema)))
        yield not listed(schema, "anyOf") or any(map(fits, schema["anyOf"]))
        yield not listed(schema, "oneOf") or sum(map(fits, schema["oneOf"])) == 1
        yield "not" not in schema or not fits(schema["not"])
        yield "if" not in schema or fits(schema.get("then" if fits(schema["if"]) else "else"))
        if _is(value, "number"):
            yield _number_fits(value, schema)
        elif isinstance(value, str):
            yield (
                _counted(len(value), schema, "Length") and _matches(schema.get("pattern"), value) is not False
            )
        elif isinstance(value, list):
            first, rest = items(schema)
            yield _counted(len(value), schema, "Items")
            yield all(fits(first[n] if n < len(first) else rest, item) for n, item in enumerate(value))
            if schema.get("uniqueItems") is True:
                yield not any(_among(item, value[:n]) for n, item in enumerate(value))
            if "contains" in schema:
                matching = sum(fits(schema["contains"], item) for item in value)
                yield _counted(matching, {"minContains": 1} | schema, "Contains")
        elif isinstance(value, dict):
            yield _counted(len(value), schema, "Properties") and all(key in value for key in required(schema))
            for key, item in value.items():
                parts = _of_key(schema, key) or [schema.get("additionalProperties")]
                yield all(fits(part, item) for part in parts)
                yield fits(schema.get("unevaluatedProperties"), item) or self._covers(
                    value, key, schema, depth
                )
                yield fits(schema.get("propertyNames"), key)
                for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
                    needed = mapped(schema, keyword).get(key)
                    yield fits({"required": needed} if isinstance(needed, list) else needed)

    def _covers(self, value: Json, key: str, schema: Json, depth: int) -> bool:
        """Whether the schema, or a part of it that the object fits, leaves the key no longer unevaluated."""
        if "additionalProperties" in schema or _of_key(schema, key):
            return True
        parts = [*self._parts(schema), *listed(schema, "anyOf"), *listed(schema, "oneOf")]
        parts += [part for name, part in mapped(schema, "dependentSchemas").items() if name in value]
        if "if" in schema:
            parts += [schema["if"], schema.get("then" if self._fits(value, schema["if"], depth) else "else")]
        return any(
            isinstance(part, dict)
            and self._fits(value, part, depth)
            and ("unevaluatedProperties" in part or self._covers(value, key, part, depth + 1))
            for part in parts
        )


def listed(schema: Json, keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def mapped(schema: Json, keyword: str) -> Json:
    return found if isinstance(found := schema.get(keyword), dict) else {}


def count(schema: Json, keyword: str) -> int | None:
    found: Any = schema.get(keyword)  # what went through protobuf has only floats
    return int(found) if _is(found, "integer") and 0 <= found < 2**64 else None


def required(schema: Json) -> list[str]:
    return [name for name in listed(schema, "required") if isinstance(name, str)]


def items(schema: Json) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and of the rest. Before 2020, `items` could be the first."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems")
    return listed(schema, "prefixItems"), schema.get("items")


def _of_key(schema: Json, key: str) -> list[Any]:
    """The schemas that an object's schema has for a key, by a pattern or by name."""
    properties, patterns = mapped(schema, "properties"), mapped(schema, "patternProperties")
    matched = [part for pattern, part in patterns.items() if _matches(pattern, key)]
    return [*matched, properties[key]] if key in properties else matched


def _types(schema: Json) -> list[str]:
    given = [str(name).lower() for name in listed(schema, "type") or [schema.get("type")]]
    found = [_ALIASES.get(name, name) for name in given]
    return found if all(name in (*_TYPES, "integer") for name in found) else list(_TYPES)


def _is(value: Any, name: str) -> bool:
    if name == "integer":
        return _is(value, "number") and value % 1 == 0
    return name == ("null" if value is None else _ALIASES[type(value).__name__].replace("integer", "number"))


def _among(value: Any, others: list[Any]) -> bool:
    def typed(each: Any) -> Any:
        """To Python, True is 1."""
        if isinstance(each, dict):
            return {key: typed(item) for key, item in each.items()}
        return list(map(typed, each)) if isinstance(each, list) else (each, isinstance(each, bool))

    return any(value == other and typed(value) == typed(other) for other in others)


def _both(one: Json, other: Json) -> Json | None:
    """What two variants have in common, or a little more."""
    types = {one["type"], other["type"]}
    if len(types) > 1 and types != {"integer", "number"}:
        return None
    ours, theirs = mapped(one, "properties"), mapped(other, "properties")
    needed = list(dict.fromkeys(required(one) + required(other)))
    both: Json = one | other | {"type": min(types), "required": needed}
    if ours:
        shared = {key: _all_of(ours[key], theirs[key]) for key in ours if key in theirs}
        both["properties"] = ours | theirs | shared
    if not (enums := list(filter(None, (listed(one, "enum"), listed(other, "enum"))))):
        return both
    kept = [
        each for each in enums[0] if _is(each, both["type"]) and (not enums[1:] or _among(each, enums[1]))
    ]
    return both | {"enum": kept} if kept else None


def _all_of(*schemas: Any) -> Json:
    """Flat and short, or it would grow with each part of a long allOf."""
    parts: list[Any] = []
    for each in schemas:
        parts += listed(each, "allOf") if isinstance(each, dict) and each.keys() == {"allOf"} else [each]
    return {"allOf": parts[:_MAX_SHARED]}


def _counted(found: int, schema: Json, what: str) -> bool:
    most = count(schema, f"max{what}")
    return (count(schema, f"min{what}") or 0) <= found and (most is None or found <= most)


def _number_fits(value: float, schema: Json) -> bool:
    for keyword, holds in BOUNDS.items():
        bound: Any = schema.get(keyword)
        if bound is True:  # in draft 4, exclusiveMinimum only says how to read minimum
            bound = schema.get(keyword.removeprefix("exclusive").lower())
        if _is(bound, "number") and not holds(value, bound):
            return False
    step: Any = schema.get("multipleOf")
    if not (_is(step, "number") and step > 0):
        return True
    if _is(value, "integer") and _is(step, "integer"):
        return int(value) % int(step) == 0
    times = value / step  # 0.3 / 0.1 isn't quite 3
    return bool(abs(times - round(times)) <= 4 * sys.float_info.epsilon * abs(times))


def _matches(pattern: Any, text: str) -> bool | None:
    """None for what isn't a pattern."""
    try:
        if "(?m" not in pattern:  # Python's $ also matches before a last line break
            pattern = _PATTERN_PARTS.sub(lambda part: r"\Z" if part[1] else part[0], pattern)
        return bool(regex.search(pattern, text, timeout=_PATTERN_SECONDS))
    except TimeoutError:
        return False
    except (regex.error, TypeError, RecursionError):
        return None
