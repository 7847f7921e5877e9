"""A pack for apps: only the files that a device needs. docs/pack.md describes the format."""

import gzip
import hashlib
import json
import shlex
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from safetensors.numpy import load_file

from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.folder import CheckedFolder, starts_with_mark
from qnn_llama.bundle.manifest import DRAFT_FOLDER, MAX_MANIFEST_BYTES, Binary, Draft, FileRecord
from qnn_llama.bundle.older import check_convertible
from qnn_llama.errors import BundleError
from qnn_llama.files import user_path, write_text
from qnn_llama.model.plan import Plan
from qnn_llama.model.steps import Floats
from qnn_llama.text.checks import TextCheck
from qnn_llama.text.spec import Chat, TokenizerSpec

MANIFEST, CHECKSUM = "pack.json", "pack.sha256"
# Not .gz: Android's Gradle plugin unpacks and renames every asset that ends so.
TOKENIZER_FILE, SYSTEM_FILE = "tokenizer.json.gzip", "system.session"
TABLES_FILE = "tables.safetensors"
FORMAT, FORMAT_VERSION = "qnn-llama-pack", 2
ASSET_PACK_BYTES = 1_500_000_000  # the most that one of Google Play's asset packs may hold
MAX_TOKENIZER_BYTES = 256 << 20
REMEDY = "Copy the pack again, or run `qnn-llama pack` again."


@dataclass(frozen=True)
class PackedChip:
    hexagon: int
    soc_model: int
    parts: tuple[str, ...]  # a device has this chip if its part number starts with one of these
    estimated_seconds: dict[str, float]  # by route, as `timing.route_seconds` gives them
    plan: Plan | None = None  # in place of the pack's


@dataclass(frozen=True)
class Expectation:
    """For the self-test."""

    ids: tuple[int, ...]
    next: tuple[tuple[int, ...], ...]  # for each position, the tokens that may be likeliest after it


@dataclass(frozen=True, kw_only=True)
class PackManifest:
    name: str
    fingerprint: str
    qairt_version: str
    emulator: bool
    plan: Plan
    binaries: tuple[Binary, ...]
    chips: dict[str, PackedChip]
    embedding: tuple[str, ...]  # files of consecutive rows
    chat: Chat
    system: str | None
    files: dict[str, FileRecord]
    draft: Draft | None = None
    checks: tuple[TextCheck, ...] = ()
    ruin: str | None = None  # the finding, if quantizing ruined the model
    expectation: Expectation | None = None
    # The adapters that it was packed with, for a download. A pack loads without them.
    optional_files: dict[str, FileRecord] = field(default_factory=dict)


_ADAPTER = TypeAdapter(PackManifest)


def is_pack(path: Path) -> bool:
    """True for a damaged pack too, while either file of its manifest is there."""
    return starts_with_mark(path / MANIFEST, FORMAT) or (path / CHECKSUM).is_file()


def write_pack_manifest(folder: Path, manifest: PackManifest) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION}
    content |= _ADAPTER.dump_python(manifest, mode="json", by_alias=True)
    text = json.dumps(content, separators=(",", ":"))
    write_text(folder / MANIFEST, text)
    write_text(folder / CHECKSUM, hashlib.sha256(text.encode()).hexdigest())


def read_pack_content(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, in whichever format it was written."""
    for name in (MANIFEST, CHECKSUM):
        if not (folder / name).is_file() or (folder / name).stat().st_size > MAX_MANIFEST_BYTES:
            raise BundleError(f"{folder} is damaged: {name} is missing or too large. {REMEDY}")
    data = (folder / MANIFEST).read_bytes()
    if hashlib.sha256(data).hexdigest().encode() != (folder / CHECKSUM).read_bytes().strip():
        raise BundleError(f"{folder} is damaged: {MANIFEST} doesn't match its checksum. {REMEDY}")
    try:
        content = dict(json.loads(data))
    except (ValueError, TypeError, RecursionError) as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error}. {REMEDY}") from error
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise BundleError(f"{folder} has pack format {version}, which is too new. Upgrade qnn-llama.")
    return content


def parse_pack_manifest(folder: Path, content: dict[str, Any]) -> PackManifest:
    try:
        return _ADAPTER.validate_python(content)
    except ValidationError as error:
        raise BundleError(f"{folder / MANIFEST} is damaged: {error.errors()[0]['loc']}. {REMEDY}") from error


def current_manifest(folder: Path) -> PackManifest:
    content = read_pack_content(folder)
    if (version := content["format_version"]) < FORMAT_VERSION:
        check_convertible(folder, content)
        raise BundleError(
            f"{folder} has the older pack format {version}. "
            f"Convert it with `qnn-llama upgrade {shlex.quote(str(folder))}`."
        )
    return parse_pack_manifest(folder, content)


def read_tokenizer(path: Path, chat: Chat) -> TokenizerSpec:
    with gzip.open(path) as file:
        return chat.with_tokenizer(file.read(MAX_TOKENIZER_BYTES).decode())


class Pack(CheckedFolder):
    """An app may leave out the folders of other chips, so those are checked only when they are used."""

    def __init__(self, path: str | Path) -> None:
        path = user_path(path).absolute()
        self.manifest = current_manifest(path)
        super().__init__(path, self.manifest.files, REMEDY)
        self.check_present(name for name in self.manifest.files if not name.endswith((".bin", ".onnx")))
        self.plan, self.socs = self.manifest.plan, tuple(self.manifest.chips)
        self.adapters = Adapters(path, self.manifest.fingerprint)

    def binaries(self, soc: str) -> tuple[Binary, ...]:
        return tuple(binary for binary in self.manifest.binaries if binary.soc == soc)

    def plan_for(self, soc: str) -> Plan:
        return self.manifest.chips[soc].plan or self.plan

    @cached_property
    def tokenizer(self) -> TokenizerSpec:
        return read_tokenizer(self.file(TOKENIZER_FILE), self.manifest.chat)

    @cached_property
    def tables(self) -> dict[str, Floats]:
        return load_file(self.file(TABLES_FILE))

    @property
    def draft(self) -> "Pack | None":
        return None if self.manifest.draft is None else Pack(self.file(f"{DRAFT_FOLDER}/{MANIFEST}").parent)

    @property
    def system_session(self) -> Path | None:
        """The saved session that holds the system prompt, if one was computed ahead."""
        return None if self.manifest.system is None else self.file(SYSTEM_FILE)
