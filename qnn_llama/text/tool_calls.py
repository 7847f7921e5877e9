"""Finds tool calls in a reply, and writes them for a template that doesn't.

The syntaxes, each between its format's opening and closing:

    json       {"name": "find", "arguments": {"text": "a", "count": 2}}
    json_list  [{"name": "find", "arguments": {"text": "a", "count": 2}}]
    named      find[ARGS]{"text": "a", "count": 2}      with the closing after the name
    python     [find(text="a", count=2)]           after an opening, the brackets may be left out
    xml        <function=find><parameter=text>a</parameter><parameter=count>2</parameter></function>
    braces     call:find{text:<|"|>a<|"|>,count:2}

JSON is understood from any model, bare or wrapped, since a schema can force it. Only a given tool is ever called.
"""

import ast
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qnn_llama.text.spec import CallFormat

Json = dict[str, Any]
ToolList = Sequence[Mapping[str, Any]]
# From a text and the place where a call may start: each call's name and arguments, and the place after them.
Found = tuple[list[tuple[Any, Any]], int]

_WRAPPER = r"(?:(?:<[\w|]+>|\[TOOL_CALLS\]|functools|```\w*)\s*)?"
_AFTER_CALL = re.compile(r"\s*(?:<\|?/[\w|]+>|```|;)|")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_STRING_OR_LETTER = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.""", re.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_NO_CALL = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)  # how a reader refuses a text


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json
    start: int  # of the text that holds it, which the calls of one list share
    end: int


def before_any_call(text: str) -> str:
    """The start of a growing reply that is sure to be content."""
    start = re.split(r"[<{\[`]", text, maxsplit=1)[0]
    return re.sub(r"\bf(?:u|un|unc|unct|uncto|unctoo|unctool|unctools)?\s*$", "", start).rstrip()


def split_calls(text: str, tools: ToolList, form: CallFormat) -> tuple[str, list[Json]]:
    """The text around the calls, and the calls in OpenAI's shape."""
    calls, content, done = [], "", 0
    for call in read_calls(text, tools, form):
        content, done = content + text[done : call.start], call.end
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's template accepts only ids of nine letters and digits.
        calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
    return ((content + text[done:]).rstrip() if calls else text), calls


def read_calls(text: str, tools: ToolList, form: CallFormat) -> Iterator[Call]:
    functions = {each.get("name"): each for each in (tool.get("function", tool) for tool in tools)}
    opening, own = re.escape(form.opening), _READERS.get(form.syntax)
    own_start = "(?!)" if not own else rf"{opening}\s*" if opening else rf"{_WRAPPER}(?=\[[\w.-]+\()"
    starts, position = re.compile(rf"(?P<own>{own_start})|{_WRAPPER}(?=[{{\[])"), 0
    while position < len(text) and (start := starts.search(text, position)):
        position = start.start() + 1
        for reader in (own, _json) if own and start["own"] is not None else (_json,):
            with suppress(*_NO_CALL):
                found, end = reader(text, start.end(), form, functions)
                if found and all(name in functions and isinstance(given, dict) for name, given in found):
                    json.dumps(found, allow_nan=False)  # Python's literals include sets and bytes
                    closing = form.closing and re.compile(rf"\s*{re.escape(form.closing)}").match(text, end)
                    position = (closing or _match(_AFTER_CALL, text, end)).end()
                    yield from (Call(name, given, start.start(), position) for name, given in found)
                    break


