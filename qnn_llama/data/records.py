"""A row of a data set, in any of the usual forms, as a text or a conversation."""

import re
from pathlib import Path
from typing import Any

from qnn_llama.data.row_images import IMAGE_COLUMNS, images_of, with_images
from qnn_llama.data.row_messages import (
    ROLES,
    Conversation,
    Message,
    MessageReader,
    is_conversation,
    is_message,
    named_role,
)
from qnn_llama.data.row_tools import as_json, objects, parsed, read_tools
from qnn_llama.text.messages import text_of

Document = str | Conversation

# Column names. All requests that a row has are joined; of the others, the first that it has is taken.
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
_REQUESTS = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "context")
_ANSWERS = (
    *("output", "completion", "response", "answer", "chosen", "solution", "assistant", "reply", "target"),
    *("expected", "ideal", "chosen_messages", "preferred_output"),
)
_RIGHT_ANSWERS = "answers"
_TEXTS = ("text", "content")
_TOOLS = ("tools", "functions")
COLUMNS = frozenset((*_CONVERSATIONS, *_SYSTEMS, *_REQUESTS, *_ANSWERS, _RIGHT_ANSWERS, *_TEXTS))
# Columns that describe a row, and so can't be its answer under another name.
_DESCRIPTIONS = {
    *("", "id", "index", "uuid", "prompt_id", "url", "source", "split", "category", "lang", "language"),
    *("meta", "metadata"),
}
# What a header may hold beside those, and what makes a table usable by itself.
OTHER_COLUMNS = frozenset((*_DESCRIPTIONS, *_TOOLS, *IMAGE_COLUMNS, "label", "rejected", "role", "from")) - {
    ""
}
WHOLE_COLUMNS = frozenset((*_CONVERSATIONS, *_TEXTS))
_NEEDED = (
    "It needs messages, conversations, text, or a request and its answer, such as prompt and completion. "
    "Rename the columns"
)


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def is_logged_message(row: Any) -> bool:
    """Whether a row is one message of a chat log. A table's column may be named role or from too."""
    if not is_message(row):
        return False
    columns, has_role = set(map(column_name, row)), named_role(row) in ROLES
    if has_role and columns & {"content", "value", "parts"}:
        return not columns & {*_ANSWERS}
    return not columns & {*COLUMNS, "label"} - {*_TEXTS} and (has_role or "role" in row)


def has_text(document: Document) -> bool:
    if isinstance(document, str):
        return bool(document.strip())
    return any(text_of(m).strip() or "tool_calls" in m or images_of([m]) for m in document)


def without_tools(conversation: Conversation) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages and the tools, as a chat template takes them."""
    first = dict(conversation[0])
    tools, *_ = (first.pop(key, None) for key in ("tools", "template_args", "also_right"))
    return [first, *conversation[1:]], tools


def as_plain_messages(conversation: Conversation) -> list[Message]:
    """For a template that knows no tools: they and their calls become JSON in the messages' text."""

    def text(message: Message) -> str:
        before, after = (as_json(message[key]) if key in message else "" for key in ("tools", "tool_calls"))
        return "\n".join(filter(None, (before, text_of(message), after)))

    kept = ("role", "reasoning_content")
    return [
        {key: each[key] for key in kept if key in each} | {"content": text(each)} for each in conversation
    ]


