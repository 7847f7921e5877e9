"""The emulator can't load shared weights, so it runs a twin: the same graphs, compiled without sharing."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from qnn_llama.bundle import TWIN_FOLDER, Bundle
from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import Binary, Programs
from qnn_llama.bundle.weights import stage_files
from qnn_llama.errors import BundleError, UsageError
from qnn_llama.files import cache_folder, readable_size, sha256, write_text
from qnn_llama.htp.compiler import shares_weights
from qnn_llama.htp.program import program_path
from qnn_llama.htp.stages import Build, compiling
from qnn_llama.memory import total_memory
from qnn_llama.progress import Progress

_INDEX = TypeAdapter(tuple[tuple[Binary, ...], list[str]])  # with their files' checksums
_WHOLE_STAGE_BYTES = 4e9  # of the compiler's memory


def programs_for(bundle: Bundle, emulator: bool, progress: Progress) -> Programs:
    """The twin's binaries, or the bundle's own once they are found to be sound."""
    if emulator and bundle.chip != CPU:
        return emulator_twin(bundle, progress, whole=True)
    if fault := bundle.binaries_fault:
        raise BundleError(fault)
    for binary in bundle.binaries:
        if binary.shared_weights and not shares_weights(bundle.chip):
            raise BundleError(
                f"This bundle shares its weights between graphs, which {bundle.chip} can't load. "
                f"Compile it again with `{bundle.compile_command}`."
            )
        for name in binary.files:
            bundle.file(name)
    return Programs(bundle.path, bundle.binaries)


def emulator_twin(bundle: Bundle, progress: Progress | None = None, *, whole: bool = False) -> Programs:
    """Built on first use, and kept in the bundle, or in the user's cache if the bundle is read-only.

    With a copy of the weights in each graph, a large shard takes several times the memory that it took export.
    So each of its graphs gets a binary of its own, unless the stages must stay `whole`, as in a pack.
    """
    chips = (bundle.for_npu("The emulator").chip,)
    build = Build(bundle.config, bundle.layout, bundle.encodings, bundle.file, chips, for_device=False)
    peak = max(build.compiler_peaks)
    if whole and peak > total_memory():
        raise UsageError(
            f"For the emulator each graph has its own weights, and compiling a shard so takes about "
            f"{readable_size(peak)}, more than this host has. Export a copy of the bundle with more --shards, and "
            "pack that. `verify` and --engine htp need no such copy."
        )
    apart = not whole and peak > _WHOLE_STAGE_BYTES
    builds = [replace(build, only=index) for index in range(len(bundle.layout.shapes))] if apart else [build]
    files = dict.fromkeys(name for stage in bundle.layout.stages for name in stage_files(stage))
    identity = repr(([sha256(bundle.file(name)) for name in files], build.identity(), apart))
    home = bundle.path if os.access(bundle.path, os.W_OK) else cache_folder()
    folder = home / TWIN_FOLDER / hashlib.sha256(identity.encode()).hexdigest()[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        return Programs(folder, _finished(folder) or _build(builds, folder, progress or Progress()))


def _finished(folder: Path) -> tuple[Binary, ...] | None:
    try:
        binaries, checksums = _INDEX.validate_json((folder / "index.json").read_bytes())
        return binaries if checksums == _checksums(folder, binaries) else None
    except (FileNotFoundError, ValueError):
        return None


def _checksums(folder: Path, binaries: tuple[Binary, ...]) -> list[str]:
    return [sha256(path) for each in binaries for path in (folder / each.file, program_path(folder, each))]


def _build(builds: Sequence[Build], folder: Path, progress: Progress) -> tuple[Binary, ...]:
    shutil.rmtree(folder, ignore_errors=True)
    advance = progress.stage("Compiling for the emulator, once", sum(len(build.targets) for build in builds))
    binaries: tuple[Binary, ...] = ()
    for build in builds:
        place = "" if build.only is None else f"graph_{build.only}/"
        with compiling(build, folder / place, folder / place, advance) as wait:
            binaries += tuple(replace(binary, file=place + binary.file) for binary in wait())
    checksums = _checksums(folder, binaries)
    write_text(folder / "index.json", _INDEX.dump_json((binaries, checksums)).decode())
    return binaries
