"""What a bundle or a pack asks of a device: the download, and the memory once it is loaded."""

import gzip
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle
from qnn_llama.bundle.manifest import Binary, CompiledGraph, FileRecord
from qnn_llama.bundle.pack import Pack
from qnn_llama.bundle.weights import EMBEDDING_FILE


def bundle_footprint(bundle: Bundle) -> dict[str, Any]:
    """Of the pack that it would give, less that pack's manifest and wrappers."""
    files, binaries = bundle.manifest.files, bundle.manifest.binaries
    if not binaries:
        return {"download_bytes": None, "device_memory_bytes": None}
    names = {EMBEDDING_FILE, CONTINUATIONS_FILE} & files.keys()
    on_cpu = sum(files[name].size for name in names) + sum(table.nbytes for table in bundle.tables.values())
    tokenizer = len(gzip.compress(bundle.tokenizer.tokenizer_json.encode(), compresslevel=6))
    adapters = sum(bundle.adapters.path(name).stat().st_size for name in bundle.adapters.checksums())
    own = {
        "download_bytes": sum(files[b.file].size for b in binaries) + on_cpu + tokenizer + adapters,
        "device_memory_bytes": on_cpu + loaded_bytes(binaries, files),
    }
    draft = bundle_footprint(bundle.draft) if bundle.draft else {}
    return {name: size + draft.get(name, 0) for name, size in own.items()}


def pack_footprint(pack: Pack) -> dict[str, Any]:
    files, tables = pack.manifest.files, sum(table.nbytes for table in pack.tables.values())
    names = {*pack.manifest.embedding, CONTINUATIONS_FILE} & files.keys()
    memory = sum(files[name].size for name in names) + tables + loaded_bytes(pack.manifest.binaries, files)
    if draft := pack.draft:
        memory += pack_footprint(draft)["device_memory_bytes"]
    download = sum(path.stat().st_size for path in pack.path.rglob("*") if path.is_file())
    return {"download_bytes": download, "device_memory_bytes": memory}


def loaded_bytes(binaries: Sequence[Binary], files: Mapping[str, FileRecord]) -> int:
    """The binaries, an adapter and one conversation's longest cache, on the chip that needs most."""
    by_chip: Counter[str] = Counter()
    for binary in binaries:
        by_chip[binary.soc] += files[binary.file].size + max(map(_held_bytes, binary.graphs))
    return max(by_chip.values())


def _held_bytes(graph: CompiledGraph) -> int:
    held = (port for port in graph.inputs if port.role in ("cache", "state", "adapter"))
    return sum(math.prod(port.shape) * np.dtype(port.encoding.dtype).itemsize for port in held)