def write_calls(calls: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    """As the model would have written them. Every template with another syntax than these writes its own."""
    functions = [call.get("function", call) for call in calls]
    if form.syntax == "python":
        parts = [f"[{', '.join(map(_python_call, functions))}]"]
    else:
        objects = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        parts = [_dump(objects)] if form.syntax == "json_list" else list(map(_dump, objects))
    return "\n".join(form.opening + part + form.closing for part in parts)


def _python_call(function: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{key}={_dump(value)}" for key, value in function["arguments"].items())
    return f"{function['name']}({arguments})"


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _match(pattern: str | re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, position)):
        raise ValueError("not a call")
    return found


def _json(text: str, position: int, form: CallFormat, functions: Json) -> Found:
    value, end = json.JSONDecoder().raw_decode(text, position)
    listed = value if isinstance(value, list) else [value]
    items = [item if isinstance(item, dict) else {} for item in listed]
    pairs = [(item.get("name"), item.get("arguments", item.get("parameters"))) for item in items]
    return [(name, json.loads(given) if isinstance(given, str) else given) for name, given in pairs], end


def _named(text: str, position: int, form: CallFormat, functions: Json) -> Found:
    head = _match(rf"([\w.-]+)(?:\[CALL_ID\]\w+)?{re.escape(form.closing)}\s*", text, position)
    arguments, end = json.JSONDecoder().raw_decode(text, head.end())
    return [(head[1], arguments)], end


def _python(text: str, position: int, form: CallFormat, functions: Json) -> Found:
    """Python's own parser would refuse a name such as get-time, or an argument named from."""
    listed = text.startswith("[", position)
    found, position = [], position + listed
    while head := re.compile(r"[\s,]*([\w.-]+)\(").match(text, position):
        arguments, position = {}, head.end()
        while key := re.compile(r"[\s,]*([\w.-]+)\s*=").match(text, position):
            arguments[key[1]], position = _literal(text, key.end())
        found.append((head[1], arguments))
        position = _match(r"[\s,]*\)", text, position).end()
    return found, _match(r"[\s,]*\]", text, position).end() if listed else position


def _literal(text: str, position: int) -> tuple[Any, int]:
    """An argument's value, which is only parsed and never run, and the place after it."""
    depth, source = 0, ""
    for token in _STRING_OR_LETTER.finditer(text, position):
        if not depth and token[0] in (",", ")"):
            return ast.literal_eval(_JsonWords().visit(ast.parse(source.strip(), mode="eval"))), token.start()
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        # Models break lines in strings.
        source += token[0].replace("\n", "\\n") if len(token[0]) > 1 else token[0]
    raise ValueError("cut short")


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _xml(text: str, position: int, form: CallFormat, functions: Json) -> Found:
    head, arguments = _match(r"<function=([^>\n]+)>", text, position), {}
    properties = (functions.get(head[1], {}).get("parameters") or {}).get("properties") or {}
    position = head.end()
    while parameter := _PARAMETER.match(text, position):
        arguments[parameter[1]] = _typed(parameter[2], properties.get(parameter[1]))
        position = parameter.end()
    return [(head[1], arguments)], _match(r"\s*</function>", text, position).end()


def _typed(text: str, schema: Any) -> Any:
    """XML has no quotes, so only the tool's schema tells the text 12 from the number."""
    options = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    is_text = any("string" in each.get("type", ()) or text in each.get("enum", ()) for each in options)
    if not is_text:
        with suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def _braces(text: str, position: int, form: CallFormat, functions: Json) -> Found:
    """Becomes JSON once its strings and keys have JSON's quotes."""
    head, quote = _match(r"call:([\w.-]+)(?=\{)", text, position), re.escape(form.quote)
    tokens = re.compile(rf"{quote}(.*?){quote}|([^\s,:{{}}\[\]]+)(?=:)|.", re.DOTALL)
    depth, converted = 0, ""
    for token in tokens.finditer(text, head.end()):
        converted += _dump(token[token.lastindex]) if token.lastindex else token[0]
        if not (depth := depth + {"{": 1, "}": -1}.get(token[0], 0)):
            return [(head[1], json.loads(converted))], token.end()
    raise ValueError("cut short")


_READERS: dict[str, Callable[[str, int, CallFormat, Json], Found]] = {
    "named": _named,
    "python": _python,
    "xml": _xml,
    "braces": _braces,
}
