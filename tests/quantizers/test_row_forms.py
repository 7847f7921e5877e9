"""Rows as trainers and spreadsheets spell them. Each must equal the same row in OpenAI's form."""

import csv
import json

import numpy as np
import pandas
import pytest

from qnn_llama.cli.inputs import read_tools
from qnn_llama.data.documents import DataFile
from qnn_llama.errors import UsageError

FUNCTION = {"name": "dim", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
HALL, ATTIC = ({"name": "dim", "arguments": {"room": room}} for room in ("hall", "attic"))
ASKED, RESULT = {"role": "user", "content": "Hi"}, {"role": "tool", "content": "ok"}
ANSWER, SYSTEM = {"role": "assistant", "content": "Done"}, {"role": "system", "content": "Be brief"}


def calling(*calls, text=""):
    wrapped = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": text, "tool_calls": wrapped}


def shared(*turns):
    return [{"from": role, "value": v if isinstance(v, str) else json.dumps(v)} for role, v in turns]


def valued(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": v} for kind, v in parts], "loss_weight": 1.0}


AGENT = (ASKED | {"tools": TOOLS}, calling(HALL), RESULT, ANSWER)
FORMS = {
    "sharegpt": (
        {
            "conversations": shared(
                ("human", "Hi"), ("function_call", HALL), ("observation", "ok"), ("gpt", "Done")
            ),
            "tools": json.dumps([FUNCTION]),
        },
        AGENT,
    ),
    "parallel calls": (
        shared(("human", "Hi"), ("function_call", [HALL, ATTIC])),
        (ASKED, calling(HALL, ATTIC)),
    ),
    "a call after reasoning": (
        shared(("human", "Hi"), ("function_call", f"<think>\nHm\n</think>\n\n{json.dumps(HALL)}")),
        (ASKED, calling(HALL, text="<think>\nHm\n</think>")),
    ),
    "a tagged call": (
        shared(("human", "Hi"), ("function_call", f"Wait\n<tool_call>\n{json.dumps(HALL)}\n</tool_call>")),
        (ASKED, calling(HALL, text="Wait")),
    ),
    "ms-swift": (
        shared(
            ("user", "Hi"),
            ("assistant", "Wait"),
            ("tool_call", HALL),
            ("tool_call", ATTIC),
            ("tool_response", "ok"),
        ),
        (ASKED, calling(HALL, ATTIC, text="Wait"), RESULT),
    ),
    "parts with values": (
        {
            "messages": [
                valued("user", ("text", "Hi")),
                valued("assistant", ("reasoning", "Hm"), ("tool_call", json.dumps(HALL))),
            ]
        },
        (ASKED, calling(HALL) | {"reasoning_content": "Hm"}),
    ),
    "chosen_messages": (
        {"chosen_messages": [valued("user", ("text", "Hi")), ANSWER], "rejected_messages": [ASKED, RESULT]},
        (ASKED, ANSWER),
    ),
    "openai's preferences": (
        {
            "input": {"messages": [ASKED], "tools": TOOLS},
            "preferred_output": [ANSWER],
            "non_preferred_output": [],
        },
        (AGENT[0], ANSWER),
    ),
    "openai's functions": (
        {"messages": [ASKED, {"role": "assistant", "function_call": HALL}], "functions": [FUNCTION]},
        AGENT[:2],
    ),
    "anthropic": (
        {
            "messages": [
                ASKED,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "name": "dim", "input": {"room": "hall"}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "content": "ok"}]},
                ANSWER,
            ],
            "tools": [{"name": "dim", "input_schema": {"type": "object"}}],
        },
        AGENT,
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": "Be brief"}]},
            "contents": [
                {"role": "user", "parts": ["Hi"]},
                {"role": "model", "parts": [{"functionCall": {"name": "dim", "args": {"room": "hall"}}}]},
            ],
            "tools": [{"functionDeclarations": [FUNCTION]}],
        },
        (SYSTEM | {"tools": TOOLS}, ASKED, calling(HALL)),
    ),
    "messages as a string": ({"messages": json.dumps([ASKED, ANSWER], indent=1)}, (ASKED, ANSWER)),
    "messages as NumPy prints them": ({"messages": str(np.array([ASKED, ANSWER]))}, (ASKED, ANSWER)),
    "a system prompt twice": (
        {"system": "Be brief", "messages": [SYSTEM, ASKED, ANSWER]},
        (SYSTEM, ASKED, ANSWER),
    ),
}


def read(path, text):
    path.write_text(text)
    return list(DataFile(path))


@pytest.mark.parametrize(("row", "expected"), FORMS.values(), ids=FORMS)
def test_a_trainers_row_equals_openais(tmp_path, row, expected):
    assert read(tmp_path / "a.jsonl", f"{json.dumps(row)}\n" * 2) == [expected] * 2


