"""What a bundle and a pack share: a manifest lists each file with its size and checksum."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from qnn_llama.bundle.manifest import FileRecord
from qnn_llama.errors import BundleError
from qnn_llama.files import sha256, stamp


def starts_with_mark(path: Path, mark: str) -> bool:
    """Whether it is a file with `mark` in its first bytes, as ours have even when they are damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(256)


class CheckedFolder:
    def __init__(self, path: Path, files: Mapping[str, FileRecord], remedy: str) -> None:
        self.path, self._files, self._remedy = path, files, remedy
        self._trusted: set[str] = set()
        self._checked: dict[str, tuple[int, int]] = {}  # each file's stamp when it was

    def check_present(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._files or Path(name).anchor or ".." in Path(name).parts:
                raise self._damaged(name, "lies outside its list of files")
            if not (self.path / name).is_file():
                raise self._damaged(name, "is missing")
            size, expected = (self.path / name).stat().st_size, self._files[name].size
            if size != expected and name not in self._trusted:
                raise self._damaged(name, f"has {size} bytes and should have {expected}")

    def file(self, name: str) -> Path:
        """Its checksum is checked the first time, and again if it has changed."""
        if name not in self._trusted:
            self.check_present([name])
            if (now := stamp(self.path / name)) != self._checked.get(name) and not self.is_intact(name):
                raise self._damaged(name, "doesn't match its checksum")
            self._checked[name] = now
        return self.path / name

    def optional_file(self, name: str) -> Path | None:
        return self.file(name) if name in self._files else None

    def is_intact(self, name: str) -> bool:
        return name in self._files and sha256(self.path / name) == self._files[name].sha256

    def _damaged(self, name: str, problem: str) -> BundleError:
        return BundleError(f"{self.path} is damaged: {name} {problem}. {self._remedy}")
