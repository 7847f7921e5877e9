"""A row of a data set, in any of the usual forms, as a text or a conversation."""

import json
from pathlib import Path
from typing import Any

from qnn_llama.data.row_images import IMAGE_COLUMNS, image_part, images_of, with_images
from qnn_llama.text.messages import text_of

# A message has a role and content, and may have tool_calls. The first one also holds the row's tools, if any.
# Content is text or, if it has images, a list of parts.
Message = dict[str, Any]
Conversation = tuple[Message, ...]
Document = str | Conversation

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
# Column names. All requests that a row has are joined; of the others, the first that it has is taken.
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_REQUESTS = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "context")
_ANSWERS = (
    *("output", "completion", "response", "answer", "chosen", "solution", "assistant", "reply", "target"),
    "expected",
)
_TEXTS = ("text", "content")
COLUMNS = frozenset((*_CONVERSATIONS, *_SYSTEMS, *_REQUESTS, *_ANSWERS, *_TEXTS))
# Columns that describe a row, and so can't be its answer under another name.
_DESCRIPTIONS = {
    *("", "id", "index", "uuid", "prompt_id", "url", "source", "split", "category", "lang", "language"),
    *("meta", "metadata"),
}
_CONTENTS = ("content", "value", "text", "parts")
_MESSAGE_KEYS = frozenset(("role", "from", "tool_calls", "function_call", "tool_call_id", "name", *_CONTENTS))
_NEEDED = (
    "It needs messages, conversations, text, or a request and its answer, such as prompt and completion. "
    "Rename the columns"
)


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def has_text(document: Document) -> bool:
    if isinstance(document, str):
        return bool(document.strip())
    return any(text_of(m).strip() or "tool_calls" in m or images_of([m]) for m in document)


def without_tools(conversation: Conversation) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages and the tools, as a chat template takes them."""
    first = dict(conversation[0])
    tools = first.pop("tools", None)
    return [first, *conversation[1:]], tools


def as_plain_messages(conversation: Conversation) -> list[Message]:
    """For a template that knows no tools: they and their calls become JSON in the messages' text."""

    def text(message: Message) -> str:
        before, after = (_json(message[key]) if key in message else "" for key in ("tools", "tool_calls"))
        return "\n".join(filter(None, (before, text_of(message), after)))

    return [{"role": message["role"], "content": text(message)} for message in conversation]


