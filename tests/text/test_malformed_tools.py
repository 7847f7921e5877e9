"""A limit that can't be read would hold nothing, so its tool is refused."""

import math

import jsonschema
import pytest

from qnn_llama import UsageError
from qnn_llama.text.messages import checked_tools
from support.tool_calls import taking, tool

MALFORMED = [
    {"maximum": "5"},
    {"exclusiveMinimum": "0"},
    {"minimum": True},
    {"multipleOf": [2]},
    {"maxLength": "10"},
    {"minItems": -1},
    {"maxProperties": 1.5},
    {"enum": "low, high"},
    {"required": "a"},
    {"anyOf": "string"},
    {"properties": "a"},
    {"pattern": 5},
    {"uniqueItems": "true"},
    {"additionalProperties": "false"},
]


@pytest.mark.parametrize("schema", MALFORMED, ids=str)
def test_a_keyword_with_the_wrong_kind_of_value_is_named(schema):
    (keyword,) = schema
    for outer in (schema, {"items": schema}, {"oneOf": [{}, schema]}, {"$defs": {"b": schema}}):
        with pytest.raises(jsonschema.SchemaError):
            jsonschema.Draft202012Validator.check_schema(outer)
        with pytest.raises(UsageError, match=f"tool f.*{keyword} must be"):
            checked_tools([taking(outer)])


@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_a_number_that_json_lacks_is_refused(number):
    with pytest.raises(UsageError, match="more than JSON can"):
        checked_tools([taking({"maximum": number})])


def test_a_schema_given_as_text_is_refused():
    with pytest.raises(UsageError, match="parameters must be"):
        checked_tools([tool('{"type": "object"}')])


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"maximum": {"type": "string"}, "enum": True}},
        {"properties": {"a": {"default": {"maximum": "5"}, "const": {"enum": 1}, "maxLength": 5.0}}},
        {"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}},  # draft 4
        {"properties": {"a": {"required": True}}},  # draft 3
        {"properties": {"a": {"enum": None, "maximum": None}}},  # as Google's client dumps them
        {"maximum": {"type": "int"}, "pattern": {"type": "str"}},  # xLAM lists only the arguments
        {"properties": []},  # PHP's empty object
        None,
    ],
    ids=str,
)
def test_what_clients_write_is_taken(parameters):
    assert checked_tools([tool(parameters)]) == [tool(parameters)]
