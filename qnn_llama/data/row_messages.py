"""A row's messages, however a data set spells them, in OpenAI's form."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qnn_llama.data.row_images import Part, image_part
from qnn_llama.data.row_tools import as_json, calls_in, encodable, read_calls

# A message has a role and content, and may have tool_calls and reasoning_content. The first one also holds the
# row's tools, template_args and also_right (more right answers). Content is text or, if it has images, a list of parts.
Message = dict[str, Any]
Conversation = tuple[Message, ...]

_CALLERS = ("function_call", "tool_call")  # roles whose text is a call
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_CONTENTS = ("content", "value", "text", "parts")
_CALLS = ("tool_calls", "function_call")
_REASONINGS = ("reasoning_content", "reasoning", "thinking")
_KEYS = frozenset(("role", "from", "tool_call_id", "name", *_CONTENTS, *_CALLS, *_REASONINGS))
# By a part's type or, in Gemini's form, by its only key.
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "functionCall"), "call"),
    **dict.fromkeys(("tool_result", "functionResponse"), "result"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "video", "video_url"), "other"),
    **dict.fromkeys(("file", "input_file", "fileData", "inlineData", "redacted_thinking"), "other"),
}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def named_role(message: Message) -> str:
    return str(message.get("role") or message.get("from")).strip().lower().replace("-", "_")


@dataclass(frozen=True)
class MessageReader:
    """Raises ValueError for a message that it can't read."""

    images_in: Path | None  # the folder that images' paths start from. Without it, images count as unused
    leave_unused: Callable[[str], None]

    def turns(self, role: str, value: Any) -> Conversation:
        """Of a column's value. `role` says whose it is, unless it holds messages."""
        if is_message(value) and named_role(value) in ROLES:
            value = [value]
        elif not is_conversation(value):
            value = [] if value is None else [{"role": role, "content": value}]
        turns: list[Message] = []
        for given in value:
            for message in self._messages(given):
                if named_role(given) in _CALLERS and turns and turns[-1]["role"] == "assistant":
                    message = _one_turn(turns.pop(), message)
                turns.append(message)
        return tuple(turns)

    def text(self, content: Any) -> str:
        """Content parts give their text. Other structures count as their JSON."""
        if _is_parts(content):
            return "\n".join(part["text"] for part in self._shown(content) if part["type"] == "text")
        if content is None:
            return ""
        return encodable(content) if isinstance(content, str) else as_json(content)

    def _messages(self, message: Message) -> Iterator[Message]:
        """Several, if it holds tools' results as parts."""
        if (role := named_role(message)) not in ROLES:
            raise ValueError(f"a message has the role {role!r:.40}. Use system, user, assistant or tool")
        if not message.keys() & {*_CONTENTS, *_CALLS}:
            raise ValueError(f"a message has only the keys {list(message)[:8]}. It needs content")
        for key in message.keys() - _KEYS:
            if message[key] and isinstance(message[key], str | list | dict):
                self.leave_unused(key)
        parts = [part for key in _CONTENTS for part in _as_parts(key, message.get(key))]
        results, called, thoughts = (
            [part for part in parts if _kind(part) == kind] for kind in ("result", "call", "reasoning")
        )
        for result in (part.get("functionResponse", part) for part in results):
            names = {"tool_call_id": result.get("tool_use_id"), "name": result.get("name")}
            yield from self._messages(
                {"role": "tool", "content": _held(result, "content", "response")} | names
            )
        if results and len(results) == len(parts):
            return
        shown = self._shown([part for part in parts if _kind(part) not in ("result", "call", "reasoning")])
        text = "\n".join(filter(None, (part.get("text") for part in shown)))
        given = [*map(message.get, _CALLS), *(_held(p, "functionCall", "tool_call") or p for p in called)]
        calls = [call for each in given if each not in (None, "", "[]", [], {}) for call in read_calls(each)]
        if role in _CALLERS and not calls:
            text, calls = calls_in(text)
        reasonings = [
            *map(message.get, _REASONINGS),
            *(_held(part, *_REASONINGS, "text") for part in thoughts),
        ]
        more = {"tool_calls": calls, "reasoning_content": self.text(next(filter(None, reasonings), None))}
        if ROLES[role] == "tool":
            more |= {key: self.text(message.get(key)) for key in ("tool_call_id", "name")}
        content = shown if any(part["type"] != "text" for part in shown) else text
        yield {"role": ROLES[role], "content": content} | {key: each for key, each in more.items() if each}

    def _shown(self, parts: list[Part]) -> list[Part]:
        """Their texts and images, as a session takes them."""
        shown = []
        for part in parts:
            if _kind(part) == "text" and (text := _held(part, "text", "content")) is not None:
                shown.append({"type": "text", "text": self.text(text)})
            elif _kind(part) == "image" and self.images_in:
                shown.append(image_part(part, self.images_in))
            else:
                self.leave_unused(_type(part))
        return shown


def _one_turn(first: Message, second: Message) -> Message:
    """ms-swift gives each call of a turn a message of its own."""
    calls = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return second | first | {"content": first["content"] or second["content"], "tool_calls": calls}


def _held(part: Part, *keys: str) -> Any:
    """LLaMA-Factory keeps every kind of part's content in "value"."""
    return next((part[key] for key in (*keys, "value") if part.get(key) is not None), None)


def _as_parts(key: str, content: Any) -> list[Part]:
    if key == "parts" and isinstance(content, list):
        content = [{"text": each} if isinstance(each, str) else each for each in content]
    if _is_parts(content):
        return list(content)
    return [] if content is None else [{"text": content}]


def _type(part: Part) -> str:
    keys = [key for key in part if part[key] is not None] or list(part)  # `datasets` pads with nulls
    return str(part.get("type") or (keys[0] if len(keys) == 1 else "")).strip()


def _kind(part: Part) -> str | None:
    return _PART_KINDS.get(_type(part))


def _is_parts(content: Any) -> bool:
    """Unlike an answer that is a list of objects, such as [{"text": "Paris", "type": "city"}]."""
    if not (isinstance(content, list) and content and all(isinstance(part, dict) for part in content)):
        return False
    return all(map(_kind, content)) or any(p.get("type") == "text" and _held(p, "text") for p in content)
