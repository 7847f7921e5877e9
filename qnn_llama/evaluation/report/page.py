"""A self-contained HTML page about an export or an evaluation: no scripts, and nothing loaded from elsewhere."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Quality
from qnn_llama.data.documents import DataFile
from qnn_llama.errors import CheckpointError, ContextOverflow
from qnn_llama.evaluation.quality.subject import Subject
from qnn_llama.evaluation.quality.task import TaskScore
from qnn_llama.evaluation.quality.verdict import WHICH_TO_BELIEVE, warning
from qnn_llama.evaluation.report.report_file import GENERATOR, check_report_path
from qnn_llama.evaluation.report.summary import summarize
from qnn_llama.files import write_text
from qnn_llama.progress import Progress

_REQUESTS = (
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue? Answer in two sentences.",
)
_OPENINGS = ("The capital of France is", "def reverse(text):", "The sky is blue because")
_ANSWER_TOKENS = 48
_ROWS_SHOWN = 1000


def write_report(bundle: Bundle, path: Path, progress: Progress) -> None:
    """About an export."""
    write_text_report(Subject(bundle, "sim"), path, progress)


def write_text_report(
    subject: Subject,
    path: Path,
    progress: Progress,
    scored: Quality | None = None,
    text: DataFile | None = None,
) -> None:
    """With the quality that eval measured on `text`, and answers to its first requests if it has any."""
    bundle = subject.bundle
    conversations = text.first_conversations if text else []
    own = [message["content"] for each in conversations for message in each[:2] if message["role"] == "user"]
    prompts = own or (_REQUESTS if bundle.tokenizer.chat_template else _OPENINGS)
    advance = progress.stage("Answering for the report", 2 * len(prompts))
    # On sim, as the emulator would take an hour.
    columns = [_answers(subject, engine, prompts, advance) for engine in ("float", "sim")]
    source = text.path.name if text else "general text"
    _write(subject, path, scored=scored, source=source, answers=list(zip(prompts, *columns, strict=True)))


def write_task_report(subject: Subject, path: Path, task: TaskScore, file: DataFile) -> None:
    unchanged = sorted((row for row in task.rows if not row.changed), key=lambda row: row.right)
    _write(subject, path, task=task, source=file.path.name, rows=[*task.changed, *unchanged][:_ROWS_SHOWN])


def _write(subject: Subject, path: Path, **sections: Any) -> None:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    manifest, name = subject.bundle.manifest, Path(subject.bundle.manifest.source.name)
    html = page.render(
        dict.fromkeys(("scored", "task", "answers")) | sections,
        generator=GENERATOR,
        title=name.name if name.is_absolute() else manifest.source.name,
        engine=subject.engine,
        adapter=subject.adapter,
        facts=summarize(subject.bundle),
        warning=manifest.quality and warning(manifest.quality, manifest.own_quality),
        which_to_believe=WHICH_TO_BELIEVE,
        plot=_plot(subject.bundle),
    )
    check_report_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, html)


def _answers(subject: Subject, engine: str, prompts: Sequence[str], advance: Callable[[], None]) -> list[str]:
    try:
        model = subject.load(engine)
    except CheckpointError:
        return ["(the checkpoint isn't at hand)"] * len(prompts)
    texts = []
    with model:
        for prompt in prompts:
            with model.session(adapter=subject.adapter_on(engine)) as session:
                ask = session.chat if model.tokenizer.has_template else session.complete
                try:
                    reply = ask(prompt, max_new_tokens=_ANSWER_TOKENS, temperature=0)
                    texts.append(reply.text or reply.reasoning)
                except ContextOverflow:
                    texts.append("(the prompt doesn't fit the context)")
            advance()
    return texts


def _plot(bundle: Bundle) -> dict[str, Any] | None:
    """Heights are shares of the plot's, whose top is a round number."""
    stages = bundle.manifest.stage_errors
    if not stages:
        return None
    largest = max(1e-6, *(error for stage in stages for error in (stage.own, stage.accumulated)))
    power = 10.0 ** math.floor(math.log10(largest))
    top = next(power * multiple for multiple in (2, 4, 6, 8, 10) if power * multiple >= largest)
    return {"top": top, "stages": stages, "label_every": -(-len(stages) // 16)}