class RecordReader:
    """Raises ValueError for a row that it can't read, and remembers which columns it left unused."""

    def __init__(self, images_in: Path | None = None) -> None:
        """`images_in` is the folder that images' paths start from. Without it, images count as unused."""
        self._images_in = images_in
        self.unused: dict[str, None] = {}  # in the order in which they were met

    def document(self, row: Any) -> Document:
        if row is None or isinstance(row, str):
            return self._text(row)
        if is_conversation(row):
            return self._turns("user", row)
        if isinstance(row, dict):
            return self._record({column_name(key): value for key, value in row.items()})
        if isinstance(row, list) and len(row) > 1:
            raise ValueError(f"a row has {len(row)} values and no column names. {_NEEDED}, and save them too")
        if isinstance(row, list):
            return self.document(row[0] if row else None)
        raise ValueError(f"{row!r:.80} is neither text nor a conversation. Remove it")

    def leave_unused(self, name: str) -> None:
        if len(self.unused) < 100:
            self.unused[name[:40]] = None

    def _record(self, record: dict[str, Any]) -> Document:
        left = {key: value for key, value in record.items() if not _is_blank(key, value)}
        names = ", ".join(map(repr, list(record)[:12]))
        if record and not record.keys() & COLUMNS:
            raise ValueError(f"a row has only the columns {names}. {_NEEDED}")
        document = self._take_document(left)
        if document and not isinstance(document, str) and (tools := _objects(left.get("tools"))):
            document = (document[0] | {"tools": tools}, *document[1:])
            del left["tools"]
        column = next((key for key in IMAGE_COLUMNS if key in left), None)
        if column and self._images_in and document and not isinstance(document, str):
            document = with_images(document, left.pop(column), self._images_in)
        unused = [key for key, value in left.items() if key and isinstance(value, str | list | dict)]
        unanswered = not isinstance(document, str) and document and document[-1]["role"] != "assistant"
        if unanswered and not record.keys() & {*_ANSWERS, *_CONVERSATIONS} and set(unused) - _DESCRIPTIONS:
            raise ValueError(f"a row has the columns {names}, of which none is known as an answer. {_NEEDED}")
        for key in unused:
            self.leave_unused(key)
        return document

    def _take_document(self, left: dict[str, Any]) -> Document:
        """Removes from `left` what it uses."""

        def take(keys: tuple[str, ...]) -> Any:
            return next((left.pop(key) for key in keys if key in left), None)

        if (asked := take(_CONVERSATIONS)) is not None:
            if not is_conversation(asked):
                return self.document(asked)
            if self._role(asked[-1]) == "assistant":
                return self._turns("system", take(_SYSTEMS)) + self._turns("user", asked)
        requests = [key for key in _REQUESTS if key in left]
        answered = any(key in left for key in _ANSWERS)
        if asked is None and requests and (answered or not left.keys() & _TEXTS):
            if is_conversation(left[requests[0]]):
                asked = left.pop(requests[0])
            else:
                asked = "\n\n".join(self._text(left.pop(key)) for key in requests)
        if asked is None and not any(is_conversation(left.get(key)) for key in _ANSWERS):
            asked = take(_TEXTS)
            if asked is None or not (answered or "label" in left):
                return self._text(take(_ANSWERS) if asked is None else asked)
        system, request = self._turns("system", take(_SYSTEMS)), self._turns("user", asked)
        answer = self._turns("assistant", take((*_ANSWERS, "label")))
        if answer and answer[0]["role"] != "assistant" and (not request or request[-1] in answer):
            request = ()  # preference data often repeats the request in `chosen`
        return system + self._history(left) + request + answer

    def _history(self, left: dict[str, Any]) -> Conversation:
        """Alpaca's earlier turns, as pairs of a request and its answer."""
        pairs = left.get("history")
        if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
            return ()
        del left["history"]
        return tuple(turn for q, a in pairs for turn in self._turns("user", q) + self._turns("assistant", a))

    def _turns(self, role: str, value: Any) -> Conversation:
        if is_conversation(value):
            return tuple(map(self._message, value))
        if is_message(value) and self._named_role(value) in _ROLES:
            return (self._message(value),)
        return () if value is None else ({"role": role, "content": self._parts(value) or self._text(value)},)

    def _named_role(self, message: dict[str, Any]) -> str:
        return column_name(message.get("role") or message.get("from"))

    def _role(self, message: dict[str, Any]) -> str:
        if (role := self._named_role(message)) not in _ROLES:
            raise ValueError(f"a message has the role {role!r:.40}. Use system, user, assistant or tool")
        return _ROLES[role]

    def _message(self, message: dict[str, Any]) -> Message:
        role, calls = self._role(message), message.get("tool_calls") or message.get("function_call")
        keys = [key for key in _CONTENTS if key in message]
        if not keys and not calls:
            raise ValueError(f"a message has only the keys {list(message)[:8]}. It needs content")
        for key in message.keys() - _MESSAGE_KEYS:
            if message[key] and isinstance(message[key], str | list | dict):
                self.leave_unused(key)
        parsed = _tool_calls(calls)
        if parts_with_images := self._parts(message.get("content")):
            return {"role": role, "content": parts_with_images}
        parts = [self._text(message[key]) for key in keys] + [self._text(None if parsed else calls or None)]
        read: Message = {"role": role, "content": "\n".join(filter(None, parts))}
        if role == "tool":
            read |= {key: self._text(message[key]) for key in ("tool_call_id", "name") if message.get(key)}
        return read | ({"tool_calls": parsed} if parsed else {})

    def _parts(self, content: Any) -> list[dict[str, Any]]:
        """The parts of a content that has images, and nothing for any other."""
        if not (self._images_in and _is_parts(content) and any(map(_is_image_part, content))):
            return []
        return [
            image_part(part, self._images_in)
            if _is_image_part(part)
            else {"type": "text", "text": self._text([part])}
            for part in content
        ]

    def _text(self, content: Any) -> str:
        """Content parts give their text. Other structures count as their JSON."""
        if _is_parts(content):
            for part in content:
                if part.get("text") is None:
                    self.leave_unused(str(part.get("type", "text")))
            return "\n".join(self._text(part["text"]) for part in content if part.get("text") is not None)
        if content is None:
            return ""
        return _encodable(content) if isinstance(content, str) else _json(content)


def _is_blank(column: str, value: Any) -> bool:
    """A spreadsheet leaves blank the columns that a row doesn't use. An empty list can be the right answer, though."""
    return value in (None, "") or (value in ([], {}) and column not in _ANSWERS)


def _encodable(text: str) -> str:
    """Scraped data has halves of surrogate pairs, which no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _json(value: Any) -> str:
    return _encodable(json.dumps(value, ensure_ascii=False, default=list))


def _objects(value: Any) -> list[dict[str, Any]]:
    """One or more JSON objects, which data sets often store as a string. Anything else gives none."""
    try:
        value = json.loads(_encodable(value) if isinstance(value, str) else _json(value)) if value else []
    except ValueError:
        return []
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """In the form that transformers' templates take, or none if one of them isn't a call."""
    calls = []
    for call in _objects(value):
        (function, *_) = _objects(call.get("function")) or [call]
        arguments = _objects(given := function.get("arguments", function.get("parameters")))
        if not isinstance(function.get("name"), str) or (given and len(arguments) != 1):
            return []
        named = {"name": function["name"], "arguments": arguments[0] if arguments else {}}
        identified = {"id": call["id"]} if "id" in call else {}
        calls.append({"type": "function", "function": named} | identified)
    return calls


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(map(_is_content_part, content))


def _is_image_part(part: dict[str, Any]) -> bool:
    return part.get("type") in ("image", "image_url", "input_image")


def _is_content_part(part: Any) -> bool:
    """Unlike an answer that is a list of objects, such as [{"text": "Paris", "type": "city"}]."""
    kinds = ("text", "input_", "output_text", "image", "audio", "video", "file", "tool_", "thinking")
    return isinstance(part, dict) and (part.keys() == {"text"} or str(part.get("type")).startswith(kinds))
