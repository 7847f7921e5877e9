"""qnn-llama eval"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import qnn_llama
from qnn_llama.cli import output
from qnn_llama.cli.commands.run import Serial
from qnn_llama.cli.inputs import read_schema, read_template_args
from qnn_llama.cli.output import AsJson, MovedCheckpoint
from qnn_llama.errors import UsageError

if TYPE_CHECKING:
    from qnn_llama.evaluation.quality.task import TaskScore

_ROWS_PRINTED, _CHARACTERS_PRINTED = 20, 300


def _for_text(text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="KL and perplexity", **settings)


def _for_task(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Your task")


def evaluate(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="With --task, it may be a checkpoint.")],
    text: Annotated[Path | None, _for_text("Text or conversations.", show_default="built-in")] = None,
    windows: Annotated[
        int | None, _for_text("How many windows to score, from the start.", show_default="8")
    ] = None,
    window: Annotated[
        int | None, _for_text("Tokens in a window, at most the context.", show_default="512")
    ] = None,
    task: Annotated[
        Path | None, _for_task("Test rows. Each one's last assistant message is the right answer.")
    ] = None,
    match: Annotated[
        str | None, _for_task("When an answer is right: exact (the default), contains, regex or fields.")
    ] = None,
    min_score: Annotated[float | None, _for_task("Exit with 1 below this share of right answers.")] = None,
    rows: Annotated[int | None, _for_task("Score only this many rows, from the start.")] = None,
    system: Annotated[str | None, _for_task("The system prompt of rows that have none.")] = None,
    schema: Annotated[Path | None, _for_task("A JSON schema file that answers must follow.")] = None,
    template_arg: Annotated[
        list[str] | None, _for_task("KEY=JSON, a variable for the chat template.")
    ] = None,
    max_new_tokens: Annotated[int | None, _for_task("The longest reply.")] = None,
    context: Annotated[int | None, _for_task("A checkpoint's context.")] = None,
    engine: Annotated[
        str | None,
        typer.Option(help="float, sim, cpu, htp or adb.", show_default="sim; for a checkpoint float"),
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="The name of one of the bundle's adapters.")] = None,
    checkpoint: MovedCheckpoint = None,
    report: Annotated[Path | None, typer.Option(help="Also write an HTML page to this file.")] = None,
    serial: Serial = None,
    as_json: AsJson = False,
) -> None:
    """Compare an engine with float: by KL and perplexity on text, or by its answers to your --task."""
    common = _given(adapter=adapter, checkpoint=checkpoint, report=report, serial=serial)
    for_text = _given(text=text, windows=windows, window=window)
    for_task = _given(rows=rows, system=system, max_new_tokens=max_new_tokens, match=match, context=context)
    if task is None:
        for_task |= _given(min_score=min_score, schema=schema, template_arg=template_arg or None)
        _refuse(for_task, "needs --task FILE. Add that, or leave it out")
        _score_text(bundle, engine or "sim", common | for_text, as_json)
        return
    _refuse(for_text, "is for KL and perplexity, and --task scores answers. Run eval once for each")
    if min_score is not None and not 0 <= min_score <= 1:
        raise UsageError(f"--min-score can't be {min_score:g}. Give a share from 0 to 1, such as 0.95.")
    for_task |= _given(json_schema=schema and read_schema(schema))
    for_task["template_args"] = read_template_args(template_arg)
    with output.showing_progress() as progress:
        result = qnn_llama.evaluate_task(bundle, task, engine, **common, **for_task, progress=progress)
    passed = min_score is None or result.score >= min_score
    if as_json:
        keys = ("engine", "adapter", "count", "score", "float_score", "difference", "interval")
        facts = {key: getattr(result, key) for key in keys} | {"min_score": min_score, "passed": passed}
        output.print_json(
            facts | {key: list(map(asdict, getattr(result, key))) for key in ("changed", "wrong")}
        )
    else:
        _print_task(result)
    if not passed:
        output.Lines().note(f"The score of {result.score:.4g} is below --min-score {min_score:g}.")
        raise typer.Exit(1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name in options:
        raise UsageError(f"--{name.replace('_', '-')} {reason}.")


def _score_text(bundle: str, engine: str, options: dict[str, Any], as_json: bool) -> None:
    from qnn_llama.evaluation.quality.verdict import warning

    with output.showing_progress() as progress:
        quality = qnn_llama.evaluate(bundle, engine, **options, progress=progress)
        if problem := warning(quality):
            progress.note(problem)
    result = {"engine": engine, **_given(adapter=options.get("adapter")), **asdict(quality)}
    if as_json:
        output.print_json(result)
    else:
        print(output.quality_line(result))


def _print_task(result: "TaskScore") -> None:
    def right(share: float) -> str:
        return f"{round(share * result.count)} of {result.count} right ({share:.1%})"

    verdicts = {True: "right", False: "wrong"}
    listed = [*result.changed, *(row for row in result.wrong if not row.changed)]
    for row in listed[:_ROWS_PRINTED]:
        texts = {f"Row {row.row}": row.prompt, "  expected": " | ".join((row.expected, *row.also_right))}
        if row.changed:
            texts[f"  float, {verdicts[row.float_right]}"] = row.float_answer
        texts[f"  {result.engine if row.changed else 'answer'}, {verdicts[row.right]}"] = row.answer
        # repr keeps an answer on one line, and its control characters from the terminal.
        output.print_facts({label: repr(_shortened(text)) for label, text in texts.items()})
        print()
    low, high = (100 * bound for bound in result.interval)
    lines = {result.engine: right(result.score), "float": right(result.float_score)}
    if result.engine != "float":
        lines |= {
            "Difference": f"{100 * result.difference:+.1f} points (95% confidence interval {low:+.1f} to {high:+.1f})",
            "Changed": f"{len(result.changed)} of {result.count} answers",
        }
    if len(listed) > _ROWS_PRINTED:
        lines["Above"] = (
            f"{_ROWS_PRINTED} of the {len(listed)} rows that changed or are wrong; --json has all"
        )
    output.print_facts(lines)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_PRINTED else text[:_CHARACTERS_PRINTED] + "…"
