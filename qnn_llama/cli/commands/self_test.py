"""qnn-llama self-test: one page on how a model fares on a phone."""

from pathlib import Path
from typing import Annotated

import typer

from qnn_llama.cli.commands.run import KvUpdater, Power, ProviderOption, Serial
from qnn_llama.cli.inputs import read_provider_options
from qnn_llama.cli.output import AsJson, print_json, showing_progress
from qnn_llama.files import user_path


def self_test(
    model: Annotated[Path, typer.Argument(help="A bundle or a pack.")],
    serial: Serial = None,
    kv_updater: KvUpdater = "smart_mask",
    power: Power = None,
    provider_option: ProviderOption = None,
    as_json: AsJson = False,
) -> None:
    """Try a model on a phone over adb, and print a page for a bug report. It has none of your text."""
    from qnn_llama.bundle import Bundle
    from qnn_llama.bundle.pack import Pack, is_pack
    from qnn_llama.targets.adb.deploy import Deployment
    from qnn_llama.targets.app.options import NpuOptions

    options = NpuOptions.checked(power, read_provider_options(provider_option))
    source = Pack(model) if is_pack(user_path(model)) else Bundle(model)
    source.plan.check_generates("The self-test")
    with showing_progress() as progress:
        answer = Deployment(source, serial, progress).self_test(kv_updater, options)
    if as_json:
        print_json(answer)
    else:
        print(answer["page"], end="")
    raise typer.Exit(0 if answer["passed"] else 1)
