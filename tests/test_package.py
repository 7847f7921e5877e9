"""The wheel, built from the sdist as pip would, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLACES = {"qnn_llama": "qnn_llama", "quantizers": "qnn_llama/quantizers", "runner": "qnn_llama/runner"}
UNSHIPPED = shutil.ignore_patterns("*.pyc", "sample", "fuzz", "target", "Cargo.lock", "rustfmt.toml")


def build(kind, source, output):
    code = f"import sys, setuptools.build_meta as backend; backend.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, output], cwd=source, check=True, capture_output=True)
    (built,) = output.iterdir()
    return built


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work = tmp_path_factory.mktemp("package")
    for name in PLACES:
        shutil.copytree(ROOT / name, work / "source" / name, symlinks=True, ignore=UNSHIPPED)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, work / "source")
    shutil.unpack_archive(build("sdist", work / "source", work / "sdist"), work / "unpacked")
    (source,) = (work / "unpacked").iterdir()
    shutil.unpack_archive(build("wheel", source, work / "wheel"), work / "site", "zip")
    return work / "site"


def test_the_wheel_holds_every_source_and_data_file_under_one_name(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["qnn_llama"]
    for folder, place in PLACES.items():
        for parent, folders, names in os.walk(ROOT / folder):
            folders[:] = set(folders) - UNSHIPPED(parent, folders)
            for path in (Path(parent, name) for name in set(names) - UNSHIPPED(parent, names)):
                assert (installed / place / path.relative_to(ROOT / folder)).read_bytes() == path.read_bytes()


@pytest.mark.htp
@pytest.mark.slow_build
def test_the_wheel_exports_and_runs_outside_the_checkout(installed, checkpoint, tmp_path):
    def python(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(installed)},
            text=True,
        )

    assert python("-c", "import qnn_llama.runner as r; print(r.__file__)").startswith(str(installed))
    python("-m", "qnn_llama", "export", checkpoint, "--soc", "SM8650", "--context", "64", "-o", "bundle")
    reply = python("-m", "qnn_llama", "run", "bundle", "Hi", "--engine=htp", "--max-new-tokens=3", "--json")
    assert len(json.loads(reply)["tokens"]) == 3
