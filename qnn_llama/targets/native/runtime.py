"""What `qnn-llama build-runtime` writes: qnn-chat, the C library with its header, and the libraries they load."""

import os
import shutil
from pathlib import Path

from qnn_llama.errors import UsageError
from qnn_llama.files import replacing
from qnn_llama.progress import Progress
from qnn_llama.targets.native.aar import write_repository
from qnn_llama.targets.native.cargo import SOURCES, compiled, find_cargo, ndk_linker
from qnn_llama.targets.native.libraries import ONNX_PACKAGES, QNN_PACKAGE, android_libraries, host_libraries

HEADER, PROGRAM, LIBRARY = "include/qnn_llama.h", "bin/qnn-chat", "lib/libqnn_llama.so"


def build_runtime(output: Path, ndk: Path | None, progress: Progress, *, with_libraries: bool = True) -> None:
    """For Android if there is an NDK. Other files in `output` stay."""
    find_cargo()
    if ndk:
        ndk_linker(ndk)
    if output.exists() and not output.is_dir():
        raise UsageError(f"{output} is a file. Give a folder with -o.")
    libraries = {}
    if with_libraries and ndk:
        libraries = {path.name: path for path in android_libraries(ONNX_PACKAGES | QNN_PACKAGE, progress)}
    elif with_libraries:
        libraries = host_libraries()
    # The header comes first, as it marks the folder as ours even if the rest is interrupted.
    files = {HEADER: SOURCES / HEADER}
    files |= {os.path.normpath(f"lib/{name}"): path for name, path in libraries.items()}
    taken = [name for name in (*files, PROGRAM, LIBRARY) if (output / name).exists()]
    if taken and HEADER not in taken:
        raise UsageError(
            f"{output / taken[0]} exists, and build-runtime didn't write it. Choose another folder."
        )
    with compiled(ndk, progress) as built:
        for name, source in (files | {name: built / Path(name).name for name in (PROGRAM, LIBRARY)}).items():
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(output / name) as scratch:
                shutil.copyfile(source, scratch)
                scratch.chmod(0o644 if name == HEADER else 0o755)
    if ndk and with_libraries:
        write_repository(output / "maven", [output / LIBRARY, *libraries.values()], progress)