def test_tools_and_calls_in_a_csv_file_from_pandas(tmp_path):
    table = pandas.DataFrame({"messages": [[ASKED, *AGENT[1:]]], "tools": [TOOLS]})
    assert read(tmp_path / "a.csv", table.to_csv()) == [AGENT]


@pytest.mark.parametrize("tool", [FUNCTION, {"type": "Function ", "function": FUNCTION, "note": "Mine"}])
def test_a_tools_file_is_read_as_a_rows_tools_are(tmp_path, tool):
    (tmp_path / "tools.json").write_text(json.dumps([tool]))
    assert read_tools(tmp_path / "tools.json") == TOOLS


def test_an_image_as_a_value_or_with_an_empty_text(tmp_path):
    parts = [{"type": "image_url", "value": "a.png"}, {"type": "image", "image": "a.png", "text": ""}]
    (tmp_path / "a.json").write_text(json.dumps([{"role": "user", "content": parts}]))
    ((message,),) = DataFile(tmp_path / "a.json", images=True)
    assert message["content"] == [{"type": "image", "image": str(tmp_path / "a.png")}] * 2


def test_an_answer_that_is_labelled_false_isnt_the_right_one(tmp_path):
    rows = [{"prompt": "Hi", "completion": text, "label": text == "Done"} for text in ("No", "Done")]
    (file := DataFile(tmp_path / "a.json")).path.write_text(
        json.dumps([*rows, {"text": "Hi", "label": False}])
    )
    assert list(file) == [(ASKED, ANSWER), (ASKED, ANSWER | {"content": "false"})]
    assert "labelled false" in file.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "from,text,label\nann,Hi,Done\nuser,Hi,Done\n",
        "role,question,answer\nnurse,Hi,Done\nuser,Hi,Done\n",
        "Tickets,March\ntext,label\nHi,Done\nHi,Done\n",
        "Tickets,March,\n,,\nn,question,label\n1,Hi,Done\n2,Hi,Done\n",
        "Input,Output\nquestion,answer\nHi,Done\nHi,Done\n",
        "```csv\ntext,label\nHi,Done\nHi,Done\n```\n",
        "Here it is:\n\n```\nquestion\tanswer\nHi\tDone\nHi\tDone\n```\nAnything else, today?\n",
        "| question | answer |\n|---|:---|\n| Hi | Done |\n| Hi | Done |\n",
        "chat_id,role,content\n1,user,Hi\n1,assistant,Done\n2,user,Hi\n2,assistant,Done\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path / "a.csv", text) == [(ASKED, ANSWER)] * 2


@pytest.mark.parametrize(
    "text", ["Tickets,March\ntext,stars\nHi,5\n", "from,text\nann,Hi\n", "```\ntext\nHi\n```"]
)
def test_a_table_of_texts(tmp_path, text):
    assert read(tmp_path / "a.csv", text) == ["Hi"]


@pytest.mark.parametrize("orient", ["records", "columns", "split"])
def test_a_json_table_with_a_column_named_from(tmp_path, orient):
    table = pandas.DataFrame({"from": ["ann", "user"], "text": "Hi", "label": "Done"})
    assert read(tmp_path / "a.json", table.to_json(orient=orient)) == [(ASKED, ANSWER)] * 2


@pytest.mark.parametrize("quotes", [False, True])
def test_quotation_marks_in_a_tsv_file(tmp_path, quotes):
    rows = [('"Hi" she said', "a"), ('"Open', "b"), ('Of 5"', '"c"'), *[("Code", "if a:\n\tb")] * quotes]
    style = {} if quotes else {"quoting": csv.QUOTE_NONE, "quotechar": None}
    with (tmp_path / "a.tsv").open("w") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n", **style).writerows([("text", "label"), *rows])
    assert [(asked["content"], answer["content"]) for asked, answer in DataFile(tmp_path / "a.tsv")] == rows


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.tsv", 'text\tlabel\nHi\ta\n"Open\tb\nMore\tc\nOf 5"\td\n', "line 3 .* line 5"),
        ("a.tsv", 'text\tlabel\nHi\t"Open\nMore\tOf 5"\n', "line 2 .* line 3"),
        ("a.tsv", 'text\tlabel\n"Open\ta\nMore\tb\n', "line 2 .* quotation mark"),
        ("a.json", json.dumps(shared(("human", "Hi"), ("function_call", "dim(hall)"))), "isn't a tool call"),
        ("a.json", json.dumps({"messages": '[{"role": "user", "cont'}), "isn't a list of messages"),
        ("a.json", '```json\n{"text": "Hi"}\n```', "line 1, at '```json'"),
    ],
)
def test_what_is_ambiguous_or_broken_says_where(tmp_path, name, text, words):
    with pytest.raises(UsageError, match=words):
        read(tmp_path / name, text)
