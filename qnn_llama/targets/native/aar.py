"""The Kotlin library of runner/android/ as an AAR, in a Maven repository that an app's Gradle build can name.

The AAR holds the libraries of ONNX Runtime and QNN itself. As a dependency, ONNX Runtime's own AAR would add the
INTERNET permission to an app, and a component that starts its telemetry with the app's process.
"""

import hashlib
import io
import json
import shutil
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from filelock import FileLock

from qnn_llama.bundle.chips import CHIPS
from qnn_llama.errors import CompileError, UnsupportedHost
from qnn_llama.files import cache_folder, replacing, replacing_folder
from qnn_llama.progress import Progress
from qnn_llama.targets.native.hexagon import is_skel, skel_name
from qnn_llama.targets.native.libraries import PLUGIN, RUNTIME

SOURCES = (Path(__file__).parents[2] / "runner" / "android" / "library").resolve()
# Phone.kt knows both. The second is as long as ONNX Runtime's own name, which it overwrites in the library.
ASSETS, RENAMED_RUNTIME = "assets/qnn-llama", "libqnnllamaort.so"
_POM_NAMESPACE = "http://maven.apache.org/POM/4.0.0"
_JVM_OPTIONS = b"-XX:TieredStopAtLevel=1"  # a run is too short to repay the JVM's optimizing compiler


def write_repository(
    folder: Path, libraries: Mapping[str, Path], notices: Mapping[str, bytes], progress: Progress
) -> Path:
    """Returns the AAR. Other files in `folder`, such as other versions, stay."""
    pom = _published_pom()
    group, name, version = (pom.findtext(f"{{*}}{tag}", "") for tag in ("groupId", "artifactId", "version"))
    archive = {file: (SOURCES / file).read_bytes() for file in ("AndroidManifest.xml", "proguard.txt")}
    archive |= {"classes.jar": compiled_classes(progress), "R.txt": b""}
    archive |= library_entries(libraries)
    archive |= {f"{ASSETS}/licenses/{name}": content for name, content in notices.items()}
    sources = {f"qnn/llama/{path.name}": path.read_bytes() for path in SOURCES.glob("src/*.kt")}
    files = {
        ".aar": _zipped(archive),
        "-sources.jar": _zipped(sources),
        ".pom": ElementTree.tostring(pom, "utf-8", default_namespace=_POM_NAMESPACE),
    }
    folder = folder.joinpath(*group.split("."), name, version)
    folder.mkdir(parents=True, exist_ok=True)
    for ending, content in files.items():
        with replacing(folder / f"{name}-{version}{ending}") as scratch:
            scratch.write_bytes(content)
    return folder / f"{name}-{version}.aar"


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


def compiled_classes(progress: Progress) -> bytes:
    """A jar."""
    paths = [SOURCES / "pom.xml", *SOURCES.glob("src/*.kt")]
    files = {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in paths}
    classes = maven_build(files, progress) / "classes"
    compiled = [path for path in classes.rglob("*") if path.is_file()]
    return _zipped({path.relative_to(classes).as_posix(): path.read_bytes() for path in compiled})


def maven_build(files: Mapping[str, bytes], progress: Progress) -> Path:
    """The target folder of a Maven project with these files. It is kept in the cache, as Kotlin compiles slowly."""
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    project = cache_folder() / "kotlin" / digest[:16]
    project.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(project.with_suffix(".lock")):
        if not project.is_dir():
            advance = progress.stage("Compiling the Kotlin library", 1)
            with replacing_folder(project) as scratch:
                for name, content in {**files, ".mvn/jvm.config": _JVM_OPTIONS}.items():
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).write_bytes(content)
                _compile(scratch)
            advance()
    return project / "target"


def _compile(project: Path) -> None:
    if not (maven := shutil.which("mvn")):
        raise UnsupportedHost(
            "The Kotlin library needs Maven and a JDK, and mvn isn't on the PATH. Install it."
        )
    command = [maven, "--batch-mode", "--quiet", "compile"]
    done = subprocess.run(
        command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        start = "\n".join((done.stdout + done.stderr).splitlines()[:25])
        raise CompileError(
            "The Kotlin library didn't build. It needs JDK 17 or later, and the first time a network. "
            f"Maven said:\n{start}"
        )


def _published_pom() -> ElementTree.Element:
    """Only what an app needs to know: the AAR's name, and what it depends on at run time."""
    pom = ElementTree.parse(SOURCES / "pom.xml").getroot()
    (build,), (packaging,), (dependencies,) = (
        pom.findall(f"{{*}}{tag}") for tag in ("build", "packaging", "dependencies")
    )
    pom.remove(build)
    packaging.text = "aar"
    for dependency in dependencies.findall("*[{*}scope='provided']"):
        dependencies.remove(dependency)
    return pom


def _zipped(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, so Gradle doesn't rebuild an app for nothing."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
