"""Messages and tools as clients give them, in the one form that templates read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.text.schemas.keywords import malformed_keyword

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

# Of UTF-8, in a prompt, or the part of a conversation that the model sees. That is about 250,000 tokens.
# Tokenizing takes up to 450 times as much memory.
MAX_TEXT_BYTES = 2**20
_MESSAGE_FORM = 'Give a message as text, or a list of {"role": text, "content": text}.'


def check_length(*texts: str) -> None:
    """Comes before tokenizing, which would run out of memory first."""
    size = sum(len(text if len(text) > MAX_TEXT_BYTES else text.encode(errors="replace")) for text in texts)
    if size > MAX_TEXT_BYTES:
        raise ContextOverflow(
            f"The text has over {MAX_TEXT_BYTES:,} bytes, more than any context holds. Shorten it."
        )


def checked_messages(messages: Any) -> list[dict[str, Any]]:
    """A copy as plain JSON values. A message may also be an object of OpenAI's client."""
    if not (isinstance(messages, Sequence) and messages):
        raise UsageError(_MESSAGE_FORM)
    checked = [_message(each.model_dump() if hasattr(each, "model_dump") else each) for each in messages]
    return list(_copy(checked, "The messages"))


def text_of(message: Message) -> str:
    """Content is text, unless it has images. Then it is a list of parts."""
    if isinstance(content := message["content"], str):
        return content
    return "\n".join(part["text"] for part in content if part["type"] == "text")


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")


def is_text(part: Mapping[str, Any]) -> bool:
    """Its type decides, since some clients send every kind of part with an empty text."""
    if not part.get("type"):
        return isinstance(part.get("text"), str) and not any(part[key] for key in part if key != "text")
    return isinstance(part.get("text"), str) and part["type"] in ("text", "input_text", "output_text")


def image_keys(messages: Sequence[Message]) -> list[str]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part["id"] for parts in lists for part in parts if part["type"] == "image"]


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    if isinstance(tools, Sequence) and any(map(callable, tools)):
        from transformers.utils import get_json_schema  # describes a function by its type hints and docstring

        tools = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    if tools and not (isinstance(tools, Sequence) and all(map(_function, tools))):
        raise UsageError('Give tools as a list of {"type": "function", "function": {"name": text, ...}}.')
    copied: list[dict[str, Any]] = _copy(tools or [], "The tools", allow_nan=False)
    for function in (tool.get("function", tool) for tool in copied):
        if problem := malformed_keyword(function):
            raise UsageError(f"In the schema of the tool {function['name']}, {problem}. Correct it.")
    return copied or None


def _message(message: Any) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise UsageError(_MESSAGE_FORM)
    # Templates test whether a key is there, so one with no value must not be.
    fields = {key: value for key, value in message.items() if value is not None and value != []}
    if "content" not in message and "tool_calls" not in fields:
        raise UsageError(_MESSAGE_FORM)
    if "tool_calls" in fields:
        calls = fields["tool_calls"]
        fields["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, Sequence) else [None])]
    return fields | {"content": _content(fields.get("content", ""), message["role"])}


def _content(content: Any, role: str) -> str | list[Mapping[str, Any]]:
    if isinstance(content, str):
        return content
    if not (isinstance(content, Sequence) and all(isinstance(part, Mapping) for part in content)):
        raise UsageError(_MESSAGE_FORM)
    texts = list(map(is_text, content))
    parts = [
        {"type": "text", "text": p["text"]} if text else p for p, text in zip(content, texts, strict=True)
    ]
    if all(texts):
        return text_of({"content": parts})
    if role not in ("user", "tool") or sum(texts) + sum(map(is_image, parts)) < len(parts):
        raise UsageError("A message has only text parts, and a user's also images. Leave the others out.")
    return parts


def _function(tool: Any) -> Mapping[str, Any] | None:
    """Of a tool or a call, wrapped as OpenAI does it or not. None unless it has a name."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) and isinstance(function.get("name"), str) else None


def _call(call: Any) -> dict[str, Any]:
    """Arguments are JSON text on the wire, and templates expect the object."""
    if not (function := _function(call)):
        raise UsageError('Give tool_calls as a list of {"function": {"name": text, "arguments": object}}.')
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise UsageError(f"The arguments of a call of {function['name']} aren't a JSON object. Correct them.")
    parsed = {"name": function["name"], **function, "arguments": arguments}
    return {**call, "function": parsed} if "function" in call else parsed


def _copy(value: Any, name: str, allow_nan: bool = True) -> Any:
    try:
        return json.loads(json.dumps(value, default=dict, allow_nan=allow_nan))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} hold more than JSON can ({error}). Give only plain values.") from None
