"""qnn-llama pack"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from qnn_llama.cli.commands.doctor import Sdk
from qnn_llama.cli.output import (
    BundleFolder,
    command_line,
    device_lines,
    megabytes,
    print_facts,
    showing_progress,
)
from qnn_llama.errors import RuinedError, UsageError
from qnn_llama.files import user_path

if TYPE_CHECKING:
    from qnn_llama.bundle import Bundle
    from qnn_llama.bundle.chips import Chip


def _genie(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="For Genie", **settings)


def pack(
    bundle: BundleFolder,
    runtime: Annotated[
        Literal["app", "genie", "executorch"], typer.Option("--for", help="The runtime that is to load it.")
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write.")],
    emulator: Annotated[bool, typer.Option("--emulator", help="Binaries that load on x86.")] = False,
    soc: Annotated[list[str] | None, typer.Option(help="Only these of the bundle's chips.")] = None,
    system: Annotated[str | None, typer.Option(help="For an app: a system prompt to cache ahead.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Pack it even if quantizing ruined it.")] = False,
    context: Annotated[int | None, _genie("One context, in place of the bundle's.")] = None,
    prefill: Annotated[int | None, _genie("Prompt tokens a call, if not the bundle's.")] = None,
    cache_bits: Annotated[int | None, _genie("8 narrows a 16-bit cache.")] = None,
    push: Annotated[bool, _genie("Run it on a phone, with genie-t2t-run.", "--push")] = False,
    prompt: Annotated[str | None, _genie("A message to answer, with --push or --emulator.")] = None,
    max_new_tokens: Annotated[int | None, _genie("The longest reply on the emulator; 32.", min=1)] = None,
    serial: Annotated[str | None, _genie("The phone for --push, if there are several.")] = None,
    sdk: Sdk = None,
) -> None:
    """Pack a bundle for your app, for Qualcomm's Genie runtime, or as ExecuTorch programs."""
    from qnn_llama.bundle import Bundle
    from qnn_llama.bundle.chips import CPU, find_chip

    output, opened = user_path(output), Bundle(bundle)
    chips = list(dict.fromkeys(map(find_chip, ",".join(soc or opened.socs).split(","))))
    if runtime != "app":
        opened.plan.check_generates(f"A pack for {runtime}")
        chips = chips if soc else [chip for chip in chips if chip != CPU] or chips
        for chip in chips:
            opened.for_chip(chip).for_npu(f"A pack for {runtime}")
    if not force:
        _refuse_ruined(opened, with_adapters=runtime != "genie")
    if system is not None and runtime != "app":
        raise UsageError("Only a pack --for app keeps a system prompt. Put it in your app's prompts.")
    if runtime != "genie":
        sizes = {"context": context, "prefill": prefill, "cache-bits": cache_bits}
        trial = {"push": push or None, "prompt": prompt, "max-new-tokens": max_new_tokens, "serial": serial}
        if given := [name for name, value in (sizes | trial).items() if value is not None]:
            remedy = f"Give it to `{command_line('export', bundle)}`" if given[0] in sizes else "Leave it out"
            raise UsageError(f"--{given[0]} is for Genie, and this pack is as its bundle. {remedy}.")
        if runtime == "executorch":
            return _pack_for_executorch(opened, output, chips, emulator)
        return _pack_for_app(opened, output, chips, system, emulator)
    if len(chips) > 1:
        raise UsageError(
            f"A pack for Genie is for one chip. Choose from {', '.join(opened.socs)} with --soc."
        )
    if push and emulator:
        raise UsageError("--emulator packs for this machine and --push for a phone. Give one of them.")
    if push and not sdk:
        raise UsageError("--push takes Genie from Qualcomm's QAIRT SDK. Name its folder with --sdk.")
    if prompt is not None and not (push or emulator):
        raise UsageError("--prompt needs somewhere to run. Add --push or --emulator.")

    from qnn_llama.targets.genie.packing import SAMPLE_QUESTION, Pack, PackOptions
    from qnn_llama.targets.genie.phone import GeniePhone
    from qnn_llama.targets.genie.runtime import generate_text

    packed = Pack(opened.for_chip(chips[0]), PackOptions(emulator, context, prefill, cache_bits))
    message = SAMPLE_QUESTION if push and prompt is None else prompt
    text = None if message is None else packed.prompt(message)
    with showing_progress() as progress:
        phone = GeniePhone(packed, sdk, serial, progress) if push and sdk else None
        if opened.adapters.checksums():
            progress.note("Genie swaps no adapters, so this pack is of the base model.")
        if opened.plan.images:
            progress.note("Genie gets no images from this pack, which has the text model alone.")
        packed.write(output, progress)
        size = megabytes(sum((output / name).stat().st_size for name in packed.files))
        summary = (
            f"Packed {output} for Genie on {'the x86 emulator' if emulator else packed.bundle.chip}: {size}, "
            f"context {packed.context}, prefill {packed.prefill}, "
            f"prompts of up to {packed.longest_prompt} tokens."
        )
        if text is None:
            result = summary
        elif phone:
            progress.note(summary)
            result = phone.run(output, text).rstrip("\n")
        else:
            progress.note(f"{summary}\nRunning libGenie on the HTP emulator, which is slow.")
            result = generate_text(output, text, max_new_tokens or 32)
    print(result)


def _refuse_ruined(bundle: "Bundle", with_adapters: bool) -> None:
    from qnn_llama.evaluation.quality.verdict import model_ruin, ruins

    model = model_ruin(bundle.manifest)
    if (model or with_adapters) and (found := ruins(model, bundle.adapters)):
        remedy = (
            "Export it again with a wider --ptq" if model else f"Delete it from {bundle.path / 'adapters'}"
        )
        raise RuinedError(f"{' '.join(found)} {remedy}, or pack it as it is with --force.", bundle.path)


def _pack_for_executorch(bundle: "Bundle", output: Path, chips: list["Chip"], emulator: bool) -> None:
    from qnn_llama.targets.executorch import INDEX_FILE, write_programs

    with showing_progress() as progress:
        if bundle.draft:
            progress.note(f"This leaves the draft model out. It is a bundle of its own: {bundle.draft.path}.")
        write_programs(bundle, output, chips, emulator, progress)
    print(f"Wrote the .pte programs to {output}. {INDEX_FILE} lists their methods and ports.")


def _pack_for_app(
    bundle: "Bundle", output: Path, chips: list["Chip"], system: str | None, emulator: bool
) -> None:
    from qnn_llama.bundle.pack import ASSET_PACK_BYTES
    from qnn_llama.evaluation.report.summary import summarize_pack
    from qnn_llama.targets.app.packing import write_pack

    with showing_progress() as progress:
        facts = summarize_pack(write_pack(bundle, output, chips, system, emulator, progress))
    run = command_line("embed" if facts["pooling"] else "run", output)
    where = "any laptop" if "cpu" in facts["socs"] else "a Snapdragon laptop or board"
    ship = f"put the folder in your Android app (docs/android.md), or on {where}: {run}"
    large = facts["download_bytes"] > ASSET_PACK_BYTES
    lines = {"Pack": f"{output}, for {', '.join(facts['socs'])}{emulator * ' on the x86 emulator'}"}
    lines |= device_lines(facts)
    lines["Google Play"] = large * "one asset pack holds 1.5 GB, so spread these files over several"
    print_facts(lines | {"Next": run if emulator else ship})
