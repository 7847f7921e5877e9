"""Conversations with Python's ids, which a pack carries so that the native runtime can prove that it agrees.

Its template engine is another implementation of Jinja, and a template may use any of Python's string methods.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from qnn_llama.errors import UsageError
from qnn_llama.text.template import as_datetime
from qnn_llama.text.tokenizer import Tokenizer

_AWKWARD = " \tit's o'clock-ish, McGee <b>&\"x\"</b> a/b\\c {{ 1 }}\r\n\nÉcole straße 東京 🙂 -12.50 \n"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "It's a city, like <Zürich>"},
        "days": {"type": "integer", "description": "How many", "enum": [1, 7]},
    },
    "required": ["city"],
}
_FUNCTION = {"name": "get_weather", "description": "Tells the weather.", "parameters": _PARAMETERS}
_ARGUMENTS = {"city": "Zürich", "days": 7}
_CALL = {"id": "call12345", "type": "function", "function": {"name": "get_weather", "arguments": _ARGUMENTS}}


@dataclass(frozen=True, kw_only=True)
class TextCheck:
    """Either a text to complete, or messages to answer."""

    name: str  # for the runtime's refusal
    text: str | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_args: dict[str, Any] = field(default_factory=dict)
    date: int = 1_741_064_767  # seconds from 1970 to what the clock shows: 4 March 2025, 05:06:07
    ids: tuple[int, ...] = ()


def text_checks(tokenizer: Tokenizer) -> tuple[TextCheck, ...]:
    """Without those that the template refuses, as one with no tools or no system role does."""
    checks = []
    for check in _cases(tokenizer):
        with suppress(UsageError):
            if check.text is None:
                now = as_datetime(check.date)
                ids = tokenizer.encode_chat(check.messages, True, check.tools, check.template_args, now=now)
            else:
                ids = tokenizer.encode_prompt(check.text)
            checks.append(replace(check, ids=tuple(ids)))
    return tuple(checks)


def _cases(tokenizer: Tokenizer) -> list[TextCheck]:
    def said(role: str, content: str, **fields: Any) -> dict[str, Any]:
        return {"role": role, "content": content, **fields}

    question, answer, thanks = said("user", "What's new?"), said("assistant", "Not much."), said("user", "OK")
    special = "".join(tokenizer.spec.special_tokens.values())
    awkward = [said(role, _AWKWARD) for role in ("user", "assistant")] + [said("user", f"Say {special}")]
    tags = tokenizer.conventions.reasoning
    tagged = said("assistant", f"{tags.opening}\nLet me see.\n{tags.closing}\n\nNot much.")
    reasoned = [question, tagged, question, answer | {"reasoning_content": "Let me see."}, thanks]
    result = said("tool", '{"sky": "clear"}', name=_FUNCTION["name"], tool_call_id=_CALL["id"])
    called = [question, said("assistant", "", tool_calls=[_CALL]), result]
    tools = [{"type": "function", "function": _FUNCTION}]
    return [
        TextCheck(name="plain text", text=_AWKWARD + special),
        TextCheck(name="a system prompt", messages=[said("system", "Be brief, & don't guess."), question]),
        TextCheck(name="several turns", messages=[question, answer, thanks]),
        TextCheck(name="awkward text", messages=awkward),
        TextCheck(name="reasoning", messages=reasoned),
        TextCheck(name="reasoning turned off", messages=[question], template_args={"enable_thinking": False}),
        TextCheck(name="tools", messages=[question], tools=tools),
        TextCheck(name="a tool's call and result", messages=called, tools=tools),
    ]
