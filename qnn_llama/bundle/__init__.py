"""A bundle: the folder that export writes and everything else reads."""

import copy
import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load_file

from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.chips import CPU, Chip, find_chip
from qnn_llama.bundle.folder import CheckedFolder, starts_with_mark
from qnn_llama.bundle.manifest import (
    DRAFT_FOLDER,
    FORMAT,
    MANIFEST,
    REMEDY,
    Binary,
    calls_bytes,
    read_manifest,
)
from qnn_llama.bundle.older import OBSOLETE_IN_BUNDLE
from qnn_llama.bundle.timing import route_seconds, speed_of
from qnn_llama.bundle.weights import EMBEDDING_FILE, HEAD_FILE, load_weights, weight_files
from qnn_llama.errors import BundleError, UsageError
from qnn_llama.files import user_path
from qnn_llama.model.config import EMBEDDING
from qnn_llama.model.quantized import Encoding, Matrix, Range, Weight
from qnn_llama.model.steps import Floats
from qnn_llama.text.spec import TokenizerSpec

TOKENIZER_FILE = "tokenizer.json"
ENCODINGS_FILE = "encodings.json"
RANGES_FILE = "ranges.json"
TRANSFORMS_FILE = "transforms.safetensors"
CONTINUATIONS_FILE = "continuations.safetensors"
ENCODINGS = TypeAdapter(dict[str, Encoding])
RANGES = TypeAdapter(dict[str, Range])
TWIN_FOLDER = "emulator"
_OWN_FILES = re.compile(
    r"draft(/weights|/binaries(/([A-Z][A-Z0-9]+|cpu))?)?"
    r"|(draft/)?((manifest|tokenizer|encodings|ranges)\.json|(transforms|continuations)\.safetensors"
    r"|emulator(/.*)?|weights/(embedding|head|(layer|encoder)_\d+)\.safetensors"
    r"|binaries(/[A-Z][A-Z0-9]+)?/(layers|head|encoder)_\d+_\d+\.bin"
    r"|binaries/cpu/(layers|head|encoder)_\d+_\d+\.(bin|onnx))"
)


def is_bundle(path: Path) -> bool:
    """True for a damaged bundle too, if its manifest still begins as ours do."""
    return starts_with_mark(path / MANIFEST, FORMAT)


def is_own_file(name: Path) -> bool:
    """Whether a path inside a bundle is one that qnn-llama writes."""
    return any(pattern.fullmatch(name.as_posix()) for pattern in (_OWN_FILES, OBSOLETE_IN_BUNDLE))


