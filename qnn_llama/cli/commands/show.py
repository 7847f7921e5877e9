"""qnn-llama show"""

from collections import Counter
from typing import Any

from qnn_llama.cli import output
from qnn_llama.cli.output import AsJson, BundleFolder, export_time_line, megabytes


def show(bundle: BundleFolder, as_json: AsJson = False) -> None:
    """Describe a bundle or a pack, with the memory traffic of its graphs and their estimated speed."""
    from qnn_llama.bundle import Bundle
    from qnn_llama.bundle.hub import locate
    from qnn_llama.bundle.pack import Pack, is_pack
    from qnn_llama.evaluation.report.summary import summarize, summarize_pack

    packed = is_pack(path := locate(bundle, chips=lambda _: ()))
    facts = summarize_pack(Pack(path)) if packed else summarize(Bundle(path))
    if as_json:
        output.print_json(facts)
        return
    overview = _pack_overview(facts) if packed else _overview(facts)
    overview |= {"Ruined": " ".join(facts["ruined"]), "Images": _images_line(facts["images"])}
    overview |= _pooling_lines(facts["pooling"]) if facts["pooling"] else {}
    output.print_facts(overview | output.device_lines(facts))
    if facts["graphs"]:
        _print_traffic(facts["graphs"], facts["soc"], floors=not packed)
        tile_seconds = facts["images"] and facts["images"]["tile_estimated_seconds"]
        output.print_speed(facts["graphs"], tile_seconds, facts["soc"])


def _pooling_lines(pooling: dict[str, Any]) -> dict[str, str]:
    vectors = f"{pooling['dimensions']} dimensions by {pooling['mode']} pooling"
    named = pooling["prompts"].items()
    return {
        "Gives": f"{'a score' if pooling['reranks'] else vectors}, for up to {pooling['max_tokens']} tokens",
        "Prompts": ", ".join(
            f"{n} {text!r}" + " (the default)" * (n == pooling["default_prompt"]) for n, text in named
        ),
    }


def _images_line(images: dict[str, Any] | None) -> str:
    if images is None:
        return ""
    traffic = f" and {megabytes(images['tile_ddr_bytes'])} of memory traffic" * bool(images["tile_ddr_bytes"])
    tile = f"a tile of {images['tile_side']} pixels square takes {images['tile_tokens']} tokens{traffic}"
    return f"up to {images['most_tokens']} tokens each; {tile}"


def _print_traffic(graphs: list[dict[str, Any]], soc: str, floors: bool) -> None:
    titles = ["Read", "Written", "Spilled"] + (["Floor", "Over floor"] if floors else [])
    print(f"\n{'Graph':<20}" + "".join(f"{title:>12}" for title in titles))
    for graph in graphs:
        sizes = [graph[key] for key in ("ddr_read_bytes", "ddr_write_bytes", "spill_bytes")]
        columns = "".join(f"{megabytes(size):>12}" for size in sizes)
        if floor := graph.get("floor_bytes"):
            columns += f"{megabytes(floor):>12}{(sizes[0] + sizes[1]) / floor:>11.3f}x"
        print(f"{graph['name']:<20}{columns}")
    print(f"Memory traffic of a whole step on {soc}, as the compiler reports it.", end="")
    print(floors * " The floor is weights plus cache.")


def _pack_overview(facts: dict[str, Any]) -> dict[str, str]:
    chips = ", ".join(facts["socs"]) + facts["emulator"] * ", for the x86 emulator"
    system = "" if facts["system"] is None else repr(facts["system"])
    return {
        "Pack": facts["name"],
        "Chip": chips + _compiler(facts),
        "System": system,
        **_speculation_lines(facts),
    }


def _compiler(facts: dict[str, Any]) -> str:
    return f"; QAIRT {facts['qairt_version']}" if facts["qairt_version"] and facts["soc"] != "cpu" else ""


def _speculation_lines(facts: dict[str, Any]) -> dict[str, str]:
    draft = facts["draft"]
    return {
        "Speculation": facts["speculation"],
        "Draft model": f"{draft['name']}, at {draft['cost']:.0%} of the model's time for each call"
        if draft
        else "",
    }


def _overview(facts: dict[str, Any]) -> dict[str, str]:
    from qnn_llama.bundle.chips import find_chip
    from qnn_llama.cli.quality import quality_lines

    matrices = facts["matrices"]
    formats = Counter(format for name, format in matrices.items() if name.startswith("layers."))
    layers = ", ".join(f"{count} {format}" for format, count in formats.most_common())
    binaries = ", ".join(facts["context_binaries"])
    chips = (soc + (soc != "cpu") * f" (Hexagon v{find_chip(soc).hexagon})" for soc in facts["socs"])
    return {
        "Checkpoint": f"{facts['checkpoint']} ({facts['family']}, {facts['layers']} layers)",
        "Chip": ", ".join(chips) + (_compiler(facts) if facts["compiled"] else "; not compiled yet"),
        "Scheme": f"{facts['ptq']}: matrices {layers}; head {matrices.get('head', 'none')}; "
        f"embedding {matrices['embedding']}; cache {facts['cache']}",
        "Adapter rank": str(facts["adapter_rank"] or ""),
        **_speculation_lines(facts),
        "Kept at 16 bits": ", ".join(facts["kept_at_16_bits"]),
        "Algorithms": f"{', '.join(facts['algorithms'])}; {facts['calibration_tokens']} calibration tokens",
        **quality_lines(facts),
        "Binaries": facts["compiled"] * f"{megabytes(facts['context_binary_bytes'])}: {binaries}",
        "Faulty": facts["binaries_fault"] or "",
        "Export": export_time_line(facts),
        "Notes": " ".join(facts["notes"]),
    }
