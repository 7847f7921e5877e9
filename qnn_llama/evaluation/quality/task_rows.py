"""A task file's rows, each split into a prompt and the answer that it expects."""

import json
from dataclasses import dataclass
from itertools import islice
from typing import Any

from qnn_llama.data.documents import DataFile
from qnn_llama.data.records import Document, without_tools
from qnn_llama.data.row_images import images_of
from qnn_llama.data.row_messages import Message
from qnn_llama.data.sequences import as_rendered_text, is_rendered
from qnn_llama.errors import UsageError
from qnn_llama.text.messages import text_of
from qnn_llama.text.tokenizer import Tokenizer

MAX_ROWS = 100_000


@dataclass(frozen=True)
class Question:
    row: int  # from 1
    prompt: str | list[Message]  # text is continued as it is, and messages go through the chat template
    expected: str
    tools: list[dict[str, Any]] | None = None
    # If the expected answer is tool calls, which `expected` spells as JSON.
    calls: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None
    also_right: tuple[str, ...] = ()

    @property
    def right_answers(self) -> tuple[str, ...]:
        return (self.expected, *self.also_right)

    @property
    def shown(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else text_of(self.prompt[-1])


def read_questions(
    file: DataFile, tokenizer: Tokenizer, limit: int | None, system: str | None
) -> list[Question]:
    """The first `limit` rows. `system` is for those that have no system message of their own."""
    questions: list[Question] = []
    for row, document in islice(file.numbered(), limit):
        if len(questions) == MAX_ROWS:
            raise UsageError(f"{file.path} has over {MAX_ROWS:,} rows. Score its first ones with --rows.")
        if not (question := _question(row, document, tokenizer)):
            problem = f"Row {row} of {file.path} doesn't have both a request and its answer."
            remedy = "Give messages that end with the assistant's, or columns such as prompt and completion."
            raise UsageError(" ".join([problem, *file.notes, remedy]))
        if system is not None:
            if isinstance(question.prompt, str):
                raise UsageError(
                    f"Row {row} of {file.path} is continued as plain text, so it takes no --system."
                )
            if question.prompt[0]["role"] != "system":
                question.prompt.insert(0, {"role": "system", "content": system})
        questions.append(question)
    return questions


def bare_answer(tokenizer: Tokenizer, text: str) -> str:
    """Without the reasoning before it and the tokens that end a turn. A fine-tune's own special tags count."""
    answer = text.rpartition(tokenizer.conventions.reasoning.closing)[2]
    for mark in tokenizer.conventions.turn_marks:
        answer = answer.replace(tokenizer.token_text(mark), "")
    return answer.strip()


def _question(row: int, document: Document, tokenizer: Tokenizer) -> Question | None:
    if isinstance(document, str):
        return _from_rendered_text(row, document, tokenizer) if is_rendered(tokenizer, document) else None
    messages, tools = without_tools(document)
    last = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    prompt, answer, arguments = messages[:last], messages[last], document[0].get("template_args")
    if not any(message["role"] != "system" for message in prompt):
        return None
    others = tuple(bare_answer(tokenizer, text) for text in document[0].get("also_right", ()))
    if calls := [call["function"] for call in answer.get("tool_calls", ())]:
        return Question(row, prompt, spelled_calls(calls), tools, calls, arguments, others)
    expected = bare_answer(tokenizer, text_of(answer))
    if (as_rendered_text(tokenizer, document) or not tokenizer.has_template) and not images_of(prompt):
        return Question(
            row, "\n\n".join(message["content"] for message in prompt), expected, also_right=others
        )
    return Question(row, prompt, expected, tools, None, arguments, others)


def _from_rendered_text(row: int, text: str, tokenizer: Tokenizer) -> Question | None:
    """The answer starts after the last place where the template hands the turn to the assistant."""
    turns = [{"role": "user", "content": "ASKED"}, {"role": "assistant", "content": "ANSWERED"}]
    between = tokenizer.render(turns, False).rpartition("ASKED")[2].partition("ANSWERED")[0]
    # A reasoning model's template may put an empty block there, which a row with reasoning lacks.
    handover = between.partition(tokenizer.conventions.reasoning.opening)[0].rstrip(" ")
    before, found, answer = text.rpartition(handover) if handover else ("", "", "")
    return Question(row, before + found, bare_answer(tokenizer, answer)) if found else None


def spelled_calls(calls: list[dict[str, Any]]) -> str:
    bare = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
    return json.dumps(bare, ensure_ascii=False)
