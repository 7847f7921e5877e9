"""What commands share in talking to the user: results on stdout, progress and notes on stderr."""

import json
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Self, TextIO

import rich.progress
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TimeElapsedColumn

import qnn_llama
from qnn_llama.files import readable_size
from qnn_llama.progress import Progress

if TYPE_CHECKING:
    from qnn_llama.runner.session.interface import Model

BundleFolder = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder that export wrote.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MovedCheckpoint = Annotated[str | None, typer.Option(help="The bundle's checkpoint, if it has moved.")]
_LONGEST_SILENCE = 20  # seconds
# A terminal obeys control characters. Unicode has a picture of each in ASCII, but not of those from 128 to 159.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | {127: 0x2421}
_CONTROL_PICTURES |= dict.fromkeys(range(128, 160), 0xFFFD)


@dataclass
class _Stage:
    title: str
    steps: int
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"{self.title}: {self.done} of {self.steps}, {time.monotonic() - self.started:.0f} s"


class Lines(Progress):
    """For a log, and for a command whose own output must not be drawn over.

    While it is entered, a thread breaks every long silence, however long one step takes.
    """

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self._started = self._heard = time.monotonic()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def stage(self, title: str, steps: int) -> Callable[[], None]:
        self.note(f"{title}...")
        self._stages.append(stage := _Stage(title, steps))

        def advance() -> None:
            stage.done += 1
            if stage.done == steps:
                self.note(str(stage))

        return advance

    def note(self, text: str) -> None:
        self.heard()
        print(f"{text}\n", end="", file=sys.stderr, flush=True)  # in one write, as several threads print

    def heard(self) -> None:
        """The user has just seen something."""
        self._heard = time.monotonic()

    def _watch(self) -> None:
        while not self._ended.wait(self._heard + _LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() - self._heard >= _LONGEST_SILENCE:
                self._break_silence()

    def _break_silence(self) -> None:
        running = "; ".join(str(stage) for stage in self._stages if stage.done < stage.steps)
        self.note(running or f"Still working, {time.monotonic() - self._started:.0f} s")


class _Bars(Lines):
    def __init__(self, bars: rich.progress.Progress) -> None:
        super().__init__()
        self._bars = bars

    def stage(self, title: str, steps: int) -> Callable[[], None]:
        task = self._bars.add_task(title, total=steps)
        return lambda: self._bars.advance(task)

    def note(self, text: str) -> None:
        self.heard()
        self._bars.console.print(text, markup=False, highlight=False)

    def _break_silence(self) -> None:
        self.heard()
        if self._bars.finished:  # or else a bar's clock is running
            super()._break_silence()


@contextmanager
def showing_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        with Lines() as lines:
            yield lines
        return
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bars = rich.progress.Progress("{task.description}", *columns, console=Console(stderr=True))
    with bars, _Bars(bars) as progress:
        yield progress


def loaded(*arguments: Any, **options: Any) -> "Model":
    """`qnn_llama.load`, for a command that goes on to wait for its user, and must be silent then."""
    with Lines() as progress:
        return qnn_llama.load(*arguments, **options, progress=progress)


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
        "Memory": f"about {readable_size(held)} on the device, with a full context" if held else "",
        "NPU memory": npu_line(facts),
    }


def npu_line(facts: dict[str, Any]) -> str:
    counted, shards = facts["npu_memory_bytes"], f"{facts['shards']} shard{'s' * (facts['shards'] > 1)}"
    graphs = f"{facts['graph_count']} graphs, with the layers in {shards}"
    return f"{readable_size(counted)} by QNN's count, for {graphs}" if counted else ""


def print_speed(graphs: list[dict[str, Any]], tile_seconds: float | None, soc: str) -> None:
    print(
        f"\nEstimated speed on {soc}, from a formula and not from a device (docs/figures.md has its error):"
    )
    if graphs[0]["name"].startswith("encode"):
        for graph in graphs:
            seconds, width = graph["estimated_seconds"], graph["width"]
            print(
                f"  {1000 * seconds:.1f} ms for a call of up to {width} tokens ({width / seconds:.0f} tokens/s)."
            )
        return
    for context in sorted({graph["context"] for graph in graphs}):
        steps = [graph for graph in graphs if graph["context"] == context]  # narrowest first
        decode, prefill = steps[0]["estimated_seconds"], steps[-1]["estimated_seconds"]
        width = steps[-1]["width"]
        print(
            f"  Context {context}: {1 / decode:.0f} tokens/s without speculation. The first token takes "
            f"{1000 * prefill:.1f} ms for each {width} tokens of the prompt ({width / prefill:.0f} tokens/s)."
        )
    if tile_seconds:
        print(f"  An image: {1000 * tile_seconds:.1f} ms for each tile.")


def command_line(*words: object) -> str:
    """A command of ours, as the user would type it now."""
    launcher = ["uv", "run"] if "UV_RUN_RECURSION_DEPTH" in os.environ else []
    return shlex.join([*launcher, "qnn-llama", *map(str, words)])


def export_time_line(facts: dict[str, Any]) -> str:
    compiler = (
        f", with {facts['compiler_seconds']:.0f} s in Qualcomm's compiler" if facts["qairt_version"] else ""
    )
    return f"{facts['export_seconds']:.0f} s{compiler}"


def quality_line(quality: dict[str, Any]) -> str:
    return (
        f"KL {quality['kl']:.4f} from float, top-1 agreement {quality['top1']:.1%}, perplexity "
        f"{quality['perplexity']:.2f} against {quality['float_perplexity']:.2f} "
        f"({quality['engine']}, {quality['tokens']} tokens)"
    )
