"""Compiles the Kotlin library of runner/android/, and publishes it in a folder that Gradle or Maven can name."""

import hashlib
import io
import shutil
import subprocess
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from filelock import FileLock

from qnn_llama.errors import CompileError, UnsupportedHost
from qnn_llama.files import cache_folder, replacing, replacing_folder
from qnn_llama.progress import Progress

# Each is a profile of the POM, and a folder of sources that only it has.
Platform = Literal["android", "desktop"]
SOURCES = (Path(__file__).parents[2] / "runner" / "android" / "library").resolve()
_POM_NAMESPACE = "http://maven.apache.org/POM/4.0.0"
_JVM_OPTIONS = b"-XX:TieredStopAtLevel=1"  # a run is too short to repay the JVM's optimizing compiler


def write_jar(folder: Path, progress: Progress) -> Path:
    """For a desktop JVM. It has no class of Android in it, and no native library."""
    return publish(folder, "desktop", compiled_classes("desktop", progress))


def publish(folder: Path, platform: Platform, archive: bytes) -> Path:
    """Returns the AAR or the jar. Other files in `folder`, such as other versions, stay."""
    pom = _published_pom(platform)
    tags = ("groupId", "artifactId", "version", "packaging")
    group, name, version, packaging = (pom.findtext(f"{{*}}{tag}", "") for tag in tags)
    sources = {f"qnn/llama/{path.name}": path.read_bytes() for path in _source_files(platform)}
    files = {f".{packaging}": archive, "-sources.jar": zipped(sources), ".pom": _as_bytes(pom)}
    folder = folder.joinpath(*group.split("."), name, version)
    folder.mkdir(parents=True, exist_ok=True)
    for ending, content in files.items():
        with replacing(folder / f"{name}-{version}{ending}") as scratch:
            scratch.write_bytes(content)
    return folder / f"{name}-{version}.{packaging}"


def compiled_classes(platform: Platform, progress: Progress) -> bytes:
    """A jar."""
    files = {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in _source_files(platform)}
    classes = maven_build(files | {"pom.xml": build_pom(platform)}, progress) / "classes"
    compiled = [path for path in classes.rglob("*") if path.is_file()]
    return zipped({path.relative_to(classes).as_posix(): path.read_bytes() for path in compiled})


def build_pom(platform: Platform) -> bytes:
    return _as_bytes(_pom(platform))


def find_maven() -> str:
    if maven := shutil.which("mvn"):
        return maven
    raise UnsupportedHost("The Kotlin library needs Maven and a JDK, and mvn isn't on the PATH. Install it.")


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
    command = [find_maven(), "--batch-mode", "--quiet", "compile"]
    done = subprocess.run(
        command, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        start = "\n".join((done.stdout + done.stderr).splitlines()[:25])
        raise CompileError(
            "The Kotlin library didn't build. It needs JDK 17 or later, and the first time a network. "
            f"Maven said:\n{start}"
        )


def _source_files(platform: Platform) -> list[Path]:
    other = "desktop" if platform == "android" else "android"
    return sorted(path for path in SOURCES.glob("src/**/*.kt") if path.parent.name != other)


def _pom(platform: Platform) -> ElementTree.Element:
    """With the platform's dependencies among its own, as Gradle chooses no profile."""
    pom = ElementTree.parse(SOURCES / "pom.xml").getroot()
    (profiles,), (dependencies,) = pom.findall("{*}profiles"), pom.findall("{*}dependencies")
    dependencies.extend(profiles.findall(f"*[{{*}}id='{platform}']/{{*}}dependencies/*"))
    pom.remove(profiles)
    return pom


def _published_pom(platform: Platform) -> ElementTree.Element:
    """Only what an app needs to know: the archive's name, and what it depends on at run time."""
    pom = _pom(platform)
    (build,), (name,), (packaging,), (dependencies,) = (
        pom.findall(f"{{*}}{tag}") for tag in ("build", "artifactId", "packaging", "dependencies")
    )
    pom.remove(build)
    name.text, packaging.text = (name.text, "aar") if platform == "android" else (f"{name.text}-jvm", "jar")
    for dependency in dependencies.findall("*[{*}scope='provided']"):
        dependencies.remove(dependency)
    return pom


def _as_bytes(pom: ElementTree.Element) -> bytes:
    return bytes(ElementTree.tostring(pom, "utf-8", default_namespace=_POM_NAMESPACE))


def zipped(files: Mapping[str, bytes]) -> bytes:
    """The same files give the same bytes, so Gradle doesn't rebuild an app for nothing."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
