"""Compiles the crate in runner/native/, for this host or for Android."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from qnn_llama.errors import CompileError, UnsupportedHost, UsageError
from qnn_llama.files import cache_folder
from qnn_llama.progress import Progress

SOURCES = (Path(__file__).parents[2] / "runner" / "native").resolve()
ANDROID_TARGET, ANDROID_API = "aarch64-linux-android", 30
_PATTERNS = ("Cargo.toml", "build.rs", "include/*.h", "src/**/*.rs", "src/**/*.json", "examples/**/*.rs")


def source_files() -> dict[Path, bytes]:
    paths = sorted(path for pattern in _PATTERNS for path in SOURCES.glob(pattern))
    return {path.relative_to(SOURCES): path.read_bytes() for path in paths}


def sources_digest() -> str:
    return hashlib.sha256(b"".join(source_files().values())).hexdigest()[:12]


def ndk_linker(ndk: Path) -> Path:
    name = f"{ANDROID_TARGET}{ANDROID_API}-clang{'.cmd' if os.name == 'nt' else ''}"
    if linker := next(ndk.resolve().glob(f"toolchains/llvm/prebuilt/*/bin/{name}"), None):
        return linker
    raise UsageError(
        f"{ndk} isn't an Android NDK: it has no toolchains/llvm/prebuilt/HOST/bin/{name}. "
        "Get r26c or later from https://developer.android.com/ndk/downloads."
    )


def find_cargo() -> str:
    if cargo := shutil.which("cargo") or shutil.which("cargo", path=Path.home() / ".cargo" / "bin"):
        return cargo
    raise UnsupportedHost(
        "Building the runtime needs Rust 1.93 or later, and cargo isn't on the PATH. Get it from https://rustup.rs."
    )


@contextmanager
def compiled(ndk: Path | None, progress: Progress, also: Sequence[str] = ()) -> Iterator[Path]:
    """The folder of the library and the programs, for Android if there is an NDK. Copy them inside the block.

    Dependencies take minutes to compile, so they are kept: in $CARGO_TARGET_DIR, or else in the user's cache.
    """
    work = _work_folder()
    environment, options = os.environ | {"CARGO_TARGET_DIR": str(work)}, ["--lib", "--bins", *also]
    environment.pop("CARGO_BUILD_TARGET", None)
    if ndk:
        environment[f"CARGO_TARGET_{ANDROID_TARGET.upper().replace('-', '_')}_LINKER"] = str(ndk_linker(ndk))
        options += ["--target", ANDROID_TARGET]
    cargo, log = find_cargo(), work / "build.log"
    work.mkdir(parents=True, exist_ok=True)
    with FileLock(work / "build.lock"):
        progress.note(f"The first build takes a few minutes. Its log is {log}")
        advance = progress.stage("Compiling the runtime", 1)
        command, sources = [cargo, "build", "--release", *options], _copy_sources(work)
        with log.open("wb") as output:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            status = subprocess.call(command, cwd=sources, env=environment, **streams)
        if status:
            raise _failure(log)
        advance()
        yield work / (ANDROID_TARGET if ndk else "") / "release"


def android_metadata() -> dict[str, Any]:
    """`cargo metadata`, with the versions of the crates that the last build took. Call it inside `compiled`."""
    command = [find_cargo(), "metadata", "--format-version=1", f"--filter-platform={ANDROID_TARGET}"]
    done = subprocess.run(
        command, cwd=_work_folder() / "sources", stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        raise CompileError(
            "cargo couldn't list the crates for their licence notices. Check the network. It said:\n"
            + done.stderr.decode(errors="replace")
        )
    return dict(json.loads(done.stdout))


def _work_folder() -> Path:
    return Path(os.environ.get("CARGO_TARGET_DIR") or cache_folder() / "cargo").absolute()


def _copy_sources(work: Path) -> Path:
    """cargo writes a lock file beside the sources, and an installed package may be read-only."""
    # Installations share it. With a folder for each, cargo would take one's build for another's.
    folder = work / "sources"
    files = source_files()
    for stale in {path.relative_to(folder) for path in folder.rglob("*.rs")} - files.keys():
        (folder / stale).unlink()  # beside a folder of its name, a module's earlier file is an error
    for name, content in files.items():
        copy = folder / name
        if not (copy.is_file() and copy.read_bytes() == content):  # a file with a new time is compiled again
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    return folder


def _failure(log: Path) -> CompileError:
    text = log.read_text("utf-8", "replace")
    if re.search(rf"`{ANDROID_TARGET}` target may not be installed", text):
        return CompileError(
            f"Rust has no standard library for Android. Run `rustup target add {ANDROID_TARGET}`."
        )
    tail = "\n".join(text.splitlines()[-25:])
    return CompileError(
        f"The runtime didn't build. It needs Rust 1.93 or later, a linker, and its crates. {log} ends:\n{tail}"
    )
