"""Compiles an app's side of the Kotlin library: its tests, the sample app, and the examples in the docs.

`python -m support.kotlin` fills the cache ahead of the tests.
"""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from qnn_llama.errors import CompileError
from qnn_llama.progress import Progress
from qnn_llama.targets.native import aar, kotlin
from support.native import unavailable

ROOT = Path(__file__).parents[2]
TESTS, SAMPLE = ROOT / "tests/runner/android", ROOT / "runner/android/sample"
# The ones that an IDE would add to an example.
IMPORTS = (
    "android.content.Context",
    "java.io.File",
    "javax.crypto.*",
    "kotlinx.coroutines.*",
    "kotlinx.serialization.Serializable",
    "org.json.*",
    "qnn.llama.*",
)


def examples(page):
    code = re.findall(r"^```kotlin\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join([f"package docs.{page.stem.lower()}", *(f"import {name}" for name in IMPORTS), *code])


def class_path():
    """They are a module apart from the library, so they see only what is public in it."""
    files = {
        f"src/{path.name}": path.read_bytes()
        for path in (*TESTS.glob("src/*.kt"), *SAMPLE.glob("src/**/*.kt"))
    }
    for page in (
        ROOT / "README.md",
        *(ROOT / f"docs/{name}.md" for name in ("android", "delivery", "walkthrough")),
    ):
        files[f"src/{page.stem}.kt"] = examples(page).encode()
    return _compiled(files | {"pom.xml": (TESTS / "pom.xml").read_bytes()})


def desktop_class_path():
    """A program on the desktop jar, with only what that jar's POM brings, and JUnit."""
    files = {f"src/{path.name}": path.read_bytes() for path in TESTS.glob("desktop/*.kt")}
    return _compiled(files | {"pom.xml": (TESTS / "pom.xml").read_bytes()}, "desktop")


def robolectric_class_path(scratch):
    """The sample's tests, without the sample, which Gradle compiles for them."""
    files = {
        f"src/{path.name}": path.read_bytes()
        for path in (*TESTS.glob("app/*.kt"), TESTS / "src/PackServer.kt")
    }
    poms = {"pom.xml": TESTS / "app/pom.xml", "tests.xml": TESTS / "pom.xml"}
    try:
        paths = _compiled(files | {name: path.read_bytes() for name, path in poms.items()}).split(os.pathsep)
    except CompileError as error:
        if "Could not resolve dependencies" not in str(error):
            raise
        unavailable(
            f"needs Robolectric and androidx.test from Maven, through a mirror that has both: {error}"
        )
    for index, path in enumerate(paths):
        if path.endswith(".aar"):
            with zipfile.ZipFile(path) as archive:
                paths[index] = archive.extract("classes.jar", scratch / Path(path).stem)
    return os.pathsep.join(paths)


def android_jar():
    """Android 12's own classes and resources."""
    return next(path for path in map(Path, class_path().split(os.pathsep)) if path.match("android-all-*.jar"))


def install_library(runtime, folder, hexagons=()):
    """Unpacks an AAR's libraries and assets, made of the host's runtime. Returns the environment of its JVM."""
    folder.mkdir()
    libraries = {path.name: path for path in (runtime / "lib").iterdir()}
    for hexagon in hexagons:
        (skel := folder / f"libQnnHtpV{hexagon}Skel.so").write_text(f"v{hexagon}")
        libraries[skel.name] = skel
    for name, content in aar.library_entries(libraries).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/libQnnHtp.so"):  # a second copy of the emulator aborts the process
            (folder / name).hardlink_to(libraries["libQnnHtp.so"])
        else:
            (folder / name).write_bytes(content)
    # The host's libraries need a C++ runtime, which they look for by a path from their own folder.
    return {"LC_ALL": "C.UTF-8", "LD_LIBRARY_PATH": str(runtime / "onnxruntime_qnn.libs")}


def junit(classes, count, class_path, options, folder, environment):
    """Runs the `count` cases of these classes in one JVM, whether they pass or not."""
    java = [shutil.which("java"), "-XX:TieredStopAtLevel=1", *options, "-cp", class_path]
    done = subprocess.run(
        [*java, "org.junit.runner.JUnitCore", *classes],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=600,
    )
    assert re.search(rf"^(OK \({count} tests\)|Tests run: {count},)", done.stdout, re.M), done.stdout
    return done


def assert_passed(done, group, name):
    failure = re.search(rf"^\d+\) {re.escape(name)}\(tests\.{group}\)(\n.+){{1,12}}", done.stdout, re.M)
    assert not failure, failure[0]


def _compiled(files, platform="android"):
    library = {
        "library.xml": kotlin.build_pom(platform),
        "library.jar": kotlin.compiled_classes(platform, Progress()),
    }
    target = kotlin.maven_build(files | library, Progress())
    own = [target / "classes", target.parent / "library.jar"]
    return os.pathsep.join([*map(str, own), (target / "classpath").read_text()])


if __name__ == "__main__":
    class_path()
    desktop_class_path()
