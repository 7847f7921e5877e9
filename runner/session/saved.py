"""A session on disk: one safetensors file with its ids, keys and values, and its messages as metadata."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from qnn_llama.bundle.adapters import read_metadata, tensors_checksum
from qnn_llama.errors import UsageError
from qnn_llama.files import replacing
from qnn_llama.model.steps import CacheEntries, Floats
from qnn_llama.runner.engines.base import Engine

FORMAT = "qnn-llama session"
# Version 1 has one tensor for the keys of all layers and one for their values. Where a model's entries differ in
# shape, or the conversation has images, version 2 has a tensor for each. The first release reads only 1.
STACKED, BY_NAME = "1", "2"


@dataclass(frozen=True)
class SavedSession:
    ids: list[int]
    messages: list[dict[str, Any]]
    entries: CacheEntries
    images: dict[tuple[str, str], Floats] = field(default_factory=dict)  # embeddings, by key and grid


def check_writable(path: Path) -> None:
    if not path.parent.is_dir():
        raise UsageError(f"The folder {path.parent} doesn't exist. Create it, or save elsewhere.")
    if path.exists() and read_metadata(path).get("format") != FORMAT:
        raise UsageError(f"{path} exists and isn't a saved session. Choose another name.")


def save(path: Path, session: SavedSession, engine: Engine, adapter: str | None = None) -> None:
    tensors: dict[str, Any] = {"ids": np.array(session.ids, np.int32)}
    stacks = {} if session.images else _stacks(engine)
    entries = {kind: np.stack([session.entries[name] for name in names]) for kind, names in stacks.items()}
    tensors |= {name: np.ascontiguousarray(values) for name, values in (entries or session.entries).items()}
    tensors |= {f"image:{key}:{grid}": rows for (key, grid), rows in session.images.items()}
    messages, version = json.dumps(session.messages), STACKED if stacks else BY_NAME
    metadata = {"format": FORMAT, "version": version, "messages": messages} | _owner(engine, adapter)
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, metadata | {"sha256": tensors_checksum(tensors, messages)})
    except SafetensorError as error:
        raise UsageError(f"{path} can't be written ({error}). Free some space, or save elsewhere.") from None


def load(path: Path, engine: Engine, adapter: str | None = None) -> SavedSession:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Give the path of a saved session.")
    metadata = read_metadata(path)
    if metadata.get("format") != FORMAT:
        raise UsageError(f"{path} isn't a saved session, or is cut short. Give a file that save wrote.")
    if (version := metadata.get("version")) not in (STACKED, BY_NAME):
        raise UsageError(f"{path} has version {version}, which is too new. Upgrade qnn-llama.")
    _check_owner(path, metadata, _owner(engine, adapter))
    tensors, messages = load_file(path), metadata.get("messages", "")
    if metadata.get("sha256") != tensors_checksum(tensors, messages):
        raise UsageError(f"{path} is damaged: its checksum doesn't match. Restore another copy.")
    ids = tensors.pop("ids").tolist()
    named = [name.split(":") for name in tensors if name.startswith("image:")]
    images = {(key, grid): tensors.pop(f"image:{key}:{grid}") for _, key, grid in named}
    if version == STACKED:
        names = {kind: [cache.name for cache in engine.plan.caches if cache.kind == kind] for kind in tensors}
        tensors = {name: tensors[kind][at] for kind in names for at, name in enumerate(names[kind])}
    return SavedSession(ids, json.loads(messages), tensors, images)


def _owner(engine: Engine, adapter: str | None) -> dict[str, str]:
    """What a cache's values depend on. The adapter's checksum is part of "model", which every release checks."""
    model = engine.fingerprint + (f"+{engine.adapters[adapter]}" if adapter else "")
    return {"model": model, "adapter": adapter or "", "settings": engine.settings}


def _check_owner(path: Path, saved: dict[str, str], ours: dict[str, str]) -> None:
    if saved.get("model", "").partition("+")[0] != ours["model"].partition("+")[0]:
        raise UsageError(
            f"{path} was saved with another bundle, or across float and quantized engines. "
            "Restore it where it was saved."
        )
    if saved["model"] != ours["model"]:
        name = saved.get("adapter", "")
        if name == ours["adapter"]:
            raise UsageError(
                f"{path} was saved before the adapter {name!r} was replaced. Start a new session."
            )
        adapter = f"the adapter {name!r}" if name else "no adapter"
        raise UsageError(f"{path} was saved with {adapter}. Restore it in a session with {adapter}.")
    if saved.get("settings", ours["settings"]) != ours["settings"]:  # the first release saved none
        raise UsageError(
            f"{path} was saved before the model's config.json was edited. Undo the edit, or start a new session."
        )


def _stacks(engine: Engine) -> dict[str, list[str]]:
    """The caches of each kind; or nothing, if their entries can't be stacked."""
    caches = engine.plan.caches
    if engine.plan.states or any(
        c.window or (c.heads, c.size) != (caches[0].heads, caches[0].size) for c in caches
    ):
        return {}
    return {kind: [c.name for c in caches if c.kind == kind] for kind in {cache.kind for cache in caches}}
