import io
import json
import os
import re
import tracemalloc
from functools import partial

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.data import documents, json_values
from qnn_llama.data.documents import DataFile, read_documents
from qnn_llama.errors import UsageError

CHAT = ({"role": "user", "content": "Café?\n\nNow"}, {"role": "assistant", "content": "Oui\u2028."})
ASKED, ANSWER = (message["content"] for message in CHAT)
PARTS = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": ASKED}]
RECORDS = [
    ({"messages": CHAT, "id": 3}, CHAT),
    (CHAT, CHAT),
    ({"messages": [{"role": "User", "content": PARTS}, CHAT[1]]}, CHAT),
    ({"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]}, CHAT),
    ({"instruction": "Café?", "input": "Now", "output": ANSWER}, CHAT),
    ({"instruction": ASKED, "input": "", "output": ANSWER, "text": "### Instruction"}, CHAT),
    ({"prompt": ASKED, "completion": ANSWER}, CHAT),
    ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
    ({"system": "Hm", "question": ASKED, "answer": ANSWER}, ({"role": "system", "content": "Hm"}, *CHAT)),
    ({"text": ASKED, "url": None}, ASKED),
    (ASKED, ASKED),
]
SAVERS = {
    "lines": lambda record: f"{json.dumps(record, ensure_ascii=False)}\n\n{json.dumps(record)}",
    "list": lambda record: json.dumps([record, record], indent=2),
    "wrapped": lambda record: json.dumps({"data": [record, record]}),
    "joined": lambda record: f"{json.dumps(record, indent=1)}\n\ufeff{json.dumps(record)}\n",
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize(("record", "expected"), RECORDS)
def test_records_as_people_save_them(tmp_path, record, expected, save):
    for name, encoding, newline in (("a.jsonl", "utf-8", "\n"), ("b.txt", "utf-8-sig", "\r\n")):
        (tmp_path / name).write_text(save(record), encoding=encoding, newline=newline)
        assert read_documents(tmp_path / name) == [expected, expected]


def test_records_with_null_for_their_text_are_skipped(tmp_path):
    rows = [
        {"text": None, "messages": None},
        {"text": None, "messages": CHAT},
        {"text": "a", "messages": None},
    ]
    (tmp_path / "table.json").write_text(json.dumps(rows))
    assert read_documents(tmp_path / "table.json") == [CHAT, "a"]


@pytest.mark.parametrize("rows", [1, 50])
def test_what_python_and_scrapers_write_beyond_the_standard(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(json_values, "_HELD_CHARACTERS", 256)
    row = '{"text": "a\tb \\ude00", "score": NaN, "id": 18446744073709551615}'
    (tmp_path / "rows.json").write_text(f"[{', '.join([row] * rows)}]")
    assert read_documents(tmp_path / "rows.json") == ["a\tb ?"] * rows


def test_one_message_a_line_with_a_tool_call(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "now"}]}
    (tmp_path / "log.jsonl").write_text(f"{json.dumps(CHAT[0])}\n{json.dumps(call)}\n")
    calls = [{"type": "function", "function": {"name": "now", "arguments": {}}}]
    expected = (CHAT[0], {"role": "assistant", "content": "", "tool_calls": calls})
    assert read_documents(tmp_path / "log.jsonl") == [expected]


PAIRS = [(ASKED, ANSWER), ('Say "1, 2"; go', "1, 2"), ("Third?", "3")]
CHATS = [({"role": "user", "content": q}, {"role": "assistant", "content": a}) for q, a in PAIRS]


@pytest.mark.parametrize(
    "save",
    [
        *(
            partial(pandas.DataFrame.to_json, orient=orient)
            for orient in ("columns", "records", "index", "split", "table")
        ),
        partial(pandas.DataFrame.to_json, orient="records", lines=True),
        pandas.DataFrame.to_csv,
        partial(pandas.DataFrame.to_csv, index=False, sep=";", lineterminator="\r\n", encoding="utf-8-sig"),
        partial(pandas.DataFrame.to_csv, index=False, sep="\t", encoding="utf-16"),
    ],
    ids=lambda save: str(getattr(save, "keywords", "csv")),
)
@pytest.mark.parametrize(
    "table",
    [
        pandas.DataFrame(PAIRS, columns=["Question", "Solution"], index=[7, 3, 5]),
        pandas.DataFrame({"messages": map(list, CHATS)}),
    ],
    ids=["pairs", "messages"],
)
def test_tables_as_pandas_writes_them(tmp_path, table, save):
    file = DataFile(tmp_path / ("rows.csv" if "csv" in repr(save) else "rows.json"))
    save(table, file.path)
    assert list(file) == CHATS and not file.notes


@pytest.mark.parametrize(
    ("record", "unused"),
    [
        ({"prompt": ASKED, "chosen": ANSWER, "rejected": "No."}, "rejected"),
        ({"chosen": CHAT, "rejected": [CHAT[0], {"role": "assistant", "content": "No."}]}, "rejected"),
        ({"prompt": ASKED, "chosen": CHAT, "rejected": "No.", "score": 3}, "rejected"),
        ({"conversations": CHAT[:1], "chosen": {"from": "gpt", "value": ANSWER}, "why": "Hm"}, "why"),
        ({"question": ASKED, "answer": ANSWER, "solution": "Think."}, "solution"),
        ({"messages": [CHAT[0], CHAT[1] | {"mood": "Hm"}]}, "mood"),
        ({"prompt": {"0": ASKED}, "output": {"0": ANSWER}, "note": "Mine"}, "note"),
        ({"train": [{"messages": CHAT}], "test": [{"text": "More"}]}, "test"),
    ],
)
def test_text_that_isnt_used_is_named(tmp_path, record, unused):
    (file := DataFile(tmp_path / "rows.json")).path.write_text(json.dumps(record))
    assert list(file) == [CHAT]
    assert file.notes == [f"In rows.json, this isn't used: {unused}."]


@pytest.mark.parametrize("text", [json.dumps({"text": "Café"}), "Café"])
def test_a_file_from_powershell_and_a_pipe(tmp_path, text):
    (tmp_path / "out").write_text(text, encoding="utf-16", newline="\r\n")
    assert read_documents(tmp_path / "out") == ["Café"]
    reading, writing = os.pipe()
    with open(reading), open(writing, "w", encoding="utf-8") as pipe:  # noqa: PTH123
        pipe.write(text)
        pipe.close()
        assert read_documents(f"/dev/fd/{reading}") == ["Café"]


def big_table(rows):
    return pandas.DataFrame({"prompt": [f"{n} {'word ' * 200}" for n in range(rows)], "completion": "Yes"})


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl", partial(pandas.DataFrame.to_json, orient="records", lines=True)),
        *(
            (f"{o}.json", partial(pandas.DataFrame.to_json, orient=o))
            for o in ("records", "columns", "split")
        ),
        ("a.csv", pandas.DataFrame.to_csv),
        ("a.txt", lambda table, path: path.write_text("\n".join(table.prompt))),
    ],
)
def test_a_large_file_takes_memory_only_for_its_sample(tmp_path, monkeypatch, name, save):
    monkeypatch.setattr(documents, "_SAMPLE_CHARACTERS", 1 << 16)
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 1 << 14)
    monkeypatch.setattr(json_values, "_HELD_CHARACTERS", 1 << 16)
    save(big_table(3000), tmp_path / name)
    tracemalloc.start()
    sample = documents.sample_documents([DataFile(tmp_path / name)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 3
    rows = list(map(int, re.findall(r"(\d+) word", repr(sample))))
    assert min(rows) < 300 and max(rows) > 2700


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-999, 999) | st.text('a,]}"\\\né', max_size=30),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=12,
)


