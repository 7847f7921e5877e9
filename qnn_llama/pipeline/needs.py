"""What an export needs of the host, said and checked beforehand."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from qnn_llama.bundle.chips import Chip
from qnn_llama.errors import UsageError
from qnn_llama.files import readable_size
from qnn_llama.htp.stages import background_compilers, parallel_compilers
from qnn_llama.pipeline.forecast import Forecast
from qnn_llama.pipeline.sizing import PROCESS_BYTES
from qnn_llama.quantizers.recipes.methods import Methods, layer_working_bytes
from qnn_llama.quantizers.recipes.recipe import embedding_bytes


@dataclass(frozen=True)
class Needs:
    host_bytes: int
    disk_bytes: int

    def __str__(self) -> str:
        return (
            f"about {readable_size(self.host_bytes)} of memory and {readable_size(self.disk_bytes)} of disk"
        )


def estimate_needs(stages: Sequence[Forecast], chips: Sequence[Chip], methods: Methods | None) -> Needs:
    """`methods` is None if the quantized weights exist already."""
    config, recipe = stages[0].config, stages[0].recipe
    compilers = sorted((each.compiler_bytes(chip) for each in stages for chip in chips), reverse=True)
    working, scratch = (methods.memory_bytes(config), methods.scratch_bytes(config)) if methods else (0, 0)
    compiling = sum(compilers[: parallel_compilers(compilers)])
    # Quality is measured while the first compilers run.
    measuring = sum(compilers[: background_compilers(compilers)]) + layer_working_bytes(config)
    # The weights as they are, and in each binary.
    files = sum(each.weight_bytes + sum(map(each.file_bytes, chips)) for each in stages)
    host = PROCESS_BYTES + max(working, compiling, measuring if methods else 0)
    return Needs(int(host), embedding_bytes(config, recipe) + files + scratch)


def check_needs(needs: Needs, output: Path, already_written: int) -> None:
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    available += psutil.swap_memory().free
    if needs.host_bytes > available:
        raise UsageError(
            f"This export needs {needs}, and {readable_size(available)} of memory is free. Close other programs, "
            "or use a shorter --context or --effort fast. More --shards need less here, but more on the device."
        )
    free = shutil.disk_usage(next(folder for folder in output.parents if folder.exists())).free
    if needs.disk_bytes > free + already_written:
        raise UsageError(
            f"This export needs {needs}, and the disk of {output} has {readable_size(free)} free. "
            "Make room, or choose another disk with -o."
        )
