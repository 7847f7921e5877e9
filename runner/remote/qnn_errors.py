"""What QNN's errors have meant when a model didn't load or run, and what to do. The native runtime has the table."""

import json
import re
from pathlib import Path

_TABLE = json.loads((Path(__file__).parents[1] / "native/src/npu/errors.json").read_bytes())
ERRORS: dict[int, str] = {known["number"]: known["advice"] for known in _TABLE}
NAMES: dict[str, int] = {known["name"]: known["number"] for known in _TABLE}
# QNN's own lines give a number, and the plugin's a name.
_MENTION = re.compile(
    r"\b(?i:err(?:or)?(?: code)?|symbols|instance)\W{1,3}((?i:0x[0-9a-f]{1,8})|\d{1,9})\b|\b(QNN_\w+)"
)


def explain(number: int, hexagon: int | None = None) -> str:
    return f"QNN error {number}: " + ERRORS[number].format(skel=f"libQnnHtpV{hexagon or 'NN'}Skel.so")


def explain_log(log: str, hexagon: int | None = None) -> list[str]:
    """The known errors in a log, earliest first: later ones tend to follow from it."""
    mentions = _MENTION.findall(log)
    numbers = (
        NAMES.get(name) or int(text or "0", 16 if "x" in text.lower() else 10) for text, name in mentions
    )
    return [explain(number, hexagon) for number in dict.fromkeys(numbers) if number in ERRORS]
