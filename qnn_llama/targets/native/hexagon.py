"""Each Hexagon version needs two of QNN's libraries: a skel, which runs on the NPU, and a stub, which calls it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from qnn_llama.bundle.chips import Chip
from qnn_llama.errors import UsageError

_PER_VERSION = re.compile(r"libQnnHtpV(\d+)(Stub|Skel)\.so")


def skel_name(chip: Chip) -> str:
    return f"libQnnHtpV{chip.hexagon}Skel.so"


def is_skel(name: str) -> bool:
    return name.endswith("Skel.so")


def version_of(name: str) -> int | None:
    """None for a library that every chip needs."""
    return int(match[1]) if (match := _PER_VERSION.fullmatch(name)) else None


def for_chips(libraries: Mapping[str, Path], chips: Sequence[Chip]) -> dict[str, Path]:
    """Without the stubs and skels of other chips."""
    for chip in chips:
        for name in (skel_name(chip), skel_name(chip).replace("Skel", "Stub")):
            if name not in libraries:
                raise UsageError(
                    f"{chip} has Hexagon v{chip.hexagon}, and Qualcomm's Maven package has no {name}. Give a "
                    "QAIRT SDK that has it with --sdk, or leave this chip out of --soc."
                )
    wanted = {None, *(chip.hexagon for chip in chips)}
    return {name: path for name, path in libraries.items() if version_of(name) in wanted}
