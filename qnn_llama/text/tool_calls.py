"""Finds tool calls in a reply, and writes them for a template that doesn't.

The syntaxes, each between its format's opening and closing:

    json       {"name": "find", "arguments": {"text": "a", "count": 2}}
    json_list  [{"name": "find", "arguments": {"text": "a", "count": 2}}]
    named      find[ARGS]{"text": "a", "count": 2}      with the closing after the name
    python     [find(text="a", count=2)]           after an opening, the brackets may be left out
    xml        <function=find><parameter=text>a</parameter><parameter=count>2</parameter></function>
               or with other tags
    braces     call:find{text:<|"|>a<|"|>,count:2}

JSON is understood from any model, bare or wrapped, since a schema can force it. Only a given tool is ever called,
and only with arguments that fit its schema.
"""

import html
import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qnn_llama.text import python_calls
from qnn_llama.text.exact_json import first_value, whole_value
from qnn_llama.text.schemas import Schema, listed
from qnn_llama.text.spec import CallFormat

Json = dict[str, Any]
# From a text and the place where a call may start: each call's name and arguments, and the place after them.
Found = tuple[list[tuple[Any, Any]], int]

_WRAPPER = r"(?:(?:<[\w|]+>|\[TOOL_CALLS\]|functools|```\w*)\s*)?"
_AFTER_CALL = re.compile(r"\s*(?:<\|?/[\w|]+>|```|;)|")
_IN_TAG = r"""([^<>"'\n]+)"""
_ENTITY = re.compile("&(?:amp|lt|gt|quot|apos);")
_NO_CALL = (ValueError, TypeError, RecursionError, OverflowError)  # how a reader refuses a text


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


def split_calls(text: str, schemas: Json, form: CallFormat) -> tuple[str, list[Json]]:
    """The text around the calls, and the calls in OpenAI's shape."""
    calls, content, done = [], "", 0
    for call in read_calls(text, schemas, form):
        content, done = content + text[done : call.start], call.end
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's template accepts only ids of nine letters and digits.
        calls.append({"id": secrets.token_hex(5)[:9], "type": "function", "function": function})
    return ((content + text[done:]).rstrip() if calls else text), calls


def parameters_of(tools: Sequence[Mapping[str, Any]]) -> Json:
    """Each tool's schema, by its name."""
    functions = (tool.get("function", tool) for tool in tools)
    return {each["name"]: each.get("parameters", each.get("input_schema")) for each in functions}


def read_calls(text: str, schemas: Json, form: CallFormat) -> Iterator[Call]:
    opening, own = re.escape(form.opening), _READERS.get(form.syntax)

    def fits(name: Any, given: Any) -> bool:
        return (
            name in schemas and isinstance(given, dict) and Schema(schemas[name]).fits(given, schemas[name])
        )

    if form.syntax == "xml":  # a model may forget the opening
        own_start = rf"(?:{opening}\s*)?" * bool(opening) + f"(?={_tag(form.tags[0])})"
    else:
        own_start = "(?!)" if not own else rf"{opening}\s*" if opening else rf"{_WRAPPER}(?=\[[\w.-]+\()"
    starts, position = re.compile(rf"(?P<own>{own_start})|{_WRAPPER}(?=[{{\[])"), 0
    while position < len(text) and (start := starts.search(text, position)):
        position = start.start() + 1
        for reader in (own, _json) if own and start["own"] is not None else (_json,):
            with suppress(*_NO_CALL):
                found, end = reader(text, start.end(), form, schemas)
                if found and all(fits(*call) for call in found):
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


def _json(text: str, position: int, form: CallFormat, schemas: Json) -> Found:
    value, end = first_value(text, position)
    listed = value if isinstance(value, list) else [value]
    items = [item if isinstance(item, dict) else {} for item in listed]
    pairs = [(item.get("name"), item.get("arguments", item.get("parameters"))) for item in items]
    return [(name, whole_value(given) if isinstance(given, str) else given) for name, given in pairs], end


