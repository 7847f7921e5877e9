"""Whether an answer is right, and how sure a difference between two scores is."""

import json
import math
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

_Z_95 = 1.96


def same_answer(one: str, other: str) -> bool:
    """Equal as text, or as JSON: there, white space, the order of keys and the spelling of numbers don't count."""
    one, other = (unicodedata.normalize("NFC", text) for text in (one, other))  # macOS may save accents apart
    with suppress(ValueError, ArithmeticError, RecursionError):
        return one == other or _parsed(one) == _parsed(other)
    return False


def _parsed(text: str) -> Any:
    return _tagged(json.loads(text, parse_float=Decimal, parse_int=Decimal))


def _tagged(value: Any) -> Any:
    """Python takes true for 1, and JSON doesn't."""
    if isinstance(value, dict):
        return {key: _tagged(item) for key, item in value.items()}
    return list(map(_tagged, value)) if isinstance(value, list) else (type(value), value)


def paired_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """A 95% confidence interval for (gained - lost) / count, where both models answered the same rows.

    It is the Wald interval for paired proportions, after adding one row of each kind of change. Without those
    it would have no width when no row changed, however few rows there were.
    """
    up, down = (gained + 1) / (count + 2), (lost + 1) / (count + 2)
    margin = _Z_95 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    return max(-1.0, up - down - margin), min(1.0, up - down + margin)