class Bundle(CheckedFolder):
    """Opening checks that every file is there at its size. A file's checksum is checked at its first use."""

    def __init__(self, path: str | Path, *, checksums: bool = True) -> None:
        path = user_path(path).absolute()
        self.manifest = read_manifest(path)
        super().__init__(path, self.manifest.files, REMEDY)
        self.config, self.layout, self.plan = self.manifest.config, self.manifest.layout, self.manifest.plan
        self.socs = (self.manifest.soc, *self.manifest.other_socs)
        self.chip = find_chip(self.socs[0])
        self._trusted = set() if checksums else set(self.manifest.files)
        self.check_present(self.manifest.files)

    def for_chip(self, chip: Chip) -> "Bundle":
        """The same bundle, with `chip` and `binaries` standing for another of its chips."""
        if chip.name not in self.socs:
            raise UsageError(
                f"{self.path} is for {', '.join(self.socs)}. Compile it for {chip} with "
                f"`qnn-llama export {shlex.quote(str(self.path))} --soc {','.join((*self.socs, chip.name))}`."
            )
        other = copy.copy(self)
        other.chip = chip
        return other

    def for_npu(self, purpose: str) -> "Bundle":
        if self.chip == CPU:
            raise UsageError(
                f"{purpose} needs an NPU's binaries, not those for cpu. "
                f"Add a chip with `qnn-llama export {shlex.quote(str(self.path))} --soc SM8650,cpu`, and choose it."
            )
        return self

    @property
    def is_compiled(self) -> bool:
        """Any host writes the CPU's binaries, and only some can compile an NPU's."""
        return any(binary.soc == self.chip.name for binary in self.manifest.binaries)

    @property
    def binaries(self) -> tuple[Binary, ...]:
        if not self.is_compiled:
            raise BundleError(
                f"{self.path} isn't compiled yet. On x86-64 Linux, run `{self.compile_command}`."
            )
        return tuple(binary for binary in self.manifest.binaries if binary.soc == self.chip.name)

    def estimated_seconds(self) -> dict[str, float]:
        """As `route_seconds` gives them. There are none for the CPU, or before it is compiled."""
        if self.chip == CPU or not self.is_compiled:
            return {}
        binaries, speed = self.binaries, speed_of(self.chip)
        return route_seconds(self.config, self.layout, speed, lambda call, _: calls_bytes(binaries, [call]))

    @property
    def binaries_fault(self) -> str | None:
        """Why its binaries mustn't reach a device, and the remedy. sim and the emulator don't run them."""
        if not self.manifest.faulty_binaries:
            return None
        return (
            "An earlier release compiled this bundle's binaries, whose float16 ops can give NaN. "
            f"Compile them again with `qnn-llama upgrade {shlex.quote(str(self.path))}`."
        )

    @property
    def compile_command(self) -> str:
        name = self.path.name
        return shlex.join(["qnn-llama", "export", name, "--soc", ",".join(self.socs), "-o", name])

    @property
    def adapters(self) -> Adapters:
        return Adapters(self.path, self.fingerprint)

    @property
    def draft(self) -> "Bundle | None":
        if self.manifest.draft is None:
            return None
        return Bundle(self.file(f"{DRAFT_FOLDER}/{MANIFEST}").parent).for_chip(self.chip)

    def weights(self, file: str) -> dict[str, Weight]:
        return load_weights(self.file(file))

    @cached_property
    def encodings(self) -> dict[str, Encoding]:
        """By Tensor.encoding_name, for all graphs alike."""
        return self.layout.with_gates(self.stored_encodings)

    @cached_property
    def stored_encodings(self) -> dict[str, Encoding]:
        return ENCODINGS.validate_json(self.file(ENCODINGS_FILE).read_bytes())

    @property
    def kept_encodings(self) -> dict[str, Encoding]:
        """Of each cache and state on an NPU."""
        narrowest = replace(self.layout, shapes=self.layout.shapes[:1])
        graphs = (graph for stage in self.layout.shards for graph in narrowest.graphs(self.config, stage))
        outputs = ((graph.ports[name], tensor) for graph in graphs for name, tensor in graph.outputs.items())
        return {port.source: self.encodings[tensor.encoding_name] for port, tensor in outputs if port.source}

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """By Tensor.quantity, as calibrated."""
        return RANGES.validate_json(self.file(RANGES_FILE).read_bytes())

    @cached_property
    def tokenizer(self) -> TokenizerSpec:
        return self.manifest.chat.with_tokenizer(self.file(TOKENIZER_FILE).read_text("utf-8"))

    @cached_property
    def tables(self) -> dict[str, Floats]:
        dense = load_file(self.file(HEAD_FILE)) if self.config.pooling else {}
        return self.layout.tables(self.config) | dense

    @cached_property
    def embedding(self) -> Matrix:
        """It stays off the NPU: a step needs only its own tokens' rows."""
        matrix = self.weights(EMBEDDING_FILE)[EMBEDDING]
        assert isinstance(matrix, Matrix)
        return matrix

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self.embedding.rows(np.asarray(tokens, np.intp)).real()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for bundles that compute the same numbers, whatever their chip, contexts and shards."""
        names = (*weight_files(self.config), ENCODINGS_FILE)
        checksums = "".join(self.manifest.files[name].sha256 for name in names)
        return hashlib.sha256(f"{checksums}{self.layout.adapter_rank or ''}".encode()).hexdigest()
