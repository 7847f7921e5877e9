"""What commands share in talking to the user: results on stdout, progress and notes on stderr."""

import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TextIO

import rich.progress
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn

from qnn_llama.files import readable_size
from qnn_llama.progress import Progress

BundleFolder = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder that export wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MovedCheckpoint = Annotated[str | None, typer.Option(help="The bundle's checkpoint, if it has moved.")]
_SECONDS_BETWEEN_LINES = 30
# A terminal obeys control characters. Unicode has a picture of each in ASCII, but not of those from 128 to 159.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | {127: 0x2421}
_CONTROL_PICTURES |= dict.fromkeys(range(128, 160), 0xFFFD)


class _Bars(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def stage(self, title: str, steps: int) -> Callable[[], None]:
        task = self._bars.add_task(title, total=steps)
        return lambda: self._bars.advance(task)

    def note(self, text: str) -> None:
        self._bars.console.print(text, markup=False, highlight=False)


class Lines(Progress):
    """For a log, and for a command whose own output must not be drawn over."""

    def stage(self, title: str, steps: int) -> Callable[[], None]:
        self.note(f"{title}...")
        started = printed = time.monotonic()
        done = 0

        def advance() -> None:
            nonlocal done, printed
            done += 1
            if done == steps or time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
                printed = time.monotonic()
                self.note(f"{title}: {done} of {steps}, {printed - started:.0f} s")

        return advance

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines()
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with rich.progress.Progress("{task.description}", *columns, console=Console(stderr=True)) as bars:
        yield _Bars(bars)


def harmless(text: str, stream: TextIO) -> str:
    """A model's or a file's text, made safe if `stream` is a terminal. A pipe gets it exactly."""
    return text.translate(_CONTROL_PICTURES) if stream.isatty() else text


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for label, text in facts.items():
        if text:
            print(f"{label:<{width}}  {text}")


def megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 or not size else f"{size / 1e6:.3f} MB"


def device_lines(facts: dict[str, Any]) -> dict[str, str]:
    download, held = facts["download_bytes"], facts["device_memory_bytes"]
    return {
        "Adapters": ", ".join(facts["adapters"]),
        "Download": f"{readable_size(download)} in an app, before a store compresses it" if download else "",
        "Memory": f"about {readable_size(held)} on the device, with one full conversation" if held else "",
    }


def command_line(*words: object) -> str:
    """A command of ours, as the user would type it now."""
    launcher = ["uv", "run"] if "UV_RUN_RECURSION_DEPTH" in os.environ else []
    return shlex.join([*launcher, "qnn-llama", *map(str, words)])


def export_time_line(facts: dict[str, Any]) -> str:
    compiler = f", with {facts['compiler_seconds']:.0f} s in Qualcomm's compiler" if facts["compiled"] else ""
    return f"{facts['export_seconds']:.0f} s{compiler}"


def quality_line(quality: dict[str, Any]) -> str:
    return (
        f"KL {quality['kl']:.4f} from float, top-1 agreement {quality['top1']:.1%}, perplexity "
        f"{quality['perplexity']:.2f} against {quality['float_perplexity']:.2f} "
        f"({quality['engine']}, {quality['tokens']} tokens)"
    )
