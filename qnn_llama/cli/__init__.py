"""The qnn-llama command. Commands import what they need when they run, so --help loads no torch."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import qnn_llama
from qnn_llama.cli.commands.adapt import adapt
from qnn_llama.cli.commands.bench import bench
from qnn_llama.cli.commands.doctor import doctor
from qnn_llama.cli.commands.embed import embed
from qnn_llama.cli.commands.evaluate import evaluate
from qnn_llama.cli.commands.export import export
from qnn_llama.cli.commands.pack import pack
from qnn_llama.cli.commands.run import run
from qnn_llama.cli.commands.runtime import build_agent, build_runtime
from qnn_llama.cli.commands.self_test import self_test
from qnn_llama.cli.commands.serve import serve
from qnn_llama.cli.commands.show import show
from qnn_llama.cli.commands.upgrade import upgrade
from qnn_llama.cli.commands.verify import verify
from qnn_llama.cli.output import harmless
from qnn_llama.errors import QnnLlamaError

app = typer.Typer(
    help="Put a Llama-family model on a Snapdragon's NPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(export)
app.command()(adapt)
app.command()(run)
app.command()(embed)
app.command()(show)
app.command("eval")(evaluate)
app.command()(verify)
app.command()(bench)
app.command()(pack)
app.command()(upgrade)
app.command()(serve)
app.command()(doctor)
app.command()(self_test)
app.command()(build_runtime)
app.command()(build_agent)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qnn-llama {qnn_llama.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(args=arguments, prog_name="qnn-llama")
    except (QnnLlamaError, OSError) as error:
        print(harmless(f"error: {error}", sys.stderr), file=sys.stderr)
        sys.exit(1)
