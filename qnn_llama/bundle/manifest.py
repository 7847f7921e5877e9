"""manifest.json, in which a bundle describes itself. docs/bundle.md explains the fields."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qnn_llama.bundle.older import converted_bundle
from qnn_llama.errors import BundleError
from qnn_llama.files import sha256, write_text
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.plan import Call, Plan
from qnn_llama.model.ports import Port
from qnn_llama.model.quantized import DataType, Encoding, Format
from qnn_llama.model.steps import Step
from qnn_llama.text.spec import Chat

MANIFEST = "manifest.json"
FORMAT = "qnn-llama-bundle"
FORMAT_VERSION = 3
DRAFT_FOLDER = "draft"
MAX_MANIFEST_BYTES = 64 << 20
REMEDY = "Copy the bundle again, or export it again."


@dataclass(frozen=True, kw_only=True)
class CompiledPort(Port):
    shape: tuple[int, ...]  # on the CPU, the largest
    encoding: Encoding
    stored: Encoding | None = None  # on the CPU: that of an adapter's file, or of a cache once it is saved


@dataclass(frozen=True)
class Traffic:
    """Bytes that one call moves between the NPU and main memory, by the compiler's own account."""

    read_bytes: int
    write_bytes: int
    spill_bytes: int
    fill_bytes: int


@dataclass(frozen=True)
class CompiledGraph:
    """Its ports are in the binary's own order."""

    name: str
    inputs: tuple[CompiledPort, ...]
    outputs: tuple[CompiledPort, ...]
    traffic: Traffic


@dataclass(frozen=True)
class Wrapper:
    """An ONNX model that calls one graph, or the graphs of a whole step."""

    file: str
    graphs: tuple[str, ...]


@dataclass(frozen=True)
class Binary:
    """One stage's context binary for one chip. For the CPU it has only weights, and its wrapper has the ops."""

    soc: str
    stage: Stage
    file: str
    shared_weights: bool  # between its graphs, which the emulator can't load
    graphs: tuple[CompiledGraph, ...]
    compiler_seconds: float
    spill_buffer_bytes: int = 0  # scratch memory that its graphs need, which a device's binaries can share
    npu_bytes: int = 0  # by QNN's own count; 0 if the release that compiled it didn't record that
    wrappers: tuple[Wrapper, ...] = ()  # those that start with one of its graphs. An NPU's are only in a pack
    cpu_bytes: int = 0  # of its weights, once ONNX Runtime has repacked them

    @property
    def files(self) -> list[str]:
        return [self.file, *(wrapper.file for wrapper in self.wrappers)]


def find_graph(binaries: Sequence[Binary], call: Call) -> tuple[Binary, CompiledGraph]:
    pairs = (
        (binary, graph) for binary in binaries if binary.stage.name == call.stage for graph in binary.graphs
    )
    return next((binary, graph) for binary, graph in pairs if graph.name == call.graph)


def moved_bytes(plan: Plan, binaries: Sequence[Binary], step: Step) -> int:
    """What a step moves between the NPU and memory, by the compiler's figures."""
    return calls_bytes(binaries, [call for route in plan.routes(step) for call in route.calls])


def calls_bytes(binaries: Sequence[Binary], calls: Sequence[Call]) -> int:
    parts = (find_graph(binaries, call)[1].traffic for call in calls if binaries)
    return sum(part.read_bytes + part.write_bytes for part in parts)


def cache_encodings(binaries: Sequence[Binary]) -> dict[str, Encoding]:
    ports = (port for binary in binaries for port in binary.graphs[0].outputs)
    return {
        str(port.source): port.stored or port.encoding for port in ports if port.role in ("cache", "state")
    }


@dataclass(frozen=True)
class Programs:
    """Binaries, and the folder that their file names are relative to."""

    folder: Path
    binaries: tuple[Binary, ...]


@dataclass(frozen=True)
class Source:
    """The checkpoint that the bundle was made from."""

    name: str
    fingerprint: str
    params_file: str | None = None
    tokenizer_file: str | None = None
    multipliers: tuple[float, ...] | None = None  # Checkpoint.multipliers; None if they weren't recorded
    image_size: int | None = None  # as export was given it
    base: str | None = None  # Checkpoint.base