@given(values=st.lists(JSON, max_size=4), indent=st.sampled_from([None, 1]))
def test_json_read_in_small_parts_equals_the_librarys(values, indent):
    text = "\n".join(json.dumps(value, indent=indent) for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_HELD_CHARACTERS", 16)
        assert [value for _, value, _ in json_values.json_values(lambda: io.StringIO(text))] == values


@pytest.mark.parametrize("text", ["One.\n\nTwo.", '"Quoted," she said.', "[1] A note", "{ int x; }", "1984"])
def test_plain_text_is_one_document(tmp_path, text):
    (tmp_path / "notes.md").write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert read_documents(tmp_path / "notes.md") == [text]


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("a.txt", b" \r\n", "no text"),
        ("a.json", b"[]", "no text"),
        ("a.jsonl", b'{"text": ""}\n{"messages": []}', "no text"),
        ("a.txt", "Café".encode("cp1252"), "UTF-8"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\x00text", "UTF-8"),
        ("a.csv", b"ticket,resolution\nBroken,Refund", "'ticket', 'resolution'"),
        ("a.csv", b"ticket,kind\nRefund,answer\nWhy?,query", "'ticket', 'kind'"),
        ("a.json", b'{"prompt": {"0": "a", "1": "b"}, "output": {"1": "c"}}', "differ in length"),
        ("a.csv", b"question,gold\nWhy?,Because", "'question', 'gold'.*answer"),
        ("a.csv", b"prompt,completion\nWell, why?,Because", "line 2.*quotes"),
        ("a.csv", b'prompt,completion\n"Why?,Because\nHow?,So', "line 2.*quotes"),
        ("a.csv", b"prompt,completion,prompt\na,b,c", "two columns"),
        ("a.json", b'[["Why?", "Because"], ["How?", "So"]]', "no column names"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "line 2"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3.*body"),
        ("a.json", b'[{"role": "narrator", "content": "a"}]', "narrator"),
        ("a.json", b'[{"role": "user", "body": "a"}]', "needs content"),
        ("a.json", b"[1, 2]", "neither text"),
        pytest.param("a.json", b"[" * 200_000, "nested", id="deep"),
    ],
)
def test_bad_files_say_why(tmp_path, name, data, advice):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=f"{name}.*{advice}"):
        read_documents(tmp_path / name)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(UsageError, match="Check the path"):
        read_documents(tmp_path / "big.txt")
    (tmp_path / "big.txt").touch()
    os.truncate(tmp_path / "big.txt", documents.MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="256 MiB"):
        read_documents(tmp_path / "big.txt")


