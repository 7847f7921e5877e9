"""Finds how a model marks turns, reasoning and tool calls, from its template and vocabulary, never its name."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qnn_llama.errors import UsageError
from qnn_llama.text.call_grammars import call_grammars
from qnn_llama.text.spec import CallFormat, Conventions, ReasoningFormat
from qnn_llama.text.template import RunawayTemplate
from qnn_llama.text.tool_calls import read_calls
from qnn_llama.text.vocabulary import Vocabulary

Render = Callable[[list[Any], bool, Any], str]  # takes messages, add_generation_prompt and tools

# The first pair also serves a model that shows none, since a fine-tune can learn to write it as plain text.
REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_QWEN = ("<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>")
_MINICPM = ('<function name="', '">', '<param name="', '">', "</param>", "</function>")
_GLM = ("<tool_call>", "\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>")
# Each format, after the text that gives it away.
CALL_FORMATS = {
    "<seed:tool_call>": CallFormat("xml", "<seed:tool_call>", "</seed:tool_call>", tags=_QWEN),
    "<parameter=": CallFormat("xml", "<tool_call>", "</tool_call>", tags=_QWEN),  # Qwen3.5
    "<param name=": CallFormat("xml", quote="<![CDATA[", tags=_MINICPM),  # MiniCPM5
    "<arg_key>": CallFormat("xml", tags=_GLM),
    "<|tool_call>": CallFormat("braces", "<|tool_call>", "<tool_call|>", '<|"|>'),  # Gemma 4
    "<start_function_call>": CallFormat("braces", "<start_function_call>", "<end_function_call>", "<escape>"),
    "<|tool_call_start|>": CallFormat("python", "<|tool_call_start|>", "<|tool_call_end|>"),  # LFM2
    "<function_calls>": CallFormat("python", "<function_calls>", "</function_calls>"),  # OLMo 3
    "[ARGS]": CallFormat("named", "[TOOL_CALLS]", "[ARGS]"),  # Mistral since 2025
    "[TOOL_CALLS]": CallFormat("json_list", "[TOOL_CALLS]"),
    "<tool_call>": CallFormat("json", "<tool_call>\n", "\n</tool_call>"),  # Hermes, Qwen, SmolLM3, Granite 4
    "<|/tool_call|>": CallFormat("json_list", "<|tool_call|>", "<|/tool_call|>"),  # Phi-4
    "<|tool_call|>": CallFormat("json_list", "<|tool_call|>"),  # Granite 3
}

_NAME, _VALUE = "find_heron", "seven reeds"
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "a"}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "a", "parameters": _PARAMETERS}}]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": _NAME, "arguments": {"place": _VALUE}}}
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "a"} for role in ("system", "user", "assistant"))


def find_conventions(vocabulary: Vocabulary, render: Render) -> Conventions:
    frame = _try(render, [_SYSTEM, _USER, _ASSISTANT, _USER]) + _try(render, [_USER, _ASSISTANT, _USER])
    marks = {i for text, i in vocabulary.added_ids.items() if text in frame and re.search(r"[^\w\s]", text)}
    result = {"role": "tool", "content": "a", "name": _NAME, "tool_call_id": _CALL["id"]}
    # Some templates print the arguments as they come, and so need them as JSON text.
    as_text = _CALL | {"function": {"name": _NAME, "arguments": json.dumps({"place": _VALUE})}}
    replies = ({"role": "assistant", "content": "", "tool_calls": [call]} for call in (_CALL, as_text))
    called = "".join(_try(render, [_USER, reply, result], _TOOLS) for reply in replies)
    in_variable = _NAME in _try(render, [_USER], _TOOLS)
    in_system = _NAME in _try(render, [_SYSTEM | {"tools": _NAME}, _USER])
    reasoning, readable = _reasoning(vocabulary), _call_format(vocabulary, called)
    calls = readable or CallFormat()
    # JSON shows its own start and end, so the special tokens around it stay out of a reply's text.
    call_marks = [] if calls.syntax.startswith("json") else [calls.opening, calls.closing, calls.quote]
    call_marks += ["[CALL_ID]"] if calls.syntax == "named" else calls.tags
    special = {
        text: None if i in vocabulary.stop_ids else i
        for text, i in vocabulary.added_ids.items()
        if i in vocabulary.hidden or i in marks
    }
    return Conventions(
        turn_marks=tuple(sorted(vocabulary.stop_ids | marks)),
        reasoning=reasoning,
        reasoning_marks=tuple(sorted(vocabulary.special_tokens_in([reasoning.opening, reasoning.closing]))),
        tools_in=None if not readable else "variable" if in_variable else "system" if in_system else None,
        calls=calls,
        call_marks=tuple(sorted(vocabulary.special_tokens_in(call_marks))),
        writes_calls=vocabulary.template_mentions("tool_calls"),
        call_grammars=call_grammars(calls, special),
    )


def _try(render: Render, messages: list[Any], tools: Any = None) -> str:
    """The text of a made-up conversation, or nothing if the template refuses it."""
    try:
        return render(messages, True, tools)
    except RunawayTemplate:
        raise
    except UsageError:
        return ""


def _first_known(vocabulary: Vocabulary, texts: list[str]) -> str | None:
    """The template comes first, because a vocabulary may hold tokens that the model never learned."""
    in_vocabulary = (text for text in texts if text in vocabulary.added_ids)
    return next(filter(vocabulary.template_mentions, texts), None) or next(in_vocabulary, None)


def _reasoning(vocabulary: Vocabulary) -> ReasoningFormat:
    known = _first_known(vocabulary, [tag for pair in REASONING_TAGS for tag in pair])
    opening, closing = next((pair for pair in REASONING_TAGS if known in pair), REASONING_TAGS[0])
    first, last = (tuple(vocabulary.encode_continuation(tag, special=True)) for tag in (opening, closing))
    return ReasoningFormat(opening, closing, first, last, expected=known is not None)


def _call_format(vocabulary: Vocabulary, called: str) -> CallFormat | None:
    """`called` is a conversation with a call, in the template. If it shows the call, that settles the syntax.

    None if it shows one that no reader understands.
    """
    known = _first_known(vocabulary, list(CALL_FORMATS))
    likeliest = CALL_FORMATS[known] if known else CallFormat()
    if _VALUE not in called:
        return likeliest

    def reads(form: CallFormat) -> bool:
        return any(
            call.arguments == {"place": _VALUE} for call in read_calls(called, {_NAME: _PARAMETERS}, form)
        )

    forms = list(filter(reads, (likeliest, CallFormat(), *CALL_FORMATS.values(), CallFormat("python"))))
    unwrapped = (replace(form, opening="", closing="") for form in forms)
    return next((form for form in forms if form.opening.strip() in called), None) or next(unwrapped, None)
