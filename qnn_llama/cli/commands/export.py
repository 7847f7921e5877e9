"""qnn-llama export"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import qnn_llama
from qnn_llama.cli.output import (
    AsJson,
    command_line,
    device_lines,
    export_time_line,
    megabytes,
    print_facts,
    print_json,
    print_speed,
    showing_progress,
)
from qnn_llama.errors import UsageError
from qnn_llama.files import readable_size


def _tuning(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Quantization", **settings)


def export(
    soc: Annotated[list[str], typer.Option(help="Chips, such as SM8650 or '8 Gen 3,8 Elite,cpu'.")],
    model: Annotated[
        str, typer.Argument(help="A Hugging Face id, a checkpoint, or a bundle to compile again.")
    ] = qnn_llama.DEFAULT_MODEL,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The bundle's folder.", show_default="bundles/MODEL-SOC-PTQ"),
    ] = None,
    context: Annotated[
        list[str] | None,
        typer.Option(help="Context lengths, such as 256,1024.", show_default="1024, or as trained"),
    ] = None,
    prefill: Annotated[int | None, typer.Option(help="Tokens in a prefill call.", show_default="128")] = None,
    shards: Annotated[
        int | None, typer.Option(help="Binaries for the layers.", show_default="as needed")
    ] = None,
    params: Annotated[Path | None, typer.Option(help="params.json, if it lies apart.")] = None,
    tokenizer: Annotated[Path | None, typer.Option(help="The tokenizer's file, if it lies apart.")] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="BASE", help="An adapter's base model, or a bundle's checkpoint if it has moved."
        ),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML report to this file.")] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DIR", help="A LoRA to swap at run time. May be repeated."),
    ] = None,
    adapter_rank: Annotated[
        int | None, typer.Option(help="Take LoRAs up to this rank.", show_default="that of --adapter")
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(
            help="An image's longer side, which sets its tiles. 0 is for text only.",
            show_default="the model's",
        ),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A smaller model with the same tokenizer, to guess tokens ahead."),
    ] = None,
    ptq: Annotated[
        str | None, _tuning("16a8w, 16a4w, 16a4w_block, 8a8w, 16a16w or fp16.", show_default="16a8w")
    ] = None,
    effort: Annotated[str | None, _tuning("fast, best or max.", show_default="fast")] = None,
    calib: Annotated[list[Path] | None, _tuning("Your own text or conversations. May be repeated.")] = None,
    cache_bits: Annotated[int | None, _tuning("8 or 16.")] = None,
    head_bits: Annotated[
        str | None, _tuning("4, 8, 16, or mixed: 8 for likely tokens and 4 for the others.")
    ] = None,
    embedding_bits: Annotated[int | None, _tuning("4, 8 or 16.")] = None,
    recipe: Annotated[
        Path | None, _tuning("A YAML or JSON file of per-layer and per-tensor overrides.")
    ] = None,
    size_budget: Annotated[
        float | None, _tuning("MB of NPU weights to fill by giving 4-bit matrices more bits.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only give sizes, memory and speed, from the config alone.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Quantize a model and compile it for a chip."""
    options: dict[str, Any] = locals() | {"context": _contexts(context), "calib": calib or ()}
    options["adapter"] = _adapters(adapter or [])
    del options["as_json"]
    with showing_progress() as progress:
        result = qnn_llama.export(**options, progress=progress)
    if dry_run:
        (print_json if as_json else _print_dry_run)(asdict(result))
    else:
        _print_result(result, report, as_json)


def _adapters(given: list[str]) -> dict[str, str]:
    adapters = dict(text.partition("=")[::2] for text in given)
    if len(adapters) < len(given) or not all(adapters.values()):
        raise UsageError("Give each --adapter as NAME=DIR, with a name of its own.")
    return adapters


def _contexts(given: list[str] | None) -> list[int] | None:
    text = ",".join(given) if given else None
    try:
        return None if text is None else [int(length) for length in text.split(",")]
    except ValueError:
        raise UsageError(f"--context can't be {text!r}. Give token counts, such as 256,1024.") from None


def _print_dry_run(facts: dict[str, Any]) -> None:
    for note in facts["notes"]:
        print(note, file=sys.stderr)
    memory, disk = (readable_size(facts[name]) for name in ("host_memory_bytes", "host_disk_bytes"))
    lines = {
        "Dry run": f"{facts['checkpoint']} for {', '.join(facts['socs'])} as {facts['ptq']}; all estimated"
    }
    lines |= device_lines(facts | {"adapters": []})
    print_facts(lines | {"To export": f"about {memory} of memory and {disk} of disk here"})
    if facts["graphs"]:
        print_speed(facts["graphs"], facts["tile_estimated_seconds"], facts["socs"][0])


def _print_result(path: Path, report: Path | None, as_json: bool) -> None:
    from qnn_llama.bundle import Bundle
    from qnn_llama.cli.quality import quality_lines
    from qnn_llama.evaluation.quality.verdict import warning
    from qnn_llama.evaluation.report.summary import summarize

    bundle = Bundle(path)
    facts, quality = summarize(bundle), bundle.manifest.quality
    if as_json:
        print_json(facts)
        return
    name = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    chats = bundle.manifest.chat.chat_template
    prompt = '"What is the capital of France?"' if chats else '--raw "Once upon a time"'
    if pooling := bundle.config.pooling:
        prompt = '--query "Who?" ' * pooling.reranks + '"Some text"'
    binaries, whole = megabytes(facts["context_binary_bytes"]), megabytes(facts["bundle_bytes"])
    compiled = facts["compiled"]
    lines = {
        "Bundle": name,
        "Size": f"{binaries} of binaries, {whole} in all" if compiled else whole,
        **quality_lines(facts),
        "Adapters": ", ".join(facts["adapters"]),
        "Time": export_time_line(facts),
        "Report": str(report or ""),
        "To compile": "" if compiled else f"copy it to x86-64 Linux, and run: {bundle.compile_command}",
        "Next": f"{command_line('embed' if pooling else 'run', name)} {prompt}",
    }
    print_facts(lines)
    if quality and (text := warning(quality, bundle.manifest.own_quality)):
        typer.secho(text, file=sys.stderr, fg="red", bold=True)