KEYS = st.sampled_from(
    "messages role from content text prompt output system data columns tools tool_calls name chosen history".split()  # noqa: SIM905
)
LEAVES = st.sampled_from([None, 1, True, "", "user", "a\ud83d"])


@given(value=st.recursive(LEAVES, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v), max_leaves=8))
def test_any_json_gives_encodable_documents_or_a_clear_error(tmp_path_factory, value):
    file = tmp_path_factory.getbasetemp() / "any.json"
    file.write_text(json.dumps(value))
    try:
        found = read_documents(file)
    except UsageError as error:
        assert "any.json" in str(error)
    else:
        assert found and json.dumps(found, ensure_ascii=False).encode()


def test_held_out_text_shares_no_passage_with_calibration():
    def passages(collection):
        texts = (d if isinstance(d, str) else " ".join(m["content"] for m in d) for d in collection)
        return {text[start : start + 40] for text in texts for start in range(len(text) - 40)}

    calibration, held_out = documents.built_in_calibration(), documents.held_out()
    more = documents.built_in_paragraphs() + documents.built_in_articles()
    assert not passages(calibration + more) & passages(held_out)
    for collection in (calibration, held_out):
        assert 1 / 3 <= sum(isinstance(document, str) for document in collection) / len(collection) <= 0.6
