"""Files and folders: atomic writes, checksums, sizes and paths."""

import ctypes
import glob
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from qnn_llama.errors import UsageError

_AT_CWD, _RENAME_EXCHANGE = -100, 2


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with ~ expanded."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises a RuntimeError)
    if os.fspath(text).startswith("~") and not path.is_absolute() and not path.exists():
        raise UsageError(f"{text} begins with the home of no user here. Write ~/{str(text)[1:]} or ./{text}.")
    return path


def readable_size(size: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (0, "")) if size >= pair[0])
    return f"{size / unit:.1f} {name}" if unit else f"{size:.0f} bytes"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qnn-llama"


def is_swappable(folder: Path) -> bool:
    return not (os.path.ismount(folder) or Path.cwd().is_relative_to(folder))


def check_swappable(output: Path, error: type[Exception]) -> None:
    if output.exists() and not is_swappable(output):
        raise error(
            f"The output replaces its folder whole, and {output} is a mount point or holds the working folder. "
            f"Choose a folder inside it, such as -o {output / 'model'}."
        )


def check_replaceable(output: Path, is_pack: bool, is_ours: Callable[[str], bool]) -> None:
    """Only a pack of the same kind is replaced, and only if `is_ours` holds for the name of each file in it."""
    if output.exists() and not (output.is_dir() and (is_pack or not any(output.iterdir()))):
        raise UsageError(f"{output} exists and isn't such a pack, so it is left alone. Choose another -o.")
    check_swappable(output, UsageError)
    names = (path.relative_to(output).as_posix() for path in sorted(output.rglob("*")) if not path.is_dir())
    if theirs := [name for name in names if not is_ours(name)]:
        raise UsageError(
            f"{output} holds a pack with files that were added or edited since: {', '.join(theirs[:8])}. "
            "Move them away, or choose another folder with -o."
        )


def publish(finished: Path, output: Path) -> None:
    """Put a folder in the place of `output`, in one step where the system can, and delete the earlier one."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    for path in (finished, *finished.rglob("*")):
        _keep_mode(output / path.relative_to(finished), path)
    if not output.exists():
        finished.rename(output)
    elif swap and not swap(_AT_CWD, bytes(finished), _AT_CWD, bytes(output), _RENAME_EXCHANGE):
        shutil.rmtree(finished, ignore_errors=True)
    else:  # network and Windows file systems can't swap. The earlier folder stays whole between the two renames
        earlier = output.rename(output.with_name(f"{output.name}.earlier.{os.getpid()}"))
        finished.rename(output)
        shutil.rmtree(earlier, ignore_errors=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block finishes."""
    with _scratch_folder(path) as folder:  # safetensors writes a further hidden file beside its own
        yield (scratch := folder / "new")
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        _keep_mode(path, scratch)
        scratch.replace(path)


@contextmanager
def replacing_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `output` only if the block finishes."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_folder(output) as scratch:
        (folder := scratch / "new").mkdir()
        yield folder
        publish(folder, output)


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Beside `path`, and locked while it is in use. Those that killed writers left are deleted."""
    prefix = f".{path.name}."
    for left in path.parent.glob(f"{glob.escape(prefix)}*.scratch"):
        with suppress(OSError):
            if any(left.iterdir()):  # an empty one may be about to be locked
                with _locked(left):
                    shutil.rmtree(left)
    with TemporaryDirectory(".scratch", prefix, path.parent) as scratch, ExitStack() as lock:
        with suppress(OSError):  # where folders can't be locked, none is deleted either
            lock.enter_context(_locked(Path(scratch)))
        yield Path(scratch)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)  # Windows, which has no fcntl, refuses this
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def stamp(file: Path | int) -> tuple[int, int]:
    """Its size and the time of its last change, which a write into it alters and a rename doesn't."""
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    return status.st_size, status.st_mtime_ns


def _keep_mode(earlier: Path, new: Path) -> None:
    """What a user made private stays so when it is replaced."""
    if earlier.exists() and not new.is_symlink() and earlier.is_dir() == new.is_dir():
        shutil.copymode(earlier, new)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
