"""A bundle's or a pack's facts, as `show` prints them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import Binary, calls_bytes
from qnn_llama.bundle.pack import Pack
from qnn_llama.bundle.timing import TILE, usual_seconds
from qnn_llama.bundle.weights import encoder_file
from qnn_llama.evaluation.quality.verdict import model_ruin, ruins
from qnn_llama.evaluation.report.footprint import bundle_footprint, pack_footprint
from qnn_llama.evaluation.report.traffic import step_facts, step_traffic
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.plan import Plan
from qnn_llama.quantizers.recipes.recipe import Recipe, matrix_bytes, matrix_shapes


def summarize(bundle: Bundle) -> dict[str, Any]:
    manifest, made = bundle.manifest, bundle.manifest.quantization
    on_npu = bundle.is_compiled and bundle.chip != CPU  # only then are there figures of traffic and time
    seconds = bundle.estimated_seconds()
    narrow = Recipe(made.matrices, made.activations).narrow
    return {
        "path": str(bundle.path),
        "checkpoint": manifest.source.name,
        "family": bundle.config.family,
        "layers": len(bundle.config.layers),
        "soc": manifest.soc,
        "socs": list(bundle.socs),
        "adapters": list(bundle.adapters.checksums()),
        "speculation": _speculation(bundle.plan, bundle.socs),
        "draft": manifest.draft and asdict(manifest.draft),
        "images": _images(bundle.plan, bundle.binaries if on_npu else (), seconds),
        "adapter_rank": bundle.layout.adapter_rank,
        "compiled": bundle.is_compiled,
        "hexagon": bundle.chip.hexagon,
        "qairt_version": manifest.qairt_version,
        "ptq": made.ptq,
        "effort": made.effort,
        "algorithms": list(made.algorithms),
        "calibration_tokens": made.calibration_tokens,
        "matrices": made.matrices,
        "cache": made.activations[CACHE],
        "kept_at_16_bits": [r for r, dtype in made.activations.items() if narrow and dtype == "uint16"],
        "notes": list(made.notes),
        "quality": manifest.quality and {"engine": "sim", **asdict(manifest.quality)},
        "own_quality": manifest.own_quality and {"engine": "sim", **asdict(manifest.own_quality)},
        "ruined": ruins(model_ruin(manifest), bundle.adapters),
        "retrieval": manifest.retrieval and asdict(manifest.retrieval),
        "own_retrieval": manifest.own_retrieval and asdict(manifest.own_retrieval),
        "pooling": _pooling(bundle.plan),
        "binaries_fault": bundle.binaries_fault,
        "export_seconds": manifest.export_seconds,
        "compiler_seconds": sum(b.compiler_seconds for b in manifest.binaries if b.soc != CPU.name),
        "shards": len(bundle.layout.shards),
        "context_binaries": [binary.file for binary in manifest.binaries],
        "context_binary_bytes": sum(manifest.files[binary.file].size for binary in manifest.binaries),
        "bundle_bytes": sum(record.size for record in manifest.files.values()),
        **bundle_footprint(bundle),
        "weight_bytes": _weight_bytes(bundle),
        "graphs": [
            asdict(step_traffic(bundle, shape))
            | {"estimated_seconds": usual_seconds(bundle.plan, seconds, step)}
            for shape, step in zip(bundle.layout.shapes, bundle.plan.steps, strict=True)
            if on_npu
        ],
    }


def summarize_pack(pack: Pack) -> dict[str, Any]:
    manifest, binaries = pack.manifest, pack.binaries(pack.socs[0])
    seconds = manifest.chips[pack.socs[0]].estimated_seconds
    graphs = [
        step_facts(pack.plan, binaries, step) | {"estimated_seconds": usual_seconds(pack.plan, seconds, step)}
        for step in pack.plan.steps
        if seconds
    ]
    return {
        "path": str(pack.path),
        "name": manifest.name,
        "soc": pack.socs[0],
        "socs": list(pack.socs),
        "qairt_version": manifest.qairt_version,
        "emulator": manifest.emulator,
        "system": manifest.system,
        "ruined": ruins(manifest.ruin, pack.adapters),
        "pooling": _pooling(pack.plan),
        "speculation": _speculation(pack.plan, pack.socs),
        "draft": manifest.draft and asdict(manifest.draft),
        "images": _images(pack.plan, binaries, seconds),
        "adapters": list(pack.adapters.checksums()),
        "shards": len(pack.plan.steps[0].calls),
        "context_binaries": [binary.file for binary in manifest.binaries],
        **pack_footprint(pack),
        "graphs": graphs,
    }


def _pooling(plan: Plan) -> dict[str, Any] | None:
    if (pooling := plan.pooling) is None:
        return None
    prompts = {each.name: each.text for each in pooling.prompts if each.text}
    own = {name: getattr(pooling, name) for name in ("reranks", "mode", "dimensions", "default_prompt")}
    return own | {"max_tokens": plan.steps[0].context, "prompts": prompts}


def _speculation(plan: Plan, socs: Sequence[str]) -> str:
    if plan.pooling:
        return ""
    if not plan.draft_width:
        return "off: with --prefill 1 no graph is wide enough to check drafts"
    if plan.states and CPU.name in socs:
        return (
            "on, but " if socs[1:] else ""
        ) + "off on cpu, where the layers' state makes drafts too costly"
    return "on"


def _images(plan: Plan, binaries: Sequence[Binary], seconds: dict[str, float]) -> dict[str, Any] | None:
    if (format := plan.images) is None:
        return None
    sizes = {"tile_side": format.side, "tile_tokens": format.tile_tokens, "most_tokens": format.most_tokens}
    return sizes | {
        "tile_ddr_bytes": calls_bytes(binaries, plan.encoder),
        "tile_estimated_seconds": seconds.get(TILE),
    }


def _weight_bytes(bundle: Bundle) -> dict[str, int]:
    """By part: the embedding, each kind of projection over all layers, the head, and any image encoder."""
    sizes: Counter[str] = Counter()
    for name, shape in matrix_shapes(bundle.config).items():
        sizes[name.rpartition(".")[2]] += matrix_bytes(shape, bundle.manifest.quantization.matrices[name])
    if encoder := bundle.config.encoder:
        files = bundle.manifest.files
        sizes["image_encoder"] = sum(files[encoder_file(block)].size for block in range(encoder.blocks))
    return dict(sizes)