class RecordReader:
    """Raises ValueError for a row that it can't read, and remembers which columns it left unused."""

    def __init__(self, images_in: Path | None = None) -> None:
        """`images_in` is the folder that images' paths start from. Without it, images count as unused."""
        self._images_in = images_in
        reader = MessageReader(images_in, self.leave_unused)
        self._turns, self._text = reader.turns, reader.text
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
        if isinstance(asked := record.get("input"), dict) and "messages" in asked:  # OpenAI's preferences
            record = record | {"input": None} | asked
        if is_conversation(record.get("contents")):  # Gemini's
            record = record | {"contents": None, "messages": record["contents"]}
        left = {key: _unpacked(key, value) for key, value in record.items() if not _is_blank(key, value)}
        names = ", ".join(map(repr, list(record)[:12]))
        if record and not record.keys() & COLUMNS:
            raise ValueError(f"a row has only the columns {names}. {_NEEDED}")
        right = self._right_answers(left)
        document = self._take_document(left)
        if document and not isinstance(document, str):
            if right and document[-1]["role"] == "assistant":  # they may be the choices of a quiz
                self.leave_unused(_RIGHT_ANSWERS)
            elif right:
                more = {"also_right": right[1:]} if right[1:] else {}
                document = (document[0] | more, *document[1:], *self._turns("assistant", right[0]))
            # A label that wasn't taken as the answer judges it, as for KTO.
            if (
                document[-1]["role"] == "assistant"
                and column_name(left.get("kto_tag", left.get("label"))) == "false"
            ):
                self.leave_unused("rows whose answer is labelled false")
                return ()
            for key in _TOOLS:
                if tools := read_tools(left.get(key)):
                    document = (document[0] | {"tools": tools}, *document[1:])
                    del left[key]
            for arguments in objects(left.get("chat_template_kwargs"))[
                :1
            ]:  # TRL's. `datasets` pads with nulls
                given = {name: value for name, value in arguments.items() if value is not None}
                document = (document[0] | {"template_args": given}, *document[1:])
                del left["chat_template_kwargs"]
        column = next((key for key in IMAGE_COLUMNS if key in left), None)
        if column and self._images_in and document and not isinstance(document, str):
            document = with_images(document, left.pop(column), self._images_in)
        unused = [key for key, value in left.items() if key and isinstance(value, str | list | dict)]
        unanswered = not isinstance(document, str) and document and document[-1]["role"] != "assistant"
        if (
            unanswered
            and not record.keys() & {*_ANSWERS, _RIGHT_ANSWERS, *_CONVERSATIONS}
            and set(unused) - _DESCRIPTIONS
        ):
            raise ValueError(f"a row has the columns {names}, of which none is known as an answer. {_NEEDED}")
        for key in unused:
            self.leave_unused(key)
        return document

    def _right_answers(self, left: dict[str, Any]) -> list[str]:
        """A list, perhaps stored as a string. SQuAD keeps it under "text". Removes it from `left`."""
        if left.keys() & COLUMNS == {_RIGHT_ANSWERS}:
            # It lacks its request, and mustn't pass for an empty row.
            left["answer"] = left.pop(_RIGHT_ANSWERS)
        if not (_RIGHT_ANSWERS in left and left.keys() & {*_REQUESTS, *_CONVERSATIONS}):
            return []
        value = left.pop(_RIGHT_ANSWERS)
        if isinstance(value, str) and re.match(r"\s*[\[{]", value):
            value = parsed(value)
        if isinstance(value, dict) and isinstance(value.get("text"), list):
            value = value["text"]
        items = value if isinstance(value, list) else [value]
        spans = (
            each["text"] if isinstance(each, dict) and "answer_start" in each else each for each in items
        )
        return list(dict.fromkeys(self._text(each) for each in spans if each is not None))

    def _take_document(self, left: dict[str, Any]) -> Document:
        """Removes from `left` what it uses."""

        def take(keys: tuple[str, ...]) -> Any:
            return next((left.pop(key) for key in keys if key in left), None)

        if (asked := take(_CONVERSATIONS)) is not None:
            if not is_conversation(asked):
                return self.document(asked)
            if ROLES.get(named_role(asked[-1])) == "assistant":
                return self._system(take(_SYSTEMS), self._turns("user", asked))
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
        request = self._turns("user", asked)
        answer = self._turns("assistant", take((*_ANSWERS, "label")))
        if answer and answer[0]["role"] != "assistant" and (not request or request[-1] in answer):
            request = ()  # preference data often repeats the request in `chosen`
        return self._system(take(_SYSTEMS), self._history(left) + request + answer)

    def _system(self, column: Any, turns: Conversation) -> Conversation:
        """A conversation's own system message comes before the column's, as in LLaMA-Factory."""
        if isinstance(column, dict) and "parts" in column:
            column = column | {"role": "system"}
        system = self._turns("system", column)
        if not (turns and turns[0]["role"] == "system"):
            return system + turns
        if system and system[0] != turns[0]:
            self.leave_unused("system")
        return turns

    def _history(self, left: dict[str, Any]) -> Conversation:
        """Alpaca's earlier turns, as pairs of a request and its answer."""
        pairs = left.get("history")
        if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
            return ()
        del left["history"]
        return tuple(turn for q, a in pairs for turn in self._turns("user", q) + self._turns("assistant", a))


def _is_blank(column: str, value: Any) -> bool:
    """A spreadsheet leaves blank the columns that a row doesn't use. An empty list can be the right answer, though."""
    is_empty = value in ([], {}) or (value == "[]" and column in _TOOLS)
    return value in (None, "") or (is_empty and column not in _ANSWERS)


def _unpacked(column: str, value: Any) -> Any:
    """A conversation may be stored as a string, as it must be in a CSV file."""
    if not (column in COLUMNS and isinstance(value, str) and re.match(r"\s*\[\s*\{", value)):
        return value
    if is_conversation(messages := objects(value)):
        return messages
    if column in _CONVERSATIONS:
        raise ValueError(f"{column} holds {value!r:.80}, which isn't a list of messages. Save it as JSON")
    return value
