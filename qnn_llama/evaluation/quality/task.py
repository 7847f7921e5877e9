"""Scores whole answers to the user's own test rows, on an engine and on float."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from qnn_llama.data.documents import DataFile
from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.evaluation.quality.matching import Match, check_expected, paired_interval, same_answer
from qnn_llama.evaluation.quality.subject import Subject, Unexported
from qnn_llama.evaluation.quality.task_rows import Question, bare_answer, read_questions, spelled_calls
from qnn_llama.model.plan import Plan
from qnn_llama.progress import Progress
from qnn_llama.runner.images.store import ImageStore
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.session.conversation import Conversation
from qnn_llama.runner.session.interface import Session
from qnn_llama.runner.session.reply import Reply
from qnn_llama.runner.session.state import State
from qnn_llama.text.messages import checked_messages
from qnn_llama.text.tokenizer import Tokenizer

_FREE_ANSWER_CHARACTERS = 2000


@dataclass(frozen=True)
class ScoredRow:
    row: int  # in the file, from 1
    prompt: str  # the last message before the answer
    expected: str
    answer: str
    float_answer: str
    right: bool
    float_right: bool
    also_right: tuple[str, ...] = ()  # beside `expected`

    @property
    def changed(self) -> bool:
        return not same_answer(self.answer, self.float_answer)


@dataclass(frozen=True)
class TaskScore:
    """What `evaluate_task` returns. Scores are shares of the rows, from 0 to 1."""

    engine: str
    adapter: str | None
    rows: tuple[ScoredRow, ...]

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def score(self) -> float:
        return sum(row.right for row in self.rows) / self.count

    @property
    def float_score(self) -> float:
        return sum(row.float_right for row in self.rows) / self.count

    @property
    def difference(self) -> float:
        return sum(row.right - row.float_right for row in self.rows) / self.count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `difference`."""
        changes = [row.right - row.float_right for row in self.rows]
        return paired_interval(changes.count(1), changes.count(-1), self.count)

    @property
    def changed(self) -> list[ScoredRow]:
        """The rows whose two answers differ, first those that only float gets right."""
        changed = (row for row in self.rows if row.changed)
        return sorted(changed, key=lambda row: (not row.float_right, not row.right))

    @property
    def wrong(self) -> list[ScoredRow]:
        """The rows that the engine gets wrong, whatever float does."""
        return [row for row in self.rows if not row.right]


def score_task(
    subject: Subject | Unexported,
    file: DataFile,
    match: Match,
    limit: int | None,
    system: str | None,
    options: dict[str, Any],
    progress: Progress,
) -> TaskScore:
    """`options` are those of Session.chat. Decoding is greedy unless they say otherwise."""
    options = {"temperature": 0, "seed": 0, "skip_special_tokens": False} | options
    Options.parse({name: value for name, value in options.items() if name != "template_args"})
    if limit is not None and limit < 1:
        raise UsageError(f"--rows can't be {limit}. Give 1 or more.")
    tokenizer = Tokenizer(subject.tokenizer)
    questions = read_questions(file, tokenizer, limit, system)
    for note in file.notes:
        progress.note(note)
    plan = subject.plan
    for question in questions:
        with _naming_row(question):
            _check_prompt(question, tokenizer, plan, options)
            for expected in question.right_answers:
                check_expected(match, expected)
    subject.reference  # noqa: B018 (a checkpoint that has moved must show before the long part)
    # One model at a time, so that memory holds only one.
    engines = dict.fromkeys((subject.engine, "float"))
    room = 0 if match is same_answer else _FREE_ANSWER_CHARACTERS
    given = {engine: _answers(subject, engine, questions, options, room, progress) for engine in engines}
    rows = []
    for question, answer, float_answer in zip(questions, given[subject.engine], given["float"], strict=True):
        verdicts = {
            text: any(match(text, each) for each in question.right_answers) for text in (answer, float_answer)
        }
        row = (question.row, question.shown, question.expected, answer, float_answer)
        rows.append(ScoredRow(*row, verdicts[answer], verdicts[float_answer], question.also_right))
    return TaskScore(subject.engine, subject.adapter, tuple(rows))


