"""Finds a keyword of a tool's schema whose value can't be read, and so would hold nothing.

It is looser than JSON Schema, for what clients write: null, older drafts' booleans, and bare maps of arguments.
"""

from collections.abc import Callable
from typing import Any

_COUNTS = " ".join(f"min{what} max{what}" for what in ("Length", "Items", "Properties", "Contains"))
_KINDS: list[tuple[str, str, Callable[[Any], bool]]] = [
    ("minimum maximum multipleOf", "a number", lambda value: type(value) in (int, float)),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: type(value) in (int, float, bool)),
    (_COUNTS, "a count", lambda value: type(value) in (int, float) and value >= 0 and value % 1 == 0),
    ("enum anyOf oneOf allOf prefixItems", "a list", lambda value: type(value) is list),
    ("required", "a list", lambda value: type(value) in (list, bool)),
    ("pattern", "text", lambda value: type(value) is str),
    ("uniqueItems additionalProperties", "true or false", lambda value: type(value) is bool),
    ("parameters input_schema properties items", "an object", lambda value: type(value) in (list, bool)),
]
_RULES = {keyword: (kind, fits) for keywords, kind, fits in _KINDS for keyword in keywords.split()}
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_PARTS = ("parameters", "input_schema", "items", "prefixItems", "additionalItems", "additionalProperties")
_LOGIC = ("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains", "propertyNames")


def malformed_keyword(function: dict[str, Any]) -> str | None:
    """What is wrong in the schema of a tool's function, if anything is."""
    waiting: list[Any] = [{key: function.get(key) for key in ("parameters", "input_schema")}]
    while waiting:
        if isinstance(schema := waiting.pop(), list):
            waiting += schema
        for keyword, value in schema.items() if isinstance(schema, dict) else ():
            if keyword in _RULES and not isinstance(value, dict | None) and not _RULES[keyword][1](value):
                return f"{keyword} must be {_RULES[keyword][0]}, and is {value!r:.80}"
            if keyword in _MAPS and isinstance(value, dict):
                waiting += value.values()
            elif keyword in _PARTS + _LOGIC:
                waiting.append(value)
    return None
