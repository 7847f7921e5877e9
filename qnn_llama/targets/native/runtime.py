"""What `qnn-llama build-runtime` writes: qnn-chat, the C library with its header, and the libraries they load."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from qnn_llama.bundle.chips import CHIPS, CPU, Chip
from qnn_llama.errors import UsageError
from qnn_llama.files import readable_size, replacing
from qnn_llama.progress import Progress
from qnn_llama.targets.native import hexagon, kotlin
from qnn_llama.targets.native.aar import write_repository
from qnn_llama.targets.native.cargo import SOURCES, android_metadata, compiled, find_cargo, ndk_linker
from qnn_llama.targets.native.libraries import (
    CPU_PACKAGE,
    ONNX_PACKAGES,
    PLUGIN,
    QNN_PACKAGE,
    android_libraries,
    host_libraries,
)
from qnn_llama.targets.native.notices import crate_notices, library_notices

HEADER, PROGRAM, LIBRARY = "include/qnn_llama.h", "bin/qnn-chat", "lib/libqnn_llama.so"
_BUILT_ON_WINDOWS = ("bin/qnn-chat.exe", "lib/qnn_llama.dll", "lib/qnn_llama.dll.lib")


@dataclass(frozen=True)
class Sdk:
    """A QAIRT SDK, and those of its libraries that take the place of the Maven package's."""

    folder: Path
    libraries: Sequence[Path]


def build_runtime(
    output: Path,
    ndk: Path | None,
    progress: Progress,
    *,
    with_libraries: bool = True,
    chips: Sequence[Chip] = (),
    sdk: Sdk | None = None,
    with_jar: bool = False,
) -> None:
    """For Android if there is an NDK, and then for `chips`, or for all. The user's own files in `output` stay."""
    find_cargo()
    if ndk:
        ndk_linker(ndk)
    if with_jar:
        kotlin.find_maven()
    if output.exists() and not output.is_dir():
        raise UsageError(f"{output} is a file. Give a folder with -o.")
    libraries: dict[str, Path] = {}
    notices: dict[str, bytes] = {}
    if for_app := bool(ndk and with_libraries):
        npus = [chip for chip in chips if chip != CPU]
        packages = CPU_PACKAGE if chips and not npus else ONNX_PACKAGES | ({} if sdk else QNN_PACKAGE)
        paths = [*android_libraries(packages, progress), *(sdk.libraries if sdk else ())]
        libraries = {path.name: path for path in paths}
        libraries = hexagon.for_chips(libraries, npus) if npus else libraries
        notices = library_notices(packages, sdk.folder if sdk else None, progress)
    elif with_libraries:
        libraries = host_libraries()
    # The header comes first, as it marks the folder as ours even if the rest is interrupted.
    files = {HEADER: SOURCES / HEADER}
    files |= {os.path.normpath(f"lib/{name}"): path for name, path in libraries.items()}
    own = _BUILT_ON_WINDOWS if os.name == "nt" and not ndk else (PROGRAM, LIBRARY)
    taken = [name for name in (*files, *own) if (output / name).exists()]
    # An earlier build's libraries for other chips are deleted below.
    taken += [f"lib/{path.name}" for path in output.glob("lib/*") if for_app and _is_for_npu(path.name)]
    if taken and HEADER not in taken:
        raise UsageError(
            f"{output / taken[0]} exists, and build-runtime didn't write it. Choose another folder."
        )
    with compiled(ndk, progress) as built:
        for name, source in (files | {name: built / Path(name).name for name in own}).items():
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(output / name) as scratch:
                shutil.copyfile(source, scratch)
                scratch.chmod(0o644 if name == HEADER else 0o755)
        if for_app:
            notices["crates.txt"] = crate_notices(android_metadata())
    if for_app:
        for earlier in (output / "lib").iterdir():
            if _is_for_npu(earlier.name) and earlier.name not in libraries:
                earlier.unlink()
        _write_notices(output / "licenses", notices)
        libraries[Path(LIBRARY).name] = output / LIBRARY
        archive = write_repository(output / "maven", libraries, notices, progress)
        progress.note(_describe(archive, libraries, is_chosen=bool(chips)))
    if with_jar:
        progress.note(f"The Kotlin library is {kotlin.write_jar(output / 'maven', progress)}")


def _is_for_npu(name: str) -> bool:
    return name in (PLUGIN, "libQnnHtp.so", "libQnnSystem.so") or hexagon.version_of(name) is not None


def _write_notices(folder: Path, notices: Mapping[str, bytes]) -> None:
    for name, content in notices.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def _describe(archive: Path, libraries: Mapping[str, Path], *, is_chosen: bool) -> str:
    versions = ", ".join(
        f"v{hexagon.version_of(name)}" for name in sorted(libraries) if hexagon.is_skel(name)
    )
    engines = f"Hexagon {versions} and on the CPU" if versions else "the CPU alone"
    text = f"The library adds about {readable_size(archive.stat().st_size)} to an APK, and runs on {engines}."
    if is_chosen:
        return text
    if lacking := [chip.name for chip in CHIPS if hexagon.skel_name(chip) not in libraries]:
        text += f" Qualcomm's Maven package has no skel for {', '.join(lacking)}: those need --sdk."
    return f"{text} It is smaller if you name your packs' chips with --soc."