@dataclass(frozen=True)
class Quality:
    """Quantized against float, on the same text."""

    perplexity: float
    float_perplexity: float
    kl: float  # mean KL(float || quantized) in nats
    top1: float  # share of positions at which both prefer the same token
    tokens: int


@dataclass(frozen=True)
class Retrieval:
    """A quantized embedding model or reranker against float, on the same texts. A reranker has only the first two."""

    texts: int
    rank_correlation: float  # Spearman's, of each query's order of the passages
    cosine: float | None = None
    lowest_cosine: float | None = None
    nearest_ten: float | None = None  # the share of each text's ten nearest that both find


@dataclass(frozen=True)
class StageError:
    """The error at the output of the embedding, a layer or the head, as a share of the float value's size."""

    name: str
    own: float  # of the stage's own contribution, given the float model's input
    accumulated: float


@dataclass(frozen=True)
class Quantization:
    key: str  # equal for exports whose weights and ranges would be equal
    ptq: str
    effort: str
    matrices: dict[str, Format]
    activations: dict[str, DataType]  # by region
    algorithms: tuple[str, ...]
    notes: tuple[str, ...]  # steps left out, and warnings
    calibration_tokens: int


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str


@dataclass(frozen=True)
class Draft:
    """The draft model, which is a bundle or a pack of its own in DRAFT_FOLDER."""

    name: str
    cost: float  # the time of one of its steps, over that of the model's own


@dataclass(frozen=True)
class Manifest:
    soc: str  # the first chip that was asked for
    qairt_version: str  # empty, like `binaries`, if the host had no compiler
    source: Source
    config: ModelConfig
    chat: Chat
    quantization: Quantization
    quality: Quality | None  # of sim, on the held-out text; None if it couldn't be measured
    stage_errors: tuple[StageError, ...]
    layout: Layout
    plan: Plan
    binaries: tuple[Binary, ...]
    files: dict[str, FileRecord]
    export_seconds: float
    other_socs: tuple[str, ...] = ()
    own_quality: Quality | None = None  # of sim, on the held-out share of --calib
    draft: Draft | None = None
    faulty_binaries: bool = False  # an earlier release compiled them, with float16 ops that can give NaN
    # In place of the two qualities, for a model that pools.
    retrieval: Retrieval | None = None
    own_retrieval: Retrieval | None = None


_ADAPTER = TypeAdapter(Manifest)


def file_records(folder: Path, names: Iterable[str] | None = None) -> dict[str, FileRecord]:
    """By default of every file but a bundle's manifest."""
    if names is None:
        paths = (path for path in folder.rglob("*") if path.is_file() and path != folder / MANIFEST)
        names = (path.relative_to(folder).as_posix() for path in paths)
    return {name: FileRecord((folder / name).stat().st_size, sha256(folder / name)) for name in sorted(names)}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION}
    content |= _ADAPTER.dump_python(manifest, mode="json", by_alias=True)
    write_text(folder / MANIFEST, json.dumps(content | {"checksum": _checksum(content)}, indent=1))


def read_manifest(folder: Path) -> Manifest:
    content = read_content(folder)
    try:
        is_current = content["format_version"] == FORMAT_VERSION
        return _ADAPTER.validate_python(content if is_current else converted_bundle(content))
    except (ValueError, LookupError, TypeError) as error:
        cause = error.errors()[0]["loc"] if isinstance(error, ValidationError) else error
        raise BundleError(f"{folder / MANIFEST} is damaged at {cause}. {REMEDY}") from error


def read_content(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, in whichever format it was written."""
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"it has no {MANIFEST}" if folder.exists() else "it doesn't exist"
        if (folder / "pack.json").exists():
            problem = "it is a pack, which only run, embed, serve, show and upgrade open"
        raise BundleError(f"{folder} isn't a bundle: {problem}. Make one with `qnn-llama export`.")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise BundleError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MB. {REMEDY}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}. {REMEDY}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BundleError(f"{folder} isn't a bundle: its {MANIFEST} belongs to another program.")
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise BundleError(f"{folder} has bundle format {version}, which is too new. Upgrade qnn-llama.")
    if content.pop("checksum", None) != _checksum(content):
        raise BundleError(f"{path} was changed after export, so it may contradict the binaries. {REMEDY}")
    return content


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
