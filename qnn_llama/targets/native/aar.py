"""The Kotlin library of runner/android/ as an AAR, in a Maven repository that an app's Gradle build can name.

The AAR holds the libraries of ONNX Runtime and QNN itself. As a dependency, ONNX Runtime's own AAR would add the
INTERNET permission to an app, and a component that starts its telemetry with the app's process.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from qnn_llama.bundle.chips import CHIPS
from qnn_llama.progress import Progress
from qnn_llama.targets.native import kotlin
from qnn_llama.targets.native.hexagon import is_skel, skel_name
from qnn_llama.targets.native.libraries import PLUGIN, RUNTIME

# Phone.kt knows both. The second is as long as ONNX Runtime's own name, which it overwrites in the library.
ASSETS, RENAMED_RUNTIME = "assets/qnn-llama", "libqnnllamaort.so"


def write_repository(
    folder: Path, libraries: Mapping[str, Path], notices: Mapping[str, bytes], progress: Progress
) -> Path:
    """Returns the AAR."""
    archive = {file: (kotlin.SOURCES / file).read_bytes() for file in ("AndroidManifest.xml", "proguard.txt")}
    archive |= {"classes.jar": kotlin.compiled_classes("android", progress), "R.txt": b""}
    archive |= library_entries(libraries)
    archive |= {f"{ASSETS}/licenses/{name}": content for name, content in notices.items()}
    return kotlin.publish(folder, "android", kotlin.zipped(archive))


def library_entries(libraries: Mapping[str, Path]) -> dict[str, bytes]:
    """By their paths in the AAR, with the index that Phone.kt reads.

    Skels are assets. They are the NPU's code and aligned for its 4 KB pages, which Google Play refuses under lib/.
    """
    contents = {name: path.read_bytes() for name, path in sorted(libraries.items())}
    skels = {name: content for name, content in contents.items() if is_skel(name)}
    # An app may have its own ONNX Runtime. Two files of one name fail its build, and with one SONAME, the linker
    # would give the app's Java binding whichever was loaded first.
    for name in contents.keys() & {RUNTIME, PLUGIN}:
        contents[name] = contents[name].replace(f"{RUNTIME}\0".encode(), f"{RENAMED_RUNTIME}\0".encode())
    native = {
        RENAMED_RUNTIME if name == RUNTIME else name: contents[name] for name in contents if name not in skels
    }
    index = {
        "libraries": list(native),
        "skels": {name: len(content) for name, content in skels.items()},
        "digest": hashlib.sha256(b"".join(skels.values())).hexdigest()[:16],
        "chips": [{"name": chip.name, "parts": chip.parts, "skel": skel_name(chip)} for chip in CHIPS],
    }
    entries = {f"jni/arm64-v8a/{name}": content for name, content in native.items()}
    entries |= {f"{ASSETS}/skels/{name}": content for name, content in skels.items()}
    return entries | {f"{ASSETS}/index.json": json.dumps(index).encode()}
