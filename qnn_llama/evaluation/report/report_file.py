"""Keeps a report from overwriting a file that isn't one."""

from pathlib import Path

from qnn_llama.errors import UsageError

GENERATOR = "qnn-llama report"


def check_report_path(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if GENERATOR.encode() in file.read(512):
                return
    raise UsageError(
        f"{path} exists and isn't a qnn-llama report, so it is left alone. Choose another --report."
    )
