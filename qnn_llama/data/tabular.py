"""The rows of a CSV file, and of a JSON file in any of the shapes that pandas and `datasets` write."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, product
from typing import Any

from qnn_llama.data.json_values import LongValue, Opener, json_values
from qnn_llama.data.records import COLUMNS, column_name, is_conversation, is_message

Row = tuple[int, Any]  # with the line on which it, or the JSON value around it, starts
Skip = Callable[[str], None]  # is told the name of each part of the file that isn't read

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose commas are text
_LATEST_HEADER_LINE = 20
_LONG_LOG = 200  # messages, after which a log is cut, so that a huge one can be sampled
_COLLECTIONS = ("data", "train", "examples", "records", "items", "rows")
_PANDAS_KEYS = ("schema", "index", "columns", "name")


def json_rows(open_text: Opener, skip: Skip) -> Iterator[Row]:
    return ((line, row) for line, value, alone in json_values(open_text) for row in _rows(value, alone, skip))


def with_messages_joined(rows: Iterable[Row]) -> Iterator[Row]:
    """Rows that are one message each, as in a chat log, make conversations."""
    messages: list[Any] = []
    first_line = 0
    for line, row in rows:
        role = row.get("role") or row.get("from") if is_message(row) else None
        is_long = len(messages) >= _LONG_LOG and role in ("user", "human")
        if messages and (not is_message(row) or role == "system" or is_long):
            yield first_line, messages
            messages = []
        if is_message(row):
            first_line = first_line if messages else line
            messages.append(row)
        else:
            yield line, row
    if messages:
        yield first_line, messages


def _rows(value: Any, alone: bool, skip: Skip) -> Iterable[Any]:
    """Only a value that is `alone` in its file can be a set of columns, or a list of texts."""
    if isinstance(value, list) and not alone:
        are_records = all(isinstance(item, dict) for item in value) and not is_conversation(value)
        return value if are_records else [value]
    if isinstance(value, list | LongValue):
        return value
    if not isinstance(value, dict) or is_message(value):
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


def has_csv_header(start: str) -> bool:
    """For a file whose name doesn't say. JSON may have column names between commas too, but after a bracket."""
    first_line = re.split(r"[\n{\[]", start, maxsplit=1)[0]
    return any(len(COLUMNS.intersection(_cells(first_line, delimiter))) > 1 for delimiter in _DELIMITERS)


def csv_rows(open_text: Opener, skip: Skip) -> Iterator[Row]:
    csv.field_size_limit(1 << 30)
    with open_text() as file:
        header_line, delimiter = _find_header(list(islice(file, _LATEST_HEADER_LINE)))
    with open_text() as file:
        above = list(islice(file, header_line))
        if any(line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=") for line in above):
            skip("the lines above the header")
        reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        header = list(map(column_name, next(reader, [])))
        if twice := [name for name in header if name in COLUMNS and header.count(name) > 1]:
            raise ValueError(f"it has two columns named {twice[0]!r}. Remove one")
        line = header_line + reader.line_num + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under the {len(header)} columns {', '.join(header)}")
                # Files that were joined repeat their header.
                if any(cells) and [column_name(cell.lstrip("\ufeff")) for cell in cells] != header:
                    yield line, dict.fromkeys(header) | dict(zip(header, map(_cell, cells), strict=False))
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"the row on line {line} isn't valid CSV ({error}). "
                f"Put quotes around a cell that holds {delimiter!r}, and double the quotes inside it"
            ) from error


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The line and delimiter that give the most known column names, or else the first line's likeliest."""

    def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = choice
        cells = _cells(lines[number], delimiter)
        known = len(COLUMNS.intersection(cells))
        # One known word is no proof of a header if rows have begun above it.
        is_first = all(sum(map(bool, _cells(line, delimiter))) < 2 for line in lines[:number])
        return known if is_first or known > 1 else 0, -number, len(cells)

    number, delimiter = max(product(range(len(lines)), _DELIMITERS), key=fit, default=(0, ","))
    return number, delimiter if lines and delimiter in lines[number] else _NO_DELIMITER


def _cells(line: str, delimiter: str) -> list[str]:
    return [column_name(cell).strip('"') for cell in line.split(delimiter)]


def _cell(text: str) -> Any:
    """A conversation in a cell is written as JSON or, by pandas, as Python."""
    text = text.strip()
    if text.startswith("[{"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return value if is_conversation(value := parse(text)) else text
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return text
