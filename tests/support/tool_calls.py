"""Each family's way to write a tool call, and texts with the arguments that they stand for."""

import ast
import datetime
import enum
from typing import Annotated, Literal

import pydantic

from support.templates import HERMES, each_argument, with_calls

_JSON_OR_STR = (
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}"
)
_GEMMA_VALUE = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ write(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ write(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_KEYWORDS = each_argument("{{ key }}={{ ([value] | string)[1:-1] }}{{ ', ' if not loop.last }}")
# A template that writes calls as the family's own does, and its special tokens.
WRITERS = {
    "hermes": (HERMES, ["<tool_call>", "</tool_call>"]),
    "llama 3": (with_calls('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'), []),
    "llama 3.2": (with_calls("[{{ f.name }}(" + _KEYWORDS + ")]"), []),
    "mistral": (with_calls("[TOOL_CALLS][{{ f | tojson }}]"), ["[TOOL_CALLS]"]),
    "ministral": (
        with_calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
    ),
    "lfm2": (
        with_calls("<|tool_call_start|>[{{ f.name }}(" + _KEYWORDS + ")]<|tool_call_end|>"),
        ["<|tool_call_start|>", "<|tool_call_end|>"],
    ),
    "qwen3.5": (
        with_calls(
            "<tool_call>\n<function={{ f.name }}>\n"
            + each_argument("<parameter={{ key }}>\n" + _JSON_OR_STR + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        [],
    ),
    "minicpm5": (
        with_calls(
            '<function name="{{ f.name }}">'
            + each_argument(
                """<param name="{{ key }}">"""
                "{{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}</param>"
            )
            + "</function>"
        ),
        ["<function", "</function>", "<param", "</param>"],
    ),
    "glm": (
        with_calls(
            "<tool_call>{{ f.name }}"
            + each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + _JSON_OR_STR + "</arg_value>")
            + "</tool_call>"
        ),
        [],
    ),
    "gemma 4": (
        _GEMMA_VALUE + with_calls("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"),
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
}


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def taking(schema):
    """A tool whose one argument is a."""
    return tool({"type": "object", "properties": {"a": schema}, "required": ["a"], "$defs": _DEFINITIONS})


class Level(enum.StrEnum):
    ONE, TWO = "1", "2"


class Step(pydantic.BaseModel):
    kind: Literal["step"]
    then: list["Step"] = []


class Stop(pydantic.BaseModel):
    kind: Literal["stop"]


class Ticket(pydantic.BaseModel):
    title: Annotated[str, pydantic.Field(max_length=20)]
    level: Level
    note: str | None
    code: Annotated[str, pydantic.Field(pattern=r"^\d+/[a-z]$")]
    size: Annotated[int, pydantic.Field(gt=0, le=2**63 - 1)]
    plan: Annotated[Step | Stop, pydantic.Field(discriminator="kind")]
    tags: set[str] = set()
    at: tuple[float, bool] | None = None
    counts: dict[str, int] = {}
    day: datetime.date | None = None
    file: pydantic.FilePath | None = None


# In another order than the schema's.
TICKET = {
    "size": 1234567890123456789,
    "note": None,
    "file": "a <long> name",
    "title": "<b>é</b> 'x' \"y\"\n\\",
    "plan": {"then": [{"kind": "step"}], "kind": "step"},
    "level": "1",
    "tags": ["a", "12"],
    "at": [-1.5, True],
    "counts": {"k": 1},
    "code": "12/a",
    "day": "2025-03-04",
}
# What zod 4 writes for an email, an integer, a record and a nullable enum.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "to": {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$"},
        "n": {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
        "by": {
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "number"},
        },
        "how": {"anyOf": [{"type": "string", "enum": ["none", "all"]}, {"type": "null"}]},
    },
    "required": ["to", "n"],
    "additionalProperties": False,
}
MAIL = {"how": "none", "to": "a.b@c.de", "by": {"x": 0.5}, "n": -3}
# So few values fit it that a model which says anything comes to an end.
BOUNDED = {
    "type": "object",
    "properties": {
        "priority": {"enum": ["low", "high"]},
        "id": {"const": 1234567890123456789},
        "n": {"type": "integer", "minimum": 3, "maximum": 12},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "at": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 1, "maxItems": 2},
    },
    "required": ["priority", "id", "n", "code", "at"],
}

_DEFINITIONS = {"level": {"type": "string", "enum": ["1", "2"]}, "Of<é>": {"type": "integer"}}
_DEFINITIONS |= {"a": {"$anchor": "flag", "type": "boolean"}, "b": {"$id": "Nothing", "type": "null"}}
_TEXT, _NULL = {"type": "string"}, {"type": "null"}
# An argument's schema, its text between XML's tags, and its value.
TYPED = [
    ({"anyOf": [_TEXT, _NULL]}, "None", None),
    ({"type": ["string", "null"]}, "null", None),
    (_TEXT | {"nullable": True}, "None", None),
    (_TEXT, "None", "None"),
    ({"enum": ["None", None]}, "None", "None"),
    ({"$ref": "#/$defs/level"}, "1", "1"),
    ({"allOf": [{"$ref": "#/$defs/level"}]}, "2", "2"),
    ({"anyOf": [{"$ref": "#/$defs/level"}, _NULL]}, "1", "1"),
    ({"oneOf": [_TEXT, _NULL]}, "12345", "12345"),
    ({"const": "true"}, "true", "true"),
    ({"enum": [1, "a"]}, "1", 1),
    ({"type": ["string", "number"]}, "1.10", "1.10"),
    ({"anyOf": [_TEXT, {"type": "array"}]}, '["a"]', ["a"]),
    ({"type": "object"}, "{'b': [True, None]}", {"b": [True, None]}),
    ({"type": "boolean"}, "TRUE", True),
    ({"type": "int"}, " 007 ", 7),
    (_TEXT, "a </function> <parameter=b>", "a </function> <parameter=b>"),
    ({}, '["Oslo", TRUE]', '["Oslo", TRUE]'),
    ({}, r'["\ud83d"]', r'["\ud83d"]'),
    ({"type": ["string", "integer"]}, str(2**64), str(2**64)),
    ({"type": "integer"}, "-0", 0),
    # To JSON Schema's patterns, $ is the very end.
    ({"type": "string", "pattern": "^[$a]+$"}, "a$\n", "a$"),
]
_CLOSED = {
    "oneOf": [{"properties": {"b": {"const": 1}}}, {"required": ["c"]}],
    "unevaluatedProperties": False,
}
# An argument's schema, and values on both sides of it.
EDGES = {
    "a name with brackets": ({"$ref": "#/$defs/Of%3C%C3%A9%3E"}, [1, "a"]),
    "an anchor": ({"$ref": "#flag"}, [True, 1]),
    "an id": ({"$ref": "Nothing"}, [None, 1]),
    "a count as a float": ({"maxItems": 1.0}, [[1], [1, 2]]),
    "nearly a multiple": ({"multipleOf": 1}, [2.0, 1e-7, 1.0000001]),
    "a float as a bound": ({"maximum": 2.0**53}, [2**53, 2**53 + 1]),
    "unevaluated keys": (_CLOSED, [{"b": 1}, {"b": 1, "d": 1}, {"b": 2, "c": 1}]),
    "a bracket in a class": ({"pattern": "^[a[]+$"}, ["[a", "b"]),
    "escaped angles": ({"pattern": r"^\<a\>$"}, ["<a>", "a"]),
}
_AS_PYTHON = [
    *(
        "1_000",
        "-0x_fF",
        "0o17",
        "0b11",
        "+1_0.5e-1_0",
        ".5",
        "5.",
        "1E3",
        "18446744073709551615",
        "(1,)",
        "(1)",
    ),
    *(
        r'r"C:\new"',
        r"R'a\'b'",
        r'"\101\0\x41\u00e9\U0001F600"',
        "u'a' \"b\"",
        '"""a"b\n"""',
        "'a\\\nb'",
        "''",
    ),
]
# A literal and its value: what Python reads, and then the slips that it wouldn't.
LITERALS = [(text, ast.literal_eval(text.replace("(1,)", "[1]"))) for text in _AS_PYTHON]
LITERALS += [
    ("007", 7),
    (r'"\ud83d\ude00"', "😀"),
    (r"'C:\users'", r"C:\users"),
    ("'it's a dogs' day'", "it's a dogs' day"),
]
NOT_LITERALS = [
    "1__0",
    "1_",
    "0x",
    "1e999",
    "inf",
    "1j",
    "b'a'",
    "f'a'",
    "{1}",
    "1 + 1",
    r"'\ud83d'",
    r"'\N{BULLET}'",
]
NOT_LITERALS += ["18446744073709551616", r"'\U00110000'"]
