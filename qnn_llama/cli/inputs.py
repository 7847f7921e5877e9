"""Reads what a user gives a chat: a piped prompt, JSON files, and KEY=VALUE pairs."""

import io
import json
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from contextlib import suppress
from pathlib import Path
from typing import Any

from qnn_llama.data import row_tools
from qnn_llama.errors import UsageError
from qnn_llama.files import user_path
from qnn_llama.text.messages import checked_tools

MAX_INPUT = 4 * 2**20  # bytes of a piped prompt or a file


def read_piped() -> str:
    """UTF-8, or the UTF-16 that PowerShell writes."""
    data = sys.stdin.buffer.read(MAX_INPUT + 1)
    if len(data) > MAX_INPUT:
        raise UsageError(f"The piped prompt has over {MAX_INPUT:,} bytes. Give a shorter one.")
    encoding = "utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig"
    with suppress(UnicodeDecodeError):
        if "\0" not in (text := io.TextIOWrapper(io.BytesIO(data), encoding).read()):
            return text
    raise UsageError("The piped prompt isn't UTF-8 text. Save it as UTF-8.")


def existing_file(given: str | Path) -> Path:
    if not (path := user_path(given)).exists() or path.is_dir():
        raise UsageError(f"There is no file {path}. Check the path.")
    return path


def read_schema(path: str | Path) -> dict[str, Any]:
    """The schema may lie in the wrapper that OpenAI's response_format has, which would otherwise allow anything."""
    schema = _read_json(path)
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise UsageError(f'{path} isn\'t a JSON schema. Give an object, such as {{"type": "object"}}.')
    return schema


def read_tools(path: str | Path) -> list[dict[str, Any]] | None:
    tools = _read_json(path)
    given = tools.get("tools", [tools]) if isinstance(tools, dict) else tools
    return checked_tools(row_tools.read_tools(given) or given)


def read_template_args(pairs: list[str] | None) -> dict[str, Any]:
    return read_pairs(pairs, "--template-arg", "enable_thinking=false")


def read_pairs(pairs: list[str] | None, flag: str, example: str) -> dict[str, Any]:
    parts = [pair.partition("=") for pair in pairs or []]
    if wrong := [key + equals for key, equals, _ in parts if not (key and equals)]:
        raise UsageError(f"{flag} can't be {wrong[0]!r}. Give KEY=VALUE, such as {example}.")
    return {key.strip(): read_value(value) for key, _, value in parts}


def read_value(text: str) -> Any:
    """JSON, or else the text itself, since a shell takes the quotes away. False must never become a true text."""
    word = {"true": "true", "false": "false", "none": "null"}.get(text.strip().lower(), text)
    try:
        return json.loads(word)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise UsageError(f"{text:.80} isn't valid JSON: {error}. Correct it.") from None
        return text


def _read_json(path: str | Path) -> Any:
    with existing_file(path).open("rb") as file:
        data = file.read(MAX_INPUT + 1)
    if len(data) > MAX_INPUT:
        raise UsageError(f"{path} has over {MAX_INPUT:,} bytes. Give a shorter one.")
    try:
        return json.loads(data)  # it reads UTF-8, UTF-16 and UTF-32, with or without a BOM
    except (ValueError, RecursionError) as error:
        found = f", at {error.doc[error.pos :][:20]!r}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"{path} isn't valid JSON: {error}{found}. Correct it.") from None


def read_provider_options(pairs: list[str] | None) -> dict[str, str]:
    """The values stay text, as the plugin takes them."""
    if wrong := next((pair for pair in pairs or () if "=" not in pair), None):
        raise UsageError(f"--provider-option can't be {wrong!r}. Give KEY=VALUE, such as vtcm_mb=8.")
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in pairs or ())}
