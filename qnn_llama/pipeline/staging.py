"""Builds a bundle beside its destination, and puts it in place in one step."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from qnn_llama.bundle import is_bundle, is_own_file
from qnn_llama.bundle.manifest import DRAFT_FOLDER, MANIFEST
from qnn_llama.errors import BundleError
from qnn_llama.files import check_swappable, publish, write_text

_MARK = "export.key"
_LOCK = "export.lock"


@dataclass(frozen=True)
class Staging:
    root: Path

    @property
    def bundle(self) -> Path:
        return self.root / "bundle"

    @property
    def scratch(self) -> Path:
        return self.root / "scratch"


def staging_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.partial")


def check_destination(output: Path) -> None:
    if output.exists() and not (output.is_dir() and (is_bundle(output) or not any(output.iterdir()))):
        raise BundleError(f"{output} isn't a bundle, so it is left alone. Choose another folder with -o.")
    check_swappable(output, BundleError)
    draft, listed = output / DRAFT_FOLDER, f'"{DRAFT_FOLDER}/{MANIFEST}"'.encode()
    if os.path.lexists(draft) and listed not in (output / MANIFEST).read_bytes():
        raise BundleError(f"{draft} is yours, but a bundle keeps that name for its draft model. Rename it.")
    root = staging_folder(output)
    ours = root.is_dir() and ((root / _LOCK).exists() or (root / _MARK).exists() or not any(root.iterdir()))
    if root.exists() and not ours:
        raise BundleError(f"{root} is in the way, and no export made it. Move it, or choose another -o.")


@contextmanager
def staged(output: Path, key: str) -> Iterator[Staging]:
    """What an interrupted export with the same key left is still there. Only success removes it."""
    staging = Staging(staging_folder(output))
    staging.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(staging.root / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BundleError(f"Another export is writing {output}. Wait for it, or choose another -o.") from None
    try:
        mark = staging.root / _MARK
        if not mark.exists() or mark.read_text() != key:
            mark.unlink(missing_ok=True)
            for folder in (staging.bundle, staging.scratch):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            write_text(mark, key)
        if output.exists():
            staging.root.chmod(output.stat().st_mode | 0o700)  # a private bundle is private while it is built
        for scratch in list(staging.root.rglob(".*.scratch")):
            shutil.rmtree(scratch, ignore_errors=True)
        for leftover in _users_files(staging.bundle):
            leftover.unlink(missing_ok=True)
        yield staging
        check_destination(output)
        _carry_over(output, staging.bundle)
        mark.unlink()  # a swap puts the earlier bundle here, and no later export may take that for its own work
        publish(staging.bundle, output)
        shutil.rmtree(staging.root, ignore_errors=True)
    finally:
        lock.release()


def _users_files(bundle: Path) -> list[Path]:
    others = (path for path in bundle.rglob("*") if not is_own_file(path.relative_to(bundle)))
    return [path for path in others if path.is_symlink() or not path.is_dir()]


def _carry_over(output: Path, bundle: Path) -> None:
    """Whatever the user keeps in the folder stays in it. A hard link takes no room."""
    for folder in sorted(output.rglob("*")):
        name = folder.relative_to(output)
        if folder.is_dir() and not folder.is_symlink() and not is_own_file(name):
            (bundle / name).mkdir(parents=True, exist_ok=True)
    for path in _users_files(output):
        target = bundle / path.relative_to(output)
        if not target.exists():  # an adapter that this export made takes the place of its namesake
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, target, follow_symlinks=False)
            except OSError:
                shutil.copy2(path, target, follow_symlinks=False)
