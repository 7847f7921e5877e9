"""Reads a model's JSON, and refuses what the native runtime couldn't hold exactly, with a ValueError."""

import json
import math
from typing import Any

MAX_DEPTH = 100
INTEGERS = range(-(2**63), 2**64)


def first_value(text: str, position: int) -> tuple[Any, int]:
    """The value at `position`, and the place after it."""
    value, end = json.JSONDecoder().raw_decode(text, position)
    return _checked(value, 0), end


def whole_value(text: str) -> Any:
    return _checked(json.loads(text), 0)


def _checked(value: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    if isinstance(value, list | dict):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            _checked(part, depth + 1)
    elif isinstance(value, str):
        value.encode()  # refuses half of a surrogate pair
    elif isinstance(value, int) and value not in INTEGERS:
        raise ValueError("beyond 64 bits")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("not JSON")
    return value
