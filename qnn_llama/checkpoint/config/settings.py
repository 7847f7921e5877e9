"""A checkpoint's JSON files."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qnn_llama.errors import CheckpointError, QnnLlamaError

Settings = dict[str, Any]

MAX_SETTINGS_BYTES = 64 * 2**20
FROM_MLX = (
    "Give the folder that `mlx_lm.fuse --dequantize` writes for an adapter, "
    "or `mlx_lm.convert --dequantize` for a model."
)
_REMOVE_THEM = "If they don't change what the model computes, remove them."
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames `path` for whatever a library raises while parsing it."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy or download the checkpoint again, whole.")
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
                )
        yield
    except (QnnLlamaError, MemoryError):
        raise
    except Exception as error:  # safetensors and tokenizers raise nothing narrower
        raise CheckpointError(f"Can't read {path}: {error}. Fix the file or download it again.") from error


def read_settings(path: Path) -> Settings:
    with reading(path):
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"it is over the limit of {MAX_SETTINGS_BYTES >> 20} MiB for a settings file")
        settings = json.loads(path.read_bytes(), object_hook=_with_infinities)
        if not isinstance(settings, dict):
            raise ValueError("it doesn't hold a JSON object")
        return settings


def _with_infinities(value: Settings) -> Settings | float:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def refuse_settings(
    settings: Settings, unknown: Iterable[str], where: str, remedy: str = _REMOVE_THEM
) -> None:
    """Raises unless every setting in `unknown` is null."""
    named = [f"{key} = {settings[key]!r:.80}" for key in sorted(unknown) if settings[key] is not None]
    if named:
        raise CheckpointError(
            f"{where} has settings that qnn-llama doesn't support: {listing(named)}. {remedy}"
        )


def positive(settings: Settings, key: str, default: float | None = None) -> Any:
    value = settings.get(key)
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value}")
    return default if value is None else value


def listing(names: Iterable[str], limit: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
