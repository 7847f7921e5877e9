"""qnn-llama adapt"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import qnn_llama
from qnn_llama.cli import output
from qnn_llama.cli.output import AsJson, BundleFolder
from qnn_llama.files import readable_size


def adapt(
    bundle: BundleFolder,
    adapter: Annotated[
        str, typer.Argument(metavar="DIR", help="A PEFT LoRA: its folder or Hugging Face id.")
    ],
    name: Annotated[str, typer.Option(help="What sessions will call it. A namesake is replaced.")],
    calib: Annotated[
        list[Path] | None, typer.Option(help="Rows of its task, to check ranges and quality on.")
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            metavar="BASE", help="The bundle's checkpoint, if it has moved or the LoRA names another copy."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a LoRA to a bundle that was exported with --adapter-rank. Nothing is compiled."""
    from qnn_llama.cli.quality import quality_lines
    from qnn_llama.evaluation.quality.verdict import warning

    with output.showing_progress() as progress:
        made = qnn_llama.adapt(
            bundle, adapter, name=name, calib=calib or (), checkpoint=checkpoint, progress=progress
        )
        if problem := warning(made.quality, made.own_quality):
            progress.note(problem)
    facts: dict[str, Any] = asdict(made) | {"file": str(made.file)}
    facts |= {key: facts[key] and {"engine": "sim", **facts[key]} for key in ("quality", "own_quality")}
    if as_json:
        output.print_json(facts)
        return
    lines = {
        "Adapter": f"{made.file} ({readable_size(made.file.stat().st_size)})",
        **quality_lines(facts),
        "Next": output.command_line("run", bundle, "--adapter", name),
    }
    output.print_facts(lines)
