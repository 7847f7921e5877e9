"""Files of text and conversations: the user's, and those that ship with the project."""

import heapq
import json
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from qnn_llama.data import tabular
from qnn_llama.data.csv_rows import csv_rows, has_csv_header
from qnn_llama.data.json_values import Opener
from qnn_llama.data.records import Document, RecordReader, has_text
from qnn_llama.data.row_messages import Conversation
from qnn_llama.errors import UsageError
from qnn_llama.files import user_path

MAX_FILE_BYTES = 256 * 2**20
_PIECE_CHARACTERS = 4096
_SAMPLE_CHARACTERS = 2 << 20  # far more than the largest calibration takes
_BLOCK_CHARACTERS = 1 << 20
_TEXTS = Path(__file__).with_name("texts")


class DataFile:
    """Yields a file's documents one by one, without holding the file in memory."""

    def __init__(self, path: str | Path, images: bool = False) -> None:
        """Without `images`, the rows' images are left out, and named among the notes."""
        self.path = user_path(path)
        self._reader = RecordReader(self.path.absolute().parent if images else None)
        self.first_conversations: list[Conversation] = []  # a few of those that have been read

    def __iter__(self) -> Iterator[Document]:
        return (document for _, document in self.numbered())

    def numbered(self) -> Iterator[tuple[int, Document]]:
        """Each document after the number of its row, from 1. Rows without text are left out."""
        found = False
        try:
            with _rereadable(self.path) as path:
                for number, (line, row) in enumerate(tabular.with_messages_joined(self._rows(path)), 1):
                    try:
                        document = self._reader.document(row)
                    except (ValueError, RecursionError) as error:
                        raise ValueError(f"in row {number}, on or after line {line}, {error}") from error
                    if has_text(document):
                        found = True
                        if not isinstance(document, str) and len(self.first_conversations) < 3:
                            self.first_conversations.append(document)
                        yield number, document
        except OSError as error:
            raise UsageError(f"Can't read {self.path}: {error.strerror}. Check the path.") from error
        except UnicodeError as error:
            raise UsageError(
                f"{self.path} isn't UTF-8 or UTF-16 text. Save it as JSON Lines, CSV or plain text, in UTF-8."
            ) from error
        except ValueError as error:
            raise UsageError(f"Can't use {self.path}: {error}.") from error
        if not found:
            raise UsageError(
                " ".join(
                    [f"{self.path} holds no text.", *self.notes, "Give a file of text or conversations."]
                )
            )

    @property
    def notes(self) -> list[str]:
        """What the user should know about the part of the file that has been read."""
        unused = ", ".join(list(self._reader.unused)[:12])
        return [f"In {self.path.name}, this isn't used: {unused}."] if unused else []

    def _rows(self, path: Path) -> Iterator[tabular.Row]:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB. Give a sample of it")
        with path.open("rb") as file:
            open_text = partial(path.open, encoding=json.detect_encoding(file.read(4)))
        with open_text() as file:
            start = file.read(4096)
        if "\0" in start.rstrip("\0"):
            raise ValueError("it has NUL bytes, so it isn't text. Save it as JSON Lines or CSV, in UTF-8")
        suffix = self.path.suffix.lower()
        if suffix in (".csv", ".tsv") or has_csv_header(start):
            return csv_rows(open_text, self._reader.leave_unused)
        if suffix in (".json", ".jsonl", ".ndjson") or tabular.is_json(open_text):
            return tabular.json_rows(open_text, self._reader.leave_unused)
        return _blocks(open_text)


@contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """A pipe, such as the shell's <(...), can be read only once, and the readers start over several times."""
    if not path.is_fifo():
        yield path
        return
    with TemporaryDirectory() as folder, path.open("rb") as pipe, Path(folder, "piped").open("wb") as copy:
        while copy.tell() <= MAX_FILE_BYTES and copy.write(pipe.read(_BLOCK_CHARACTERS)):
            copy.flush()
        yield Path(copy.name)


def _blocks(open_text: Opener) -> Iterator[tabular.Row]:
    """Plain text, in blocks of whole lines."""
    with open_text() as file:
        block = file.read(_BLOCK_CHARACTERS).lstrip() + file.readline(_BLOCK_CHARACTERS)
        while following := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS):
            yield 1, block
            block = following
        yield 1, block.rstrip("\0").rstrip()


def read_documents(path: str | Path) -> list[Document]:
    return list(DataFile(path))


def sample_documents(files: Iterable[DataFile]) -> list[Document]:
    """A random sample from all over the files, in random order. Small files are in it whole."""
    draw, size = random.Random(0), 0
    kept: list[tuple[float, int, Document]] = []  # a heap, from which the lowest draw is dropped
    pieces = (piece for file in files for document in file for piece in pieces_of(document))
    lowest = 0.0
    for number, piece in enumerate(pieces):
        if (priority := draw.random()) > lowest:
            heapq.heappush(kept, (priority, number, piece))
            size += len(repr(piece))
            while size > _SAMPLE_CHARACTERS and len(kept) > 64:
                lowest, _, dropped = heapq.heappop(kept)
                size -= len(repr(dropped))
    return [piece for *_, piece in sorted(kept)]


def pieces_of(document: Document) -> Iterator[Document]:
    """A long text is cut before it is tokenized, so that only the part in use costs time.

    The cuts fall between words, and so never inside a special token of text that is in the chat template.
    """
    start = 0
    while isinstance(document, str) and len(document) - start > _PIECE_CHARACTERS:
        limit = start + _PIECE_CHARACTERS
        space = max(document.rfind(character, limit - 256, limit) for character in " \n")
        stop = space if space > 0 else limit
        yield document[start:stop]
        start = stop
    yield document[start:]


def built_in_calibration() -> list[Document]:
    return read_documents(_TEXTS / "calibration.jsonl")


def built_in_paragraphs() -> list[Document]:
    """Short texts on many subjects. GPTQ's statistics carry over to other text as far as they are varied."""
    return read_documents(_TEXTS / "paragraphs.jsonl")


def built_in_articles() -> list[Document]:
    """Plain reporting, which is more like what people write than the paragraphs' dense facts are."""
    return read_documents(_TEXTS / "articles.jsonl")


def held_out() -> list[Document]:
    """Text for measuring quality. Calibrating on it would flatter the result."""
    return read_documents(_TEXTS / "held_out.jsonl")


def built_in_replies() -> list[str]:
    """A chat model's wording, to guess drafts from."""
    return list(map(json.loads, (_TEXTS / "replies.jsonl").read_text(encoding="utf-8").splitlines()))
