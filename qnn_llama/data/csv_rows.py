"""The rows of a CSV or TSV file, as spreadsheets, scripts and people write them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Literal

from qnn_llama.data.json_values import Opener
from qnn_llama.data.records import COLUMNS, OTHER_COLUMNS, WHOLE_COLUMNS, column_name
from qnn_llama.data.tabular import Row, Skip

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a file of one column, whose commas are text
_LATEST_HEADER_LINE = 20
_FENCE = re.compile(r"\s*(```|~~~)[`~]*\w*\s*")  # Markdown's, around a table that was copied from a chat
_RULE = re.compile(r"[-:| ]*---[-:| ]*\s*")  # under the header of a Markdown table


def has_csv_header(start: str) -> bool:
    """For a file whose name doesn't say. JSON may have column names between commas too, but after a bracket."""
    first_line = re.split(r"[\n{\[]", start, maxsplit=1)[0]
    return any(_known(_cells(first_line, delimiter)) > 1 for delimiter in _DELIMITERS)


def csv_rows(open_text: Opener, skip: Skip) -> Iterator[Row]:
    csv.field_size_limit(1 << 30)
    with open_text() as file:
        start = list(islice(file, _LATEST_HEADER_LINE))
    number, delimiter = _find_header(start)
    above = [line for line in start[:number] if line.strip(f'{_DELIMITERS}" \n')]
    if any(not line.startswith("sep=") and not _FENCE.fullmatch(line) for line in above):
        skip("the lines above the header")
    with open_text() as file:
        quoted = delimiter != "\t" or not _is_unquoted(islice(file, number, None))
    with open_text() as file:
        records = _records(islice(file, number, None), number + 1, delimiter, quoted)
        header = [column_name(cell) for *_, cells in islice(records, 1) for cell in cells]
        if twice := [name for name in header if name in {*COLUMNS, "label"} and header.count(name) > 1]:
            raise ValueError(f"it has two columns named {twice[0]!r}. Remove one")
        for line, lines, cells in records:
            if _FENCE.fullmatch(lines[0]) and any(map(_FENCE.fullmatch, above)):
                if any(map(str.strip, file)):
                    skip("the lines below the table")
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise _invalid(line, f"{len(cells)} cells under the columns {', '.join(header)}", delimiter)
            if delimiter == "\t" and _swallows_cells(lines, cells, len(header)):
                raise ValueError(
                    f"a quotation mark on line {line} may be text, or may open a cell that holds tabs and ends on "
                    f"line {line + len(lines) - 1}. Put quotes around the cell and double its own, or save JSON Lines"
                )
            is_rule = line == number + 2 and _RULE.fullmatch(lines[0])
            # Files that were joined repeat their header.
            if (
                any(cells)
                and not is_rule
                and [column_name(cell.lstrip("\ufeff")) for cell in cells] != header
            ):
                yield line, dict.fromkeys(header) | dict(zip(header, map(str.strip, cells), strict=False))


def _records(
    source: Iterable[str], line: int, delimiter: str, quoted: bool = True
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The number of each one's first line, its lines and its cells."""
    lines: list[str] = []

    def kept() -> Iterator[str]:
        for text in source:
            lines.append(text)
            yield text

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    try:
        for cells in csv.reader(
            kept(), delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        ):
            yield line, lines, cells
            line, lines = line + len(lines), []
    except csv.Error as error:
        raise _invalid(line, str(error), delimiter) from error


def _invalid(line: int, problem: str, delimiter: str) -> ValueError:
    return ValueError(
        f"the row on line {line} isn't valid CSV ({problem}). Put quotes around a cell that holds {delimiter!r} "
        "or starts with a quotation mark, and double the quotes inside it"
    )


def _is_unquoted(lines: Iterator[str]) -> bool:
    """Scripts join cells with tabs, and quote nothing. Then each line is a row, and some quote fits no CSV."""
    header, has_stray_quote = next(lines, ""), False
    for line in lines:
        if line.strip() and not _FENCE.fullmatch(line) and line.count("\t") != header.count("\t"):
            return False
        cells = line.rstrip().split("\t") if '"' in line else []
        if any(re.fullmatch(r'".*"".*"', cell) for cell in cells):
            return False
        # A quote that is closed before its cell ends can't be CSV's. One that isn't closed may be, by a later line.
        has_stray_quote |= any(re.match(r'"[^"]*" *[^" ]', cell) for cell in cells)
    return has_stray_quote and '"' not in header


def _swallows_cells(lines: list[str], cells: list[str], columns: int) -> bool:
    """Whether quotes hold tabs, though the first and the last line would be whole rows without them."""
    are_rows = all(line.count("\t") == columns - 1 for line in (lines[0], lines[-1]))
    return are_rows and any(re.search(r"[^\n\t]\t", cell) for cell in cells)  # code is indented with tabs


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The line and delimiter that give the most known column names, or else the first line's likeliest."""

    def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = choice
        table = [_cells(line, delimiter) for line in lines]
        cells, widths = table[number], [sum(map(bool, row)) for row in table]
        # One known word is no proof of a header if rows like its own have begun above it.
        is_first = number == 0 or widths[number - 1] < 2 or widths[number] not in widths[:number]
        is_whole = any(sum(name in row for row in table) == 1 for name in WHOLE_COLUMNS.intersection(cells))
        known = _known(cells) if _known(cells) > 1 or is_first or is_whole else 0
        # Names of groups may stand above the columns' own.
        is_above = known > 1 and any(_known(row) >= known for row in table[number + 1 : number + 2])
        return 0 if is_above else known, -number, len(cells)

    number, delimiter = max(product(range(len(lines)), _DELIMITERS), key=fit, default=(0, ","))
    return number, delimiter if lines and delimiter in lines[number] else _NO_DELIMITER


def _known(cells: list[str]) -> int:
    count = len(COLUMNS.intersection(cells))
    return count and count + len(OTHER_COLUMNS.intersection(cells))


def _cells(line: str, delimiter: str) -> list[str]:
    return [column_name(cell).strip('"') for cell in line.split(delimiter)]
