"""Adapter files: the codes that a LoRA feeds to the graphs' adapter ports. A bundle and a pack hold them alike."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from qnn_llama.bundle.manifest import Quality
from qnn_llama.bundle.weights import save_arrays
from qnn_llama.errors import BundleError, UsageError

FOLDER, FORMAT, VERSION = "adapters", "qnn-llama adapter", "1"
_SHIPPED = ("source_fingerprint", "quality", "own_quality")
AdapterCodes = dict[str, NDArray[Any]]  # by Port.source


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII) or name.lower() == "none":
        raise UsageError(f"An adapter can't be named {name!r}. Use up to 64 letters, digits, _, . and -.")


class Adapters:
    """Found by listing the folder, and not in a manifest, so that one can be shipped or deleted by itself."""

    def __init__(self, home: Path, fingerprint: str) -> None:
        self._folder, self._fingerprint = home / FOLDER, fingerprint

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def checksums(self) -> dict[str, str]:
        """By name. An adapter of other weights is listed too, and refused when it is used."""
        found = {path.stem: read_metadata(path) for path in sorted(self._folder.glob("[!.]*.safetensors"))}
        return {name: metadata.get("sha256", "") for name, metadata in found.items()}

    def metadata(self, name: str) -> dict[str, str]:
        path = self.path(name)
        metadata = read_metadata(path)
        remedy = f"Make it again with `qnn-llama adapt BUNDLE DIR --name {name}`."
        if metadata.get("format") != FORMAT:
            raise BundleError(f"{path} is missing, cut short, or no adapter of qnn-llama's. {remedy}")
        if metadata.get("version") != VERSION:
            raise BundleError(f"{path} has version {metadata.get('version')}. Upgrade qnn-llama.")
        if metadata.get("model") != self._fingerprint:
            raise BundleError(f"{path} was made for another export's weights. {remedy}")
        return metadata

    def qualities(self, name: str) -> tuple[Quality | None, Quality | None]:
        """On general text and on the user's data, as far as the file has them."""
        metadata = read_metadata(self.path(name))
        try:
            general, own = (json.loads(metadata.get(key, "null")) for key in ("quality", "own_quality"))
            return general and Quality(**general), own and Quality(**own)
        except (ValueError, TypeError):
            return None, None

    def load(self, name: str) -> AdapterCodes:
        expected, codes = self.metadata(name).get("sha256"), load_file(self.path(name))
        if tensors_checksum(codes) != expected:
            raise BundleError(f"{self.path(name)} doesn't match its checksum. Copy it again.")
        return codes

    def check_writable(self, name: str) -> None:
        check_name(name)
        path = self.path(name)
        if path.exists() and read_metadata(path).get("format") != FORMAT:
            raise UsageError(f"{path} exists and isn't an adapter. Delete it, or choose another name.")

    def save(self, name: str, codes: AdapterCodes, facts: Mapping[str, str]) -> None:
        self.check_writable(name)
        header = {"format": FORMAT, "version": VERSION, "model": self._fingerprint}
        save_arrays(self.path(name), codes, {**facts, **header, "sha256": tensors_checksum(codes)})

    def ship(self, name: str, target: "Adapters") -> None:
        """Copies it without the notes of where its LoRA and base lay on this machine. No checksum covers those."""
        facts = {key: value for key, value in self.metadata(name).items() if key in _SHIPPED}
        target.save(name, self.load(name), facts)


def tensors_checksum(tensors: Mapping[str, NDArray[Any]], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}
