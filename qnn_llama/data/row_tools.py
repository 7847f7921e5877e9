"""A row's tools and calls, however a data set spells them, in OpenAI's form."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

Object = dict[str, Any]
_STRING = r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def encodable(text: str) -> str:
    """Scraped data has halves of surrogate pairs, which no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_json(value: Any) -> str:
    return encodable(json.dumps(value, ensure_ascii=False, default=list))


def parsed(text: str) -> Any:
    """A string of JSON or, from pandas, of Python. Anything else stays as it is."""
    for parse in (json.loads, _python_value):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(as_json(parse(text)))
    return text


def objects(value: Any) -> list[Object]:
    """One or more objects, perhaps as a string. Anything else gives none."""
    if isinstance(value, str):
        value = parsed(value)
    elif value:
        value = json.loads(as_json(value))
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _python_value(text: str) -> Any:
    """NumPy prints an array's items without commas. No string can hold such a line break."""
    if not re.match(r"\s*[\[{]", text):
        return None
    # Python would join the strings of ['a' 'b'] into one.
    items = re.sub(_STRING + r"(\s+(?=['\"]))?", lambda found: found[1] + ", " * bool(found[2]), text.strip())
    return ast.literal_eval(items.replace("}\n {", "}, {"))


def read_tools(value: Any) -> list[Object]:
    """Nothing for a column of that name that holds something else."""
    given = [tool for each in objects(value) for tool in objects(each.get("functionDeclarations")) or [each]]
    functions = [(objects(tool.get("function")) or [tool])[0] for tool in given]
    if not all(isinstance(function.get("name"), str) for function in functions):
        return []
    renamed = {"input_schema": "parameters"}
    return [
        {"type": "function", "function": {renamed.get(k, k): v for k, v in function.items() if k != "type"}}
        for function in functions
    ]


def read_calls(value: Any) -> list[Object]:
    """`value` must hold at least one."""
    calls = []
    for call in objects(value) or [{}]:
        (function, *_) = objects(call.get("function")) or [call]
        given: Any = next(filter(None, map(function.get, ("arguments", "parameters", "input", "args"))), {})
        if not isinstance(function.get("name"), str) or len(arguments := objects(given)) != 1:
            raise ValueError(f'{value!r:.80} isn\'t a tool call. Give {{"name": text, "arguments": object}}')
        named = {"name": function["name"], "arguments": arguments[0]}
        identified = {"id": call["id"]} if call.get("id") else {}
        calls.append({"type": "function", "function": named} | identified)
    return calls


def calls_in(text: str) -> tuple[str, list[Object]]:
    """The words and the calls of a turn that only calls: JSON, perhaps after reasoning or between tags."""
    if tagged := _TAGGED_CALL.findall(text):
        return _TAGGED_CALL.sub("", text).strip(), [call for each in tagged for call in read_calls(each)]
    reasoning, closing, calls = text.partition("</think>") if "<think>" in text[:20] else ("", "", text)
    return reasoning + closing, read_calls(calls)
