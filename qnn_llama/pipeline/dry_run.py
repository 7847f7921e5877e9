"""An export's figures without the export, from the model's settings alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle, is_bundle
from qnn_llama.bundle.npu_memory import npu_warning
from qnn_llama.bundle.timing import TILE, usual_seconds
from qnn_llama.checkpoint.outline import adapter_rank
from qnn_llama.evaluation.report.footprint import packed_tokenizer_bytes
from qnn_llama.files import user_path
from qnn_llama.pipeline.design import Design
from qnn_llama.pipeline.drafts import check_can_draft, draft_request
from qnn_llama.pipeline.origins import Described, FromBundle, FromSettings
from qnn_llama.pipeline.request import ExportRequest
from qnn_llama.quantizers.calibration.continuations import estimated_bytes
from qnn_llama.quantizers.job import stores_continuations
from qnn_llama.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class StepEstimate:
    name: str
    width: int
    context: int
    estimated_seconds: float  # with its head, on the first chip. There is none for the CPU


@dataclass(frozen=True)
class DryRun:
    """What `export` returns for `dry_run=True`. A name that `show --json` has too means the same there."""

    checkpoint: str
    socs: tuple[str, ...]
    ptq: str
    shards: int
    graph_count: int
    context_binary_bytes: int
    download_bytes: int
    device_memory_bytes: int
    npu_memory_bytes: int
    host_memory_bytes: int
    host_disk_bytes: int
    graphs: tuple[StepEstimate, ...]
    tile_estimated_seconds: float | None  # of an image encoder
    notes: tuple[str, ...]


def estimate_export(request: ExportRequest) -> DryRun:
    origin, design = _design(request)
    parts = [(request, origin, design)]
    if asked := draft_request(request, origin, design.layout, Path()):
        parts.append((asked, *_design(asked)))
        check_can_draft(parts[1][1], origin, design.layout)
    totals = Counter[str]()
    for part in parts:
        totals.update(_sizes(*part))
    plan, seconds = design.layout.plan(origin.config), design.estimated_seconds()
    notes = [note for _, _, each in parts for note in each.notes] + [npu_warning(totals["npu_memory_bytes"])]
    return DryRun(
        checkpoint=origin.name,
        socs=tuple(chip.name for chip in request.chips),
        ptq=origin.ptq,
        shards=len(design.layout.shards),
        context_binary_bytes=_binary_bytes(request, design),
        host_memory_bytes=max(each.needs.host_bytes for _, _, each in parts),
        graphs=tuple(
            StepEstimate(s.name, s.width, s.context, usual_seconds(plan, seconds, s))
            for s in plan.steps
            if request.npus
        ),
        tile_estimated_seconds=seconds.get(TILE),
        notes=tuple(dict.fromkeys(filter(None, notes))),
        **totals,
    )


def _design(request: ExportRequest) -> tuple[Described, Design]:
    origin = FromBundle(request) if is_bundle(user_path(request.model)) else FromSettings(request)
    return origin, Design(request, origin, [*map(adapter_rank, request.adapters.values())])


def _binary_bytes(request: ExportRequest, design: Design) -> int:
    return sum(each.file_bytes(chip) for each in design.stages for chip in request.chips)


def _sizes(request: ExportRequest, origin: Described, design: Design) -> dict[str, int]:
    """Those to which a draft model adds its own."""
    continuations = _continuations_bytes(origin)
    tokenizer = packed_tokenizer_bytes(origin.tokenizer) if origin.tokenizer else 0
    adapters = len({*request.adapters, *_kept_adapters(origin.earlier, design)})
    adapter = sum(each.held_bytes(["adapter"]) for each in design.stages)
    beside = design.cpu_bytes + continuations + tokenizer + adapters * adapter
    return {
        "graph_count": sum(len(each.graphs) if request.npus else 1 for each in design.stages),
        "download_bytes": _binary_bytes(request, design) + beside,
        "device_memory_bytes": design.device_bytes + continuations,
        "npu_memory_bytes": design.npu_bytes,
        "host_disk_bytes": design.needs.disk_bytes,
    }


def _kept_adapters(earlier: Bundle | None, design: Design) -> list[str]:
    same_rank = earlier and earlier.layout.adapter_rank == design.layout.adapter_rank
    return list(earlier.adapters.checksums()) if earlier and same_rank else []


def _continuations_bytes(origin: Described) -> int:
    if origin.earlier:
        record = origin.earlier.manifest.files.get(CONTINUATIONS_FILE)
        return record.size if record else 0
    if not (origin.methods and stores_continuations(origin.config)):
        return 0
    return estimated_bytes(Tokenizer(origin.tokenizer) if origin.tokenizer else None, origin.methods.tokens)
