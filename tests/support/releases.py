"""The code of earlier releases, from git's history."""

import subprocess
from pathlib import Path

import pytest


def checked_out(commit, folder):
    archive = subprocess.run(["git", "-C", Path(__file__).parents[2], "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.skip("this clone has no history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
