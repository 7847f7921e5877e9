"""What a bundle or a pack asks of a device: the download, and the memory once it is loaded."""

import gzip
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle
from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import Binary, CompiledGraph, FileRecord
from qnn_llama.bundle.npu_memory import npu_bytes, port_bytes
from qnn_llama.bundle.pack import CHECKSUM, MANIFEST, Pack
from qnn_llama.bundle.weights import EMBEDDING_FILE
from qnn_llama.model.plan import Plan
from qnn_llama.text.spec import TokenizerSpec

HELD_ROLES = ("cache", "state", "adapter")


def bundle_footprint(bundle: Bundle) -> dict[str, Any]:
    """Of the pack that it would give, less that pack's manifest and wrappers."""
    files, binaries, layout = bundle.manifest.files, bundle.manifest.binaries, bundle.layout
    own: dict[str, Any] = dict.fromkeys(("download_bytes", "device_memory_bytes", "npu_memory_bytes"))
    if bundle.is_compiled:
        names = {EMBEDDING_FILE, CONTINUATIONS_FILE} & files.keys()
        on_cpu = sum(files[name].size for name in names) + sum(t.nbytes for t in bundle.tables.values())
        adapters = sum(bundle.adapters.path(name).stat().st_size for name in bundle.adapters.checksums())
        shipped = sum(files[b.file].size for b in binaries) + packed_tokenizer_bytes(bundle.tokenizer)
        own = _loaded(bundle.plan, binaries, files, on_cpu) | {"download_bytes": shipped + on_cpu + adapters}
    own["graph_count"] = sum(1 if bundle.chip == CPU else layout.graph_count(each) for each in layout.stages)
    draft = bundle_footprint(bundle.draft) if bundle.draft else {}
    return {name: size and size + (draft.get(name) or 0) for name, size in own.items()}


def pack_footprint(pack: Pack) -> dict[str, Any]:
    """From its manifest, as a copy may lack the files of some chips."""
    beside = [pack.path / MANIFEST, pack.path / CHECKSUM, *map(pack.adapters.path, pack.adapters.checksums())]
    download = sum(each.size for each in pack.manifest.files.values()) + sum(
        path.stat().st_size for path in beside
    )
    return {"download_bytes": download, **loaded_pack(pack, pack.socs)}


def loaded_pack(pack: Pack, socs: Sequence[str]) -> dict[str, int]:
    """With its draft model, on the one of these chips that needs most."""
    files, tables = pack.manifest.files, sum(table.nbytes for table in pack.tables.values())
    names = {*pack.manifest.embedding, CONTINUATIONS_FILE} & files.keys()
    binaries = [binary for soc in socs for binary in pack.binaries(soc)]
    sizes = Counter(_loaded(pack.plan, binaries, files, sum(files[name].size for name in names) + tables))
    sizes["graph_count"] = sum(len(binary.graphs) for binary in pack.binaries(socs[0]))
    if draft := pack.draft:
        sizes.update(loaded_pack(draft, socs))
    return dict(sizes)


def packed_tokenizer_bytes(tokenizer: TokenizerSpec) -> int:
    return len(gzip.compress(tokenizer.tokenizer_json.encode(), compresslevel=6))


def _loaded(
    plan: Plan, binaries: Sequence[Binary], files: Mapping[str, FileRecord], on_cpu: int
) -> dict[str, int]:
    """A device holds an adapter and one conversation's longest cache once, however often QNN counts them."""
    held, counted = Counter[str](), Counter[str]()
    for binary in binaries:
        size, on_npu = files[binary.file].size, binary.soc != CPU.name
        held[binary.soc] += (size if on_npu else binary.cpu_bytes) + max(map(_held_bytes, binary.graphs))
        counted[binary.soc] += npu_bytes(binary, size, plan) if on_npu else 0
    spill = max(binary.spill_buffer_bytes for binary in binaries)
    return {
        "device_memory_bytes": on_cpu + max(held.values()) + spill,
        "npu_memory_bytes": max(counted.values()),
    }


def _held_bytes(graph: CompiledGraph) -> int:
    return sum(port_bytes(port) for port in graph.inputs if port.role in HELD_ROLES)
