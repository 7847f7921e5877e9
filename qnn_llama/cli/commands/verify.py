"""qnn-llama verify"""

from dataclasses import asdict
from typing import Annotated

import typer

import qnn_llama
from qnn_llama.cli.commands.aihub import AiHub, check_alone, verify_on_hub
from qnn_llama.cli.commands.run import Serial
from qnn_llama.cli.output import (
    AsJson,
    BundleFolder,
    MovedCheckpoint,
    print_facts,
    print_json,
    showing_progress,
)

_TWIN = "The emulator ran the same graphs compiled without weight sharing, not the device's own binaries."


def verify(
    bundle: BundleFolder,
    checkpoint: MovedCheckpoint = None,
    engine: Annotated[
        str | None, typer.Option(help="float, sim, cpu, htp or adb.", show_default="htp, or cpu")
    ] = None,
    serial: Serial = None,
    adapter: Annotated[
        str | None, typer.Option(help="The adapter to try the binaries with.", show_default="the first")
    ] = None,
    aihub: AiHub = False,
    as_json: AsJson = False,
) -> None:
    """Compare checkpoint, float graph, simulation and binary, and name the first that diverges."""
    if aihub:
        check_alone(engine not in (None, "htp") or serial is not None or adapter is not None)
        raise typer.Exit(0 if verify_on_hub(bundle, as_json) else 1)
    with showing_progress() as progress:
        result = qnn_llama.verify(
            bundle, engine, checkpoint=checkpoint, serial=serial, adapter=adapter, progress=progress
        )
    failure = result.first_failure
    note = _TWIN if any(check.stage == "htp" for check in result.checks) else None
    if as_json:
        verdict = {"passed": result.passed, "first_failure": failure and asdict(failure), "note": note}
        print_json(asdict(result) | verdict)
    else:
        print_facts({check.stage: f"{check.status}: {check.detail}" for check in result.checks})
        if note:
            print(note)
        if failure:
            place = (failure.stage, failure.location, failure.tensor, " or ".join(failure.graphs))
            print("First divergence:", ", ".join(filter(None, place)))
    raise typer.Exit(0 if result.passed else 1)