def _answers(
    subject: Subject | Unexported,
    engine: str,
    questions: Sequence[Question],
    options: Mapping[str, Any],
    least_room: int,
    progress: Progress,
) -> list[str]:
    texts, cut_short = [], 0
    # One session for all rows, so that the start that they share is prefilled once.
    with subject.load(engine) as model, model.session(adapter=subject.adapter_on(engine)) as session:
        advance = progress.stage(f"Answering on {engine}", len(questions))
        for question in questions:
            with _naming_row(question):
                reply = _reply(session, question, options, model.tokenizer, least_room)
            ran_on = reply.finish_reason == "cancelled" and least_room > 0
            cut_short += ran_on or reply.finish_reason in ("length", "context_full")
            texts.append(_answer(reply, question, model.tokenizer))
            advance()
    if cut_short:
        progress.note(
            f"Warning: on {engine}, {cut_short} of {len(texts)} answers were cut short, by a full context or by "
            "the limit on their length, which --max-new-tokens sets."
        )
    return texts


def _reply(
    session: Session,
    question: Question,
    options: Mapping[str, Any],
    tokenizer: Tokenizer,
    least_room: int = 0,
) -> Reply:
    """An answer that has grown far longer than the expected one can't equal it, so it isn't finished."""
    longest = max(len(json.dumps(each)) for each in question.right_answers)
    room = max((4 if question.calls else 2) * longest + 64, least_room)
    # In plain text, reasoning doesn't come apart from the answer as it streams.
    may_reason = isinstance(question.prompt, str) and tokenizer.conventions.reasoning.expected
    if isinstance(question.prompt, str):
        stream = session.stream_completion(question.prompt, **options)
    else:
        stream = session.stream(question.prompt, tools=question.tools, **_for_row(question, options))
    with closing(stream):
        for piece in stream:
            if piece.reply:
                return piece.reply
            room -= len(piece.text.strip())
            if room < 0 and not (options.get("max_new_tokens") or may_reason):
                session.cancel()
    raise AssertionError("A stream ends with its reply.")


def _for_row(question: Question, options: Mapping[str, Any]) -> dict[str, Any]:
    """The caller's template arguments override the row's own."""
    return {
        **options,
        "template_args": {**(question.template_args or {}), **(options.get("template_args") or {})},
    }


def _answer(reply: Reply, question: Question, tokenizer: Tokenizer) -> str:
    if question.calls and reply.tool_calls:
        functions = (call["function"] for call in reply.tool_calls)
        return spelled_calls([each | {"arguments": json.loads(each["arguments"])} for each in functions])
    return bare_answer(tokenizer, reply.text) + "…" * (reply.finish_reason == "cancelled")


def _check_prompt(question: Question, tokenizer: Tokenizer, plan: Plan, options: Mapping[str, Any]) -> None:
    """A session would refuse these too, but only after all earlier rows."""
    arguments, context = _for_row(question, options)["template_args"], plan.shapes[-1].context
    if not isinstance(question.prompt, str):
        state = State(checked_messages((store := ImageStore(plan.images)).attach(question.prompt)))
        length = len(Conversation(tokenizer, store, state, question.tools, arguments).ids)
    elif arguments:
        raise UsageError("It is continued as plain text, so it takes no template arguments. Leave them out.")
    else:
        length = len(tokenizer.encode_prompt(question.prompt))
    if length >= context:
        raise ContextOverflow(
            f"The prompt comes to {length} tokens, and the context holds {context}. "
            "Leave the row out, or export a larger --context."
        )


@contextmanager
def _naming_row(question: Question) -> Iterator[None]:
    try:
        yield
    except ContextOverflow as error:
        raise ContextOverflow(f"Row {question.row}: {error}") from error
    except UsageError as error:
        raise UsageError(f"Row {question.row}: {error}") from error
