"""Writes a bundle's binaries as ExecuTorch programs (.pte), for an app that runs graphs itself."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import Chip
from qnn_llama.bundle.pack import TABLES_FILE
from qnn_llama.bundle.weights import save_arrays
from qnn_llama.files import check_replaceable, replacing_folder, write_text
from qnn_llama.htp.program import write_program
from qnn_llama.htp.twin import programs_for
from qnn_llama.htp.worker import Worker
from qnn_llama.progress import Progress

INDEX_FILE = "programs.json"
_OWN_FILES = re.compile(
    r"programs\.json|tables\.safetensors|([A-Z][A-Z0-9]+/)?(layers|head|encoder)_\d+_\d+\.pte"
)


def write_programs(
    bundle: Bundle, output: Path, chips: Sequence[Chip], emulator: bool, progress: Progress
) -> None:
    """With the plan, the ports and the position tables. Several chips get a folder each."""
    output, written = output.resolve(), []
    _check_replaceable(output)
    sources = [programs_for(bundle.for_chip(chip), emulator, progress) for chip in chips]
    advance = progress.stage("Writing programs", sum(len(source.binaries) for source in sources))
    with replacing_folder(output) as folder:
        for source in sources:
            for binary in source.binaries:
                chip_folder = "" if len(chips) == 1 else f"{binary.soc}/"
                name = f"{chip_folder}{binary.stage.name}.pte"
                (folder / name).parent.mkdir(exist_ok=True)
                write_program(binary, source.folder, folder / name, Worker(), shared_buffer=not emulator)
                written.append(asdict(replace(binary, file=name)))
                advance()
        save_arrays(folder / TABLES_FILE, bundle.tables)
        write_text(folder / INDEX_FILE, json.dumps({"plan": asdict(bundle.plan), "programs": written}))
        _check_replaceable(output)


def _check_replaceable(output: Path) -> None:
    check_replaceable(output, (output / INDEX_FILE).is_file(), lambda name: bool(_OWN_FILES.fullmatch(name)))
