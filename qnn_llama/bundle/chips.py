"""The chips that the compiler can target. docs/models.md says where their facts come from."""

import difflib
import re
from dataclasses import dataclass

from qnn_llama.errors import UsageError


@dataclass(frozen=True)
class Chip:
    name: str
    soc_model: int  # QNN's number for the chip
    hexagon: int  # 75 for Hexagon v75
    vtcm_mb: int  # the NPU's own fast memory
    marketing_names: tuple[str, ...] = ()
    bandwidth_gb_s: float | None = None  # at which the NPU reads memory; None without a published figure
    other_parts: tuple[str, ...] = ()  # other part numbers for which Qualcomm's tools compile as for this one

    @property
    def parts(self) -> tuple[str, ...]:
        """A device has this chip if its `ro.soc.model`, in upper case, starts with one of these."""
        return (self.name, *self.other_parts)

    @property
    def has_blocks(self) -> bool:
        """Whether it runs 4-bit weights in blocks (LPBQ)."""
        return self.hexagon >= 69

    @property
    def has_two_bits(self) -> bool:
        """Earlier ones compile 2-bit weights too, and silently compute with others. They get the codes in 4 bits."""
        return self.hexagon >= 73

    @property
    def has_half(self) -> bool:
        """Whether it has float16, which the compiler doesn't check. ExecuTorch's pull request 22542 names these two."""
        return self.hexagon >= 69 and self.name not in ("SM7675", "SM8635")

    @property
    def has_wide_products(self) -> bool:
        """Whether two 16-bit integer tensors can be multiplied, as 16-bit weights or a 16-bit cache need.

        For v85 QAIRT 2.51 compiles that, but on its emulator the products that follow come out wrong.
        """
        return 73 <= self.hexagon < 85

    def __str__(self) -> str:
        return f"{self.name} ({self.marketing_names[0]})" if self.marketing_names else self.name


class _Cpu(Chip):
    """Any processor that ONNX Runtime runs on. It takes every format."""

    has_blocks = has_half = has_wide_products = True


