from datetime import datetime

import pytest

from qnn_llama import UsageError
from qnn_llama.text import template
from support import tiny
from support.tokenizers import ours

# What the templates of current models use, beyond plain Jinja.
RICH = """
{%- set state = namespace(last=-1) %}
{%- for message in messages[::-1] if message.role == 'user' %}
    {%- set state.last = loop.length - loop.index0 * 2 ** 1 %}
    {%- break %}
{%- endfor %}
{%- macro walk(value) %}{% for key, item in value | items recursive %}{{ key | upper ~ ':' }}
    {{- loop(item | items) if item is mapping else item | string | center(5) }}{% endfor %}{% endmacro %}
{% if tools is not none %}
    {{ tools | tojson(indent=1) | indent(2) }} {{ tools | tojson }} {{ walk(tools[0]) }}
{% endif %}
{{ bos_token }}{{ documents is none }} {{ strftime_now('%Y') }} {{ '-' * 3 }} {{ dict(a=1) }} {{ state.last }}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% generation %}
        {% filter trim %} {{ message.thinking }}/{{ message.reasoning_content }} {% endfilter %}
        {{ 'tool_calls' in message }} {{ loop.last }} {{ message.content.lstrip().ljust(3) + eos_token }}
    {% endgeneration %}
{% endfor %}
{% if add_generation_prompt and enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}
"""
MESSAGES = [
    {"role": "user", "content": " é <b>"},
    {"role": "tool", "content": "t"},
    {"role": "assistant", "content": "Sure, ", "reasoning": "hm", "tool_calls": None},
]
TOOLS = [{"type": "function", "function": {"name": "é<", "a": 1}}]


@pytest.mark.parametrize(
    "source", [RICH, tiny.CHATML, "{% for m in messages %}{{ m.content | trim }}.{% endfor %}"]
)
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("arguments", [{}, {"enable_thinking": False, "bos_token": "<|endoftext|>"}])
@pytest.mark.parametrize("continues", [False, True])
def test_ids_are_those_of_apply_chat_template(source, tools, arguments, continues):
    theirs, tools = tiny.byte_tokenizer(source), tools if "tools" in source else None
    expected = theirs.apply_chat_template(
        MESSAGES, tools, add_generation_prompt=not continues, continue_final_message=continues, **arguments
    )
    ids = ours(theirs).encode_chat(MESSAGES, True, tools, arguments, continue_final_message=continues)
    assert ids == expected["input_ids"]


def test_the_date_can_be_fixed():
    tokenizer = ours(tiny.byte_tokenizer("{{ strftime_now('%d %b %Y') }}"))
    assert tokenizer.decode(tokenizer.encode_chat(MESSAGES, now=datetime(2024, 7, 26))) == "26 Jul 2024"


def test_a_date_without_padding_needs_no_glibc():
    class WindowsDate(datetime):
        def strftime(self, form):
            assert "%-" not in form.replace("%%", "")
            return super().strftime(form)

    source = "{{ strftime_now('%-d %-m %-M %d %%-d') }}"
    assert template.render(source, {}, WindowsDate(2024, 7, 4)) == "4 7 0 04 %-d"


def test_an_arguments_text_stays_text():
    tokenizer = ours(tiny.byte_tokenizer("{{ note }}"))
    assert (
        tokenizer.decode(tokenizer.encode_chat(MESSAGES, template_args={"note": "<|im_end|>"}))
        == "<|im_end|>"
    )
    with pytest.raises(UsageError, match="messages can't be"):
        tokenizer.encode_chat(MESSAGES, template_args={"messages": []})


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=[1]) %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{{ 'a' * 99999999999 }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a'.ljust(99999999999) }}",
        "{{ 'a' | center(99999999999) }}",
    ],
)
def test_a_template_that_runs_away_is_named(source, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.2)
    with pytest.raises(UsageError, match=r"chat template (runs|builds)"):
        ours(tiny.byte_tokenizer(source)).encode_chat(MESSAGES)
