"""A pack's folder: its record, and replacing it without losing anything of the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from qnn_llama.files import check_replaceable, replacing_folder, sha256, write_text

RECORD_FILE = "qnn-llama-pack.json"


@dataclass(frozen=True)
class _Record:
    format_version: Literal[1]
    key: str  # equal for packs with the same contents
    files: dict[str, str]  # checksums, by name


_RECORD = TypeAdapter(_Record)


def is_current(output: Path, key: str) -> bool:
    """Whether `output` holds this very pack. Its settings are the user's to edit, so they needn't match."""
    record = _record(output)
    if record is None or record.key != key or not all((output / name).is_file() for name in record.files):
        return False
    return all(sha256(output / name) == record.files[name] for name in record.files if _is_binary(name))


@contextmanager
def writing(output: Path, key: str) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `output` only if the block finishes."""
    _check_replaceable(output)
    with replacing_folder(output) as folder:
        yield folder
        record = _Record(1, key, {path.name: sha256(path) for path in sorted(folder.iterdir())})
        write_text(folder / RECORD_FILE, _RECORD.dump_json(record, indent=1).decode())
        _check_replaceable(output)  # compiling takes minutes, in which the folder may have changed


def _record(output: Path) -> _Record | None:
    try:
        return _RECORD.validate_json((output / RECORD_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _is_binary(name: str) -> bool:
    return name.endswith(".bin")


def _check_replaceable(output: Path) -> None:
    record = _record(output)
    written = record.files if record else {}

    def is_ours(name: str) -> bool:
        """Nobody edits a binary, so one that differs is damaged, and no loss."""
        return name == RECORD_FILE or (
            name in written and (_is_binary(name) or sha256(output / name) == written[name])
        )

    check_replaceable(output, record is not None, is_ours)
