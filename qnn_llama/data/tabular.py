"""The rows of a JSON file, in any of the shapes that pandas and `datasets` write, and of a chat log."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qnn_llama.data.json_values import LongValue, Opener, json_values
from qnn_llama.data.records import COLUMNS, column_name, is_logged_message
from qnn_llama.data.row_messages import ROLES, is_conversation, is_message, named_role

Row = tuple[int, Any]  # with the line on which it, or the JSON value around it, starts
Skip = Callable[[str], None]  # is told the name of each part of the file that isn't read

_LONG_LOG = 200  # messages, after which a log is cut, so that a huge one can be sampled
_COLLECTIONS = ("data", "train", "examples", "records", "items", "rows")
_LOG_IDS = ("conversation_id", "session_id", "thread_id", "chat_id", "dialogue_id", "dialog_id")
_PANDAS_KEYS = ("schema", "index", "columns", "name")


def json_rows(open_text: Opener, skip: Skip) -> Iterator[Row]:
    return ((line, row) for line, value, alone in json_values(open_text) for row in _rows(value, alone, skip))


def with_messages_joined(rows: Iterable[Row]) -> Iterator[Row]:
    """Rows that are one message each, as in a chat log, make conversations."""
    messages: list[Any] = []
    first_line = 0
    for line, row in rows:
        role = ROLES.get(named_role(row), "") if is_logged_message(row) else None
        if messages and (
            role in (None, "system")
            or (role == "user" and len(messages) >= _LONG_LOG)
            or any(row.get(key) != messages[-1].get(key) for key in _LOG_IDS)
        ):
            yield first_line, messages
            messages = []
        if role is not None:
            first_line = first_line if messages else line
            messages.append(row)
        else:
            yield line, row
    if messages:
        yield first_line, messages


def _rows(value: Any, alone: bool, skip: Skip) -> Iterable[Any]:
    """Only a value that is `alone` in its file can be a set of columns, or a list of texts."""
    if isinstance(value, list) and not alone:
        are_records = all(isinstance(item, dict) and not is_logged_message(item) for item in value)
        return value if are_records else [value]
    if isinstance(value, list | LongValue):
        return value
    if not isinstance(value, dict) or (is_logged_message(value) and named_role(value) in ROLES):
        return [value]
    record = {column_name(key): item for key, item in value.items()}
    if record.keys() & COLUMNS:
        by_column = alone and all(_is_column(record[key]) for key in record.keys() & COLUMNS)
        return _zipped(record, skip) if by_column else [value]
    if name := next((key for key in _COLLECTIONS if isinstance(record.get(key), list | LongValue)), None):
        for key in record.keys() - {name, *_PANDAS_KEYS}:
            skip(key)
        rows = record[name]
        if isinstance(columns := record.get("columns"), list):  # pandas' orient="split"
            return (dict(zip(columns, row, strict=True)) if isinstance(row, list) else row for row in rows)
        return rows
    by_row = all(key.isdigit() for key in record) or all(_is_record(item) for item in record.values())
    return value.values() if alone and by_row else [value]  # pandas' orient="index"


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and any(column_name(key) in COLUMNS for key in value)


def _is_column(value: Any) -> bool:
    return isinstance(value, dict | list | LongValue) and not is_conversation(value) and not is_message(value)


def _zipped(record: dict[str, Any], skip: Skip) -> Iterator[dict[str, Any]]:
    """pandas' orient="columns" holds each column's cells by row label, and `datasets` holds them as a list."""
    lengths = {key: len(record[key]) for key in record if key in COLUMNS}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its columns differ in length, {lengths}. Give each column a value for every row")
    columns = {k: c for k, c in record.items() if _is_column(c) and len(c) in lengths.values()}
    for key in record.keys() - columns.keys():
        skip(key)
    labels = next((column.keys() for column in columns.values() if isinstance(column, dict)), None)

    def cells(column: Any) -> Iterable[Any]:
        if not isinstance(column, dict):
            return column
        return map(column.get, labels) if column.keys() == labels else column.values()

    return (dict(zip(columns, row, strict=True)) for row in zip(*map(cells, columns.values()), strict=True))


def is_json(open_text: Opener) -> bool:
    """For a file whose name doesn't say. Prose may start with a number, a bracket or a quotation."""
    try:
        for _, value, _ in json_values(open_text):
            if isinstance(value, dict | LongValue) or is_conversation(value):
                return True
            if not isinstance(value, str | list):
                return False
    except ValueError:
        return False
    return True