CPU: Chip = _Cpu("cpu", soc_model=0, hexagon=0, vtcm_mb=0)
CHIPS = (
    Chip("SM8350", 30, 68, 4, ("Snapdragon 888", "Snapdragon 888+")),
    Chip("SM8450", 36, 69, 8, ("Snapdragon 8 Gen 1",), other_parts=("QCS8450",)),
    Chip("SM8475", 42, 69, 8, ("Snapdragon 8+ Gen 1", "Snapdragon 8 Gen 1+")),
    Chip("SM8550", 43, 73, 8, ("Snapdragon 8 Gen 2",), other_parts=("QCS8550", "QCM8550")),
    Chip("SM7675", 70, 73, 4, ("Snapdragon 7+ Gen 3",)),
    Chip("SM7750", 86, 73, 4, ("Snapdragon 7 Gen 4", "Dragonwing Q-7790"), other_parts=("QCS7790",)),
    Chip("SM8635", 68, 73, 4, ("Snapdragon 8s Gen 3",)),
    Chip("SM8735", 85, 73, 8, ("Snapdragon 8s Gen 4",)),
    Chip("SM8650", 57, 75, 8, ("Snapdragon 8 Gen 3",), bandwidth_gb_s=60.0),  # arXiv 2509.23324
    Chip("SM8750", 69, 79, 8, ("Snapdragon 8 Elite", "Dragonwing Q-8750"), other_parts=("QCS8750",)),
    Chip("SM8845", 97, 81, 8, ("Snapdragon 8 Gen 5",)),
    Chip("SM8850", 87, 81, 8, ("Snapdragon 8 Elite Gen 5",)),
    Chip("SM8950", 113, 85, 8, ("Snapdragon 8 Elite Gen 6",)),
    Chip("SM8975", 103, 85, 8, ("Snapdragon 8 Elite Extreme Gen 6", "Snapdragon 8 Elite Gen 6 Extreme")),
    Chip(
        "SC8380XP",
        60,
        73,
        8,
        ("Snapdragon X Elite", "Snapdragon X Plus", "Snapdragon X Plus 8-Core", "Snapdragon X Plus 10-Core"),
        other_parts=("SC8340XP", "X1E", "X1P", "QCS5121", "QCS7181"),
    ),
    Chip("SC8480XP", 88, 81, 8, ("Snapdragon X2 Elite",), other_parts=("X2E",)),
    Chip("SA8255", 52, 73, 8, other_parts=("SA8650", "SA8775")),
    Chip("SA8295", 39, 68, 8),
    Chip("SA8540", 62, 68, 8),
    Chip("SA8797", 72, 81, 16),
    Chip("QCM6490", 93, 68, 2, other_parts=("QCS6490",)),
    Chip("QCS9100", 77, 73, 8, ("Dragonwing IQ-9075",), other_parts=("QCS9075",)),
    Chip("SAR2230P", 95, 81, 4),
    Chip("SSG2115P", 46, 73, 2, other_parts=("SAR2130P",)),
    Chip("SSG2125P", 58, 73, 2),
    Chip("SXR1230P", 45, 73, 2),
    Chip("SXR2230P", 53, 69, 8),
    Chip("SXR2330P", 75, 79, 8),
    Chip("SW6100", 96, 81, 4),
)
# Chips that people ask for and that can't be targets, by the reason.
_REFUSED = {
    "has Hexagon v66 or older, and the compiler needs v68 or later": (
        *("SDM845", "SM8150", "SM8250", "SM7250", "SM7225", "SM7150", "SM7125", "SM6375", "SM6350", "SM6225"),
        *("QRB5165", "845", "855", "855+", "865", "865+", "765"),
    ),
    "has an NPU of its own kind that qnn-llama has no target for, and another chip's binary may not load": (
        *("SM7325", "SM7350", "SM7435", "SM7450", "SM7475", "SM7550", "SM6450", "778G"),
        *("QCM6690", "QCS6690", "QCS8275", "QCS8300", "QCS8625", "SA7255"),
    ),
}
# What follows a part number: a variant's letters (SM8750P), a speed bin (-AB), or a laptop's model (X1E-80-100).
_VARIANT = r"[a-z]{0,2}(\d?a[a-f])?|\d{5}"


def find_chip(text: str) -> Chip:
    """The chip with this part number or marketing name, in any letter case and spacing."""
    chips = {_key(name): chip for chip in (*CHIPS, CPU) for name in (*chip.parts, *chip.marketing_names)}
    key = _key(text)
    if chip := chips.get(key) or next((c for c in CHIPS if _is_variant(key, c.parts)), None):
        return chip
    supported = f"Supported: {', '.join(chip.name for chip in CHIPS)}, and cpu for any device."
    for reason, names in _REFUSED.items():
        if _is_variant(key, names):
            raise UsageError(f"{text.strip()} {reason}. {supported}")
    nearest = dict.fromkeys(str(chips[near]) for near in difflib.get_close_matches(key, chips, n=2))
    suggestion = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    raise UsageError(
        f"Unknown chip {text!r}.{suggestion} `adb shell getprop ro.soc.model` names a phone's chip. {supported}"
    )


def chip_of_part(part: str) -> Chip | None:
    """The chip that a device reports. Variants such as SM8750P and SM8650-AB have the NPU of their namesake."""
    return next((chip for chip in CHIPS if part.upper().startswith(chip.parts)), None)


def _is_variant(key: str, parts: tuple[str, ...]) -> bool:
    return any(re.fullmatch(f"{re.escape(_key(part))}({_VARIANT})", key) for part in parts)


def _key(name: str) -> str:
    """Without brand words and punctuation."""
    noise = r"qualcomm|qti|snapdragon|dragonwing|for.galaxy|mobile|platform|\((r|tm)\)|\b5g$|[^a-z0-9+]"
    return re.sub(noise, "", name.strip().lower().replace("plus", "+"))
