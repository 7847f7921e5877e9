"""Whether an answer is right, and how sure a difference between two scores is."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from qnn_llama.errors import UsageError

Match = Callable[[str, str], object]  # of an answer and one expected answer. True if it is right

_Z_95 = 1.96
# Scripts that put no spaces between words: Thai and Lao, Burmese, Khmer, and those of Chinese, Japanese and Korean.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7ff"
_LETTER = rf"(?:(?![{_UNSPACED}])[\p{{L}}\p{{M}}\p{{N}}])"
_MINUS, _WITHIN_NUMBERS = r"[-\u2212\u2013]", r"[.,:/\u2044]"


def same_answer(one: str, other: str) -> bool:
    """Equal as text, or as JSON: there, white space, the order of keys and the spelling of numbers don't count."""
    one, other = (unicodedata.normalize("NFC", text) for text in (one, other))  # macOS may save accents apart
    with suppress(ValueError, ArithmeticError, RecursionError):
        return one == other or _parsed(one) == _parsed(other)
    return False


def contains(answer: str, expected: str) -> bool:
    """As whole words and whole numbers, so that "no" isn't in "know", nor "4" in "4.5" or "-4"."""
    answer, expected = (
        " ".join(unicodedata.normalize("NFKC", t).casefold().split()) for t in (answer, expected)
    )
    before = f"(?<!{_LETTER})" * bool(regex.match(rf"{_LETTER}|{_MINUS}\d", expected))
    after = f"(?!{_LETTER})" * bool(regex.match(_LETTER, expected[-1]))
    if expected[0].isdigit():
        before += rf"(?<!\d{_WITHIN_NUMBERS}|(?<!{_LETTER}){_MINUS}\p{{Sc}}?|(?<!{_LETTER}|\.)\.)"
    if expected[-1].isdigit():
        after += rf"(?!{_WITHIN_NUMBERS}\d)"
    return bool(regex.search(before + regex.escape(expected) + after, answer))


def has_pattern(answer: str, expected: str) -> bool:
    answer, expected = (unicodedata.normalize("NFC", text) for text in (answer, expected))
    return bool(re.search(expected, answer))


def has_fields(answer: str, expected: str) -> bool:
    """The answer's JSON may have more fields, at any depth, and may lie in a code fence."""
    answer, expected = (unicodedata.normalize("NFC", text) for text in (answer, expected))
    fenced = re.search(r"```\w*\s(.*?)```", answer, re.DOTALL)
    for text in (answer, *(fenced.groups() if fenced else ())):
        with suppress(ValueError, ArithmeticError, RecursionError):
            return _holds(_parsed(text), _parsed(expected))
    return False


def _holds(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(given, dict):
        return all(key in given and _holds(given[key], value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(given, list):
        return len(given) == len(wanted) and all(map(_holds, given, wanted))
    return bool(given == wanted)


_MATCHES: dict[str, Match] = {
    "exact": same_answer,
    "contains": contains,
    "regex": has_pattern,
    "fields": has_fields,
}


def find_match(match: str | Match) -> Match:
    if not (callable(match) or match in _MATCHES):
        raise UsageError(f"There is no --match {match!r}. Choose from {', '.join(_MATCHES)}.")
    return match if callable(match) else _MATCHES[match]


def check_expected(match: Match, expected: str) -> None:
    """Refuses one that every answer would match, or none."""
    if match in (contains, has_pattern) and not expected.strip():
        raise UsageError("Its expected answer is empty, so any answer would be right. Fill it in.")
    if match is has_pattern:
        try:
            re.compile(expected)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{expected!r:.80} isn't a regular expression: {error}. Escape it, or use --match contains."
            ) from error
    if match is has_fields:
        with suppress(ValueError, ArithmeticError, RecursionError):
            if (wanted := _parsed(expected)) != {} and isinstance(wanted, dict | list):
                return
        raise UsageError(f"{expected!r:.80} isn't JSON with fields. Correct it, or use another --match.")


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
