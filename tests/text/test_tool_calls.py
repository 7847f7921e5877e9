import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.text.conventions import CALL_FORMATS
from qnn_llama.text.spec import CallFormat
from qnn_llama.text.tool_calls import before_any_call, split_calls

TOOLS = {"find": None}
CALL = '{"name": "find", "arguments": {"text": "</tool_call> é"}}'


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (f"<|tool_call|>[{CALL}]<|/tool_call|>", "", 1),
        (f"<think>{{hm}}</think> Sure:\n```json\n{CALL}\n```", "<think>{hm}</think> Sure:", 1),
    ],
)
def test_each_familys_wrapping_is_understood(text, content, count):
    rest, calls = split_calls(text, TOOLS, CallFormat())
    assert rest == content
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [
        {"text": "</tool_call> é"}
    ] * count
    assert all(content.startswith(before_any_call(text[:end])) for end in range(len(text)))


@pytest.mark.parametrize(
    "text", ["No. ", "[] {} [1]", CALL[:-1], CALL.replace("find", "lose"), '{"name": "find"}']
)
def test_other_text_stays_content(text):
    assert split_calls(text, TOOLS, CallFormat()) == (text, [])


PARTS = [CALL, "find", "call:", "<function=find>", "</function>", "[]", "null", "a=", "a:", *"[]{}()'\",1 "]


@given(form=st.sampled_from([*CALL_FORMATS.values(), CallFormat("python")]), data=st.data())
def test_no_text_breaks_a_reader(form, data):
    text = "".join(data.draw(st.lists(st.sampled_from([form.opening, form.closing, form.quote, *PARTS]))))
    content, calls = split_calls(text, TOOLS, form)
    assert content.startswith(before_any_call(text))
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)


def test_a_python_call_need_not_be_valid_python():
    text = "[get-time(from='a,)\nb', at=[(1, -2.5), null],)]"
    _, (call,) = split_calls(text, {"get-time": None}, CallFormat("python"))
    assert json.loads(call["function"]["arguments"]) == {"from": "a,)\nb", "at": [[1, -2.5], None]}


def test_a_python_call_is_never_run():
    text = "[find(a=__import__('sys').exit())]"
    assert split_calls(text, TOOLS, CallFormat("python")) == (text, [])