def _named(text: str, position: int, form: CallFormat, schemas: Json) -> Found:
    head = _match(rf"([\w.-]+)(?:\[CALL_ID\]\w+)?{re.escape(form.closing)}\s*", text, position)
    arguments, end = first_value(text, head.end())
    return [(head[1], arguments)], end


def _python(text: str, position: int, form: CallFormat, schemas: Json) -> Found:
    return python_calls.read(text, position)


def _tag(text: str) -> str:
    """As a pattern that takes either kind of quotation mark, and doesn't need the line breaks."""
    return "".join({'"': "[\"']", "\n": r"\n?"}.get(letter, re.escape(letter)) for letter in text)


def _xml(text: str, position: int, form: CallFormat, schemas: Json) -> Found:
    function, after_name, parameter, after_key, value_end, end = map(_tag, form.tags)
    head, arguments = _match(function + _IN_TAG + after_name, text, position), {}
    name, position = head[1].strip(), head.end()
    schema, keys = Schema(schemas.get(name)), re.compile(rf"\s*{parameter}{_IN_TAG}{after_key}")
    cdata = re.compile(rf"(?s)\s*<!\[CDATA\[(.*?)\]\]>\s*{value_end}" if form.quote else "(?!)")
    while key := keys.match(text, position):
        quoted = cdata.match(text, key.end())
        value = quoted or re.compile(f"(?s)(.*?){value_end}").match(text, key.end())
        if not value or (not quoted and any(map(schema.names, keys.findall(value[1])))):
            # The model forgot to end the value.
            value = _match(rf"(?s)(.*?)(?=\n?(?:{parameter}|{end}))", text, key.end())
        plain = _ENTITY.sub(lambda found: html.unescape(found[0]), value[1])
        given = plain if form.quote and not quoted else value[1]
        arguments[key[1].strip()], position = _typed(given, key[1].strip(), schema), value.end()
    return [(name, arguments)], _match(rf"\s*{end}", text, position).end()


def _typed(text: str, key: str, tool: Schema) -> Any:
    """XML has no quotes, so only the tool's schema tells the text 12 from the number."""
    schema, readings = tool.argument(key), list[Any]()
    for read in (whole_value, python_calls.literal, _word):
        with suppress(*_NO_CALL):
            readings.append(read(text))
    # Where both fit, the text stays if the other would lose something, as 1.10 and 007 would, or if an enum has it.
    written = text.strip()
    is_exact = readings and (isinstance(readings[0], list | dict) or written in _spellings(readings[0]))
    is_listed = any(text in listed(each, "enum") for each in tool.variants(schema))
    readings.insert(1 if is_exact and not is_listed else 0, text)
    fitting = (each for each in (*readings, written) if tool.fits(each, schema))
    return next(fitting, text)


def _spellings(value: Any) -> tuple[str, ...]:
    return () if isinstance(value, str) else (_dump(value), str(value))


def _word(text: str) -> Any:
    """Such as TRUE. Anything longer may hold strings, whose case must stay."""
    return whole_value(_match(r"\s*[A-Za-z]+\s*\Z", text, 0)[0].lower())


def _braces(text: str, position: int, form: CallFormat, schemas: Json) -> Found:
    """Becomes a literal once its strings and keys have JSON's quotes."""
    head, quote = _match(r"call:([\w.-]+)(?=\{)", text, position), re.escape(form.quote)
    tokens = re.compile(rf"{quote}(.*?){quote}|([^\s,:{{}}\[\]]+)(?=:)|.", re.DOTALL)
    depth, converted = 0, ""
    for token in tokens.finditer(text, head.end()):
        converted += _dump(token[token.lastindex]) if token.lastindex else token[0]
        if not (depth := depth + {"{": 1, "}": -1}.get(token[0], 0)):
            return [(head[1], python_calls.literal(converted))], token.end()
    raise ValueError("cut short")


_READERS: dict[str, Callable[[str, int, CallFormat, Json], Found]] = {
    "named": _named,
    "python": _python,
    "xml": _xml,
    "braces": _braces,
}
