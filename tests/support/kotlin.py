"""Compiles an app's side of the Kotlin library: its tests, the sample app, and the examples in the docs.

`python -m support.kotlin` fills the cache ahead of the tests.
"""

import os
import re
from pathlib import Path

from qnn_llama.progress import Progress
from qnn_llama.targets.native import aar

ROOT = Path(__file__).parents[2]
TESTS, SAMPLE = ROOT / "tests/runner/android", ROOT / "runner/android/sample"
# The ones that an IDE would add to an example.
IMPORTS = (
    "android.content.Context",
    "java.io.File",
    "java.net.URL",
    "kotlinx.coroutines.*",
    "org.json.*",
    "qnn.llama.*",
)


def examples(page):
    code = re.findall(r"^```kotlin\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return "\n".join([f"package docs.{page.stem.lower()}", *(f"import {name}" for name in IMPORTS), *code])


def class_path():
    """They are a module apart from the library, so they see only what is public in it."""
    files = {
        f"src/{path.name}": path.read_bytes() for path in (*TESTS.rglob("*.kt"), *SAMPLE.glob("src/**/*.kt"))
    }
    for page in (ROOT / "README.md", ROOT / "docs/android.md", ROOT / "docs/walkthrough.md"):
        files[f"src/{page.stem}.kt"] = examples(page).encode()
    files["pom.xml"], files["library.xml"] = (
        (TESTS / "pom.xml").read_bytes(),
        (aar.SOURCES / "pom.xml").read_bytes(),
    )
    files["library.jar"] = aar.compiled_classes(Progress())
    target = aar.maven_build(files, Progress())
    own = [target / "classes", target.parent / "library.jar"]
    return os.pathsep.join([*map(str, own), (target / "classpath").read_text()])


if __name__ == "__main__":
    class_path()
