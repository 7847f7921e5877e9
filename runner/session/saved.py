"""A session on disk: one safetensors file with its ids, its cache and its images' embeddings.

The metadata has the `messages`, the rest of the State as `window`, and the `encodings` of the tensors that hold codes,
all as JSON. `sha256` covers those three and the tensors.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from qnn_llama.bundle import ENCODINGS
from qnn_llama.bundle.adapters import read_metadata, tensors_checksum
from qnn_llama.errors import UsageError
from qnn_llama.files import replacing
from qnn_llama.model.plan import Plan
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheEntries, Floats
from qnn_llama.runner.session import older
from qnn_llama.runner.session.state import State
from qnn_llama.text.messages import image_keys

FORMAT, VERSION = "qnn-llama session", "3"


class Owner(Protocol):
    """What computed a cache: an Engine, which explains these, or a model on a device."""

    plan: Plan
    fingerprint: str
    settings: str

    @property
    def adapters(self) -> Mapping[str, str]: ...

    @property
    def stored(self) -> Mapping[str, Encoding]: ...


@dataclass(frozen=True)
class SavedSession:
    state: State
    entries: CacheEntries | None  # None if another release of the model saved it. It then has no tokens
    images: dict[tuple[str, str], Floats] = field(default_factory=dict)  # embeddings, by key and grid


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"The folder {path.parent} doesn't exist. Create it, or save elsewhere.")
    if path.exists() and read_metadata(path).get("format") != FORMAT:
        raise UsageError(f"{path} exists and isn't a saved session. Choose another name.")


def save(path: Path, session: SavedSession, owner: Owner, adapter: str | None = None) -> None:
    state = dict(vars(session.state))
    tensors: dict[str, Any] = {"ids": np.array(state.pop("tokens"), np.int32)}
    encodings = {name: each for name, each in owner.stored.items() if each.dtype != "float32"}
    for name, values in (session.entries or {}).items():
        tensors[name] = np.ascontiguousarray(encodings[name].encode(values) if name in encodings else values)
    tensors |= {f"image:{key}:{grid}": rows for (key, grid), rows in session.images.items()}
    metadata = {"format": FORMAT, "version": VERSION, **_origin(owner, adapter)}
    metadata |= {"messages": json.dumps(state.pop("messages")), "window": json.dumps(state)}
    metadata["encodings"] = ENCODINGS.dump_json(encodings).decode()
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, metadata | {"sha256": _checksum(tensors, metadata)})
    except SafetensorError as error:
        raise UsageError(f"{path} can't be written ({error}). Free some space, or save elsewhere.") from None


def load(path: Path, owner: Owner, adapter: str | None = None) -> SavedSession:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Give the path of a saved session.")
    metadata = read_metadata(path)
    if metadata.get("format") != FORMAT:
        raise UsageError(f"{path} isn't a saved session, or is cut short. Give a file that save wrote.")
    if (version := metadata.get("version")) not in (VERSION, *older.VERSIONS):
        raise UsageError(f"{path} has version {version}, which is too new. Upgrade qnn-llama.")
    tensors = load_file(path)
    if metadata.get("sha256") != _checksum(tensors, metadata):
        raise UsageError(f"{path} is damaged: its checksum doesn't match. Restore another copy.")
    if version != VERSION:
        older.upgraded(metadata, tensors, owner.plan, owner.settings)
    messages, window = json.loads(metadata["messages"]), json.loads(metadata["window"])
    state = State(messages, tensors.pop("ids").tolist(), **window)
    if not _is_own(path, metadata, _origin(owner, adapter), state):
        return SavedSession(replace(state, tokens=[]), None)
    for name, encoding in ENCODINGS.validate_json(metadata.get("encodings", "{}")).items():
        tensors[name] = encoding.decode(tensors[name])
    named = [name.split(":") for name in tensors if name.startswith("image:")]
    images = {(key, grid): tensors.pop(f"image:{key}:{grid}") for _, key, grid in named}
    return SavedSession(state, tensors, images)


def date_of(path: Path) -> int | None:
    """State.date, without reading the cache."""
    date: int | None = json.loads(read_metadata(path).get("window", "{}")).get("date")
    return date


def _checksum(tensors: dict[str, Any], metadata: dict[str, str]) -> str:
    return tensors_checksum(
        tensors, "".join(metadata.get(key, "") for key in ("messages", "window", "encodings"))
    )


def _origin(owner: Owner, adapter: str | None) -> dict[str, str]:
    """What a cache's values depend on. The adapter's checksum is part of "model"."""
    model = owner.fingerprint + (f"+{owner.adapters[adapter]}" if adapter else "")
    return {"model": model, "adapter": adapter or "", "settings": owner.settings}


def _is_own(path: Path, saved: dict[str, str], ours: dict[str, str], state: State) -> bool:
    """Whether the file's cache is of use. After an update of the model or the adapter, only its conversation is."""
    if all(saved.get(key, "") == ours[key] for key in ("model", "settings")):
        return True
    if (name := saved.get("adapter", "")) != ours["adapter"]:
        adapter = f"the adapter {name!r}" if name else "no adapter"
        raise UsageError(f"{path} was saved with {adapter}. Restore it in a session with {adapter}.")
    if (is_plain := state.tokens and not state.turns) or image_keys(state.messages):
        what = "plain tokens" if is_plain else "what that one saw of its images"
        raise UsageError(
            f"{path} was saved with another model or adapter, and holds only {what}. Restore it where it was saved."
        )
    return False
