"""eval --task. The right answers are those that transformers and PEFT generate."""

import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.cli import main
from qnn_llama.data.documents import DataFile
from qnn_llama.data.sequences import encode_document
from qnn_llama.evaluation.quality import task
from qnn_llama.evaluation.quality.matching import find_match, paired_interval, same_answer
from qnn_llama.evaluation.quality.task_rows import Question, read_questions
from qnn_llama.text.tokenizer import Tokenizer
from support import tiny
from support.adapters import save_lora

NEW_TOKENS = 2
PROMPTS = [f"<b>Ticket {n * 37}" for n in range(16)]


def greedy(model, prompt):
    tokenizer = tiny.byte_tokenizer()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    ids = torch.tensor([ids["input_ids"]])
    new = model.generate(
        input_ids=ids, max_new_tokens=NEW_TOKENS, do_sample=False, suppress_tokens=range(259, 288)
    )
    return (
        tokenizer.decode(new[0, ids.shape[1] :]).replace("<|im_start|>", "").replace("<|im_end|>", "").strip()
    )


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture(scope="module")
def tuned(reference, checkpoint, tmp_path_factory):
    """A 4-bit bundle with an adapter, and the adapter's task, of which the last four rows can't be got right."""
    folder = tmp_path_factory.mktemp("task")
    model = save_lora(folder / "lora", reference, checkpoint, strength=0.1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qnn_llama.pipeline.exporter.host_problem", lambda: "compiling is left out")
        patch.setattr("qnn_llama.pipeline.origins.built_in_calibration", lambda: PROMPTS * 10)
        sizes = {"context": 64, "prefill": 16, "adapter": {"mine": folder / "lora"}}
        bundle = qnn_llama.export(
            checkpoint, soc="SM8650", ptq="16a4w_block", output=folder / "bundle", **sizes
        )
    answers = [greedy(model, prompt) for prompt in PROMPTS]
    pairs = zip(PROMPTS, answers[:-4] + ["never"] * 4, strict=True)
    rows = write_rows(folder / "test.jsonl", [{"prompt": q, "completion": a} for q, a in pairs])
    return SimpleNamespace(bundle=bundle, rows=rows, answers=answers, lora=folder / "lora")


@pytest.fixture
def evaluate(tuned, capsys):
    def run(*options):
        with pytest.raises(SystemExit) as ended:
            main(["eval", *map(str, (tuned.bundle, *options))])
        return ended.value.code, *capsys.readouterr()

    return run


def test_scores_changed_rows_and_the_exit_code(tuned, evaluate, tmp_path):
    with qnn_llama.load(tuned.bundle) as model:
        settings = {"max_new_tokens": NEW_TOKENS, "skip_special_tokens": False}
        replies = (model.session(adapter="mine").chat(prompt, **settings) for prompt in PROMPTS)
        ours = [reply.text.strip() for reply in replies]
    changed = {row for row, pair in enumerate(zip(ours, tuned.answers, strict=True), 1) if pair[0] != pair[1]}
    score = (12 - len(changed - {13, 14, 15, 16})) / 16
    assert changed and score
    options = ("--task", tuned.rows, "--adapter", "mine", "--max-new-tokens", NEW_TOKENS)
    code, printed, _ = evaluate(*options, "--json", "--min-score", score, "--report", tmp_path / "page.html")
    result = json.loads(printed)
    assert (code, result["count"], result["float_score"], result["score"]) == (0, 16, 0.75, score)
    assert result["interval"][0] < result["difference"] == score - 0.75 < result["interval"][1]
    assert {row["row"]: row["answer"] for row in result["changed"]} == {row: ours[row - 1] for row in changed}
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;Ticket 259" in page and "75.0%" in page and str(tmp_path.parent) not in page
    code, printed, notes = evaluate(*options, "--min-score", score + 0.01)
    assert code == 1 and "below --min-score" in notes
    assert (
        "12 of 16 right" in printed
        and f"Row {min(changed)}" in printed
        and printed.replace("\n", "").isprintable()
    )


def test_without_the_adapter_both_sides_are_the_base_model(tuned, reference):
    result = qnn_llama.evaluate_task(tuned.bundle, tuned.rows, rows=2, max_new_tokens=NEW_TOKENS)
    assert [row.float_answer for row in result.rows] == [greedy(reference, q) for q in PROMPTS[:2]]
    assert result.float_score == 0


def test_a_checkpoint_is_scored_with_no_export(tuned, capsys):
    options = ["--task", str(tuned.rows), "--max-new-tokens", str(NEW_TOKENS)]
    for more in (["--json"], []):
        with pytest.raises(SystemExit):
            main(["eval", str(tuned.lora), *options, *more])
    result, printed = capsys.readouterr().out.split("Row ", 1)
    result = json.loads(result)
    assert (result["engine"], result["score"], result["changed"]) == ("float", 0.75, [])
    assert {row["row"]: row["answer"] for row in result["wrong"]} == dict(enumerate(tuned.answers[-4:], 13))
    assert printed.startswith("13") and "12 of 16 right" in printed


def test_free_answers_get_room_and_any_right_answer_counts(checkpoint, tmp_path):
    rows = write_rows(tmp_path / "a.jsonl", [{"question": "Say", "answers": ["x", "Paris"]}])

    def score(match):
        return qnn_llama.evaluate_task(
            checkpoint, rows, match=match, context=256, regex="a{150} paris!"
        ).score

    assert [score(each) for each in ("contains", "regex", "exact")] == [1, 0, 0]
    assert score(lambda answer, expected: answer.endswith("!") and expected == "Paris") == 1


@pytest.mark.parametrize(
    ("match", "answer", "expected", "right"),
    [
        ("contains", "It is in  NEW\nYork.", "new york", True),
        ("contains", "I don't know", "no", False),
        ("contains", "It takes 4.", "4", True),
        ("contains", "Rooms 3-4, or A-4", "4", True),
        *(
            ("contains", f"It is {number}", "4", False)
            for number in ("42", "4.5", "0.4", "-4", "1,4", ".4", "-$4", "\u20134", "1/4", "\u00bc", "10:4")
        ),
        ("contains", "It is...4", "4", True),
        ("contains", "3-4", "-4", False),
        ("contains", "रामायण", "राम", False),
        ("contains", "Use C++.", "c++", True),
        ("contains", "首都是北京市", "北京", True),
        ("contains", "共有4个", "4", True),
        ("contains", "**Cafe\u0301**", "caf\u00e9", True),
        ("regex", "at 9 pm", r"(?i)\b(9 ?PM|21:00)", True),
        ("regex", "at 19 pm", r"(?i)\b(9 ?PM|21:00)", False),
        ("fields", 'So:\n```json\n{"a": {"b": 1.0, "c": 2}, "d": 3}\n```', '{"a": {"b": 1}}', True),
        ("fields", '{"a": "```json {}```"}', '{"a": "```json {}```"}', True),
        ("fields", '{"a": true}', '{"a": 1}', False),
        ("fields", '{"b": 1}', '{"a": null}', False),
        ("fields", '{"a": [1, 2]}', '{"a": [1]}', False),
        ("fields", "no JSON", '{"a": 1}', False),
    ],
)
def test_free_answers_match_by_their_rule(match, answer, expected, right):
    assert find_match(match)(answer, expected) == right


@pytest.mark.parametrize(
    "given",
    [
        {"answers": ["So.", "It's so.", "So."]},
        {"answers": {"text": ["So.", "It's so."], "answer_start": [0, 9]}},
        {"answers": [{"text": "So.", "answer_start": 0}, {"text": "It's so.", "answer_start": 9}]},
        {"answers": json.dumps(["So.", "It's so."])},
        {"answers": str(["So.", "It's so."])},
        {"answers": str(np.array(["So.", "It's so."]))},
    ],
)
def test_a_row_may_have_several_right_answers(questions, given):
    assert questions({"question": "Why?"} | given) == [Question(1, CHAT[:1], "So.", also_right=("It's so.",))]


@pytest.mark.parametrize(
    "given", [{"answer": "1", "answers": ["0", "1"]}, {"label": 1, "answers": ["a", "b"]}, {"answers": "1"}]
)
def test_the_choices_of_a_quiz_are_not_right_answers(questions, given):
    assert questions({"question": "Why?"} | given) == [Question(1, CHAT[:1], "1")]


def test_an_answer_too_long_to_match_is_not_finished(bundle, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Say no", "completion": "no"}])
    (row,) = qnn_llama.evaluate_task(bundle, rows, "float", regex="a{200}").rows
    assert row.answer.endswith("a…") and len(row.answer) < 100 and not row.right


def test_kl_with_an_adapter_is_to_the_adapted_float_model(tuned, tmp_path):
    options = {"text": tuned.rows, "windows": 2, "adapter": "mine"}
    assert qnn_llama.evaluate(tuned.bundle, "float", **options).kl < 1e-6
    adapted = qnn_llama.evaluate(tuned.bundle, **options, report=tmp_path / "page.html")
    base = qnn_llama.evaluate(tuned.bundle, **options | {"adapter": None})
    assert adapted.kl < 3 * base.kl and adapted.float_perplexity != base.float_perplexity
    page = (tmp_path / "page.html").read_text()
    assert f"{adapted.kl:.4f}" in page and "Ticket 37" in page


@pytest.mark.htp
def test_verify_tries_the_graphs_with_an_adapter_and_checks_its_file(tuned, tmp_path):
    verified = qnn_llama.verify(tuned.bundle)
    assert verified.passed and "adapter mine" in verified.checks[-1].detail
    file = shutil.copytree(tuned.bundle, tmp_path / "copy") / "adapters" / "mine.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"junk")
    assert "mine.safetensors" in qnn_llama.verify(tmp_path / "copy", "float").first_failure.detail


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--min-score 0.9", "needs --task"),
        ("--task ROWS --min-score 95", "0 to 1"),
        ("--task ROWS --min-score nan", "0 to 1"),
        ("--task ROWS --windows 2", "--windows is for KL"),
        ("--task ROWS --match near", "Choose from exact"),
        ("--task ROWS --match fields", "Row 1: "),
        ("--task ROWS --context 32", "context is fixed"),
        ("--match regex", "needs --task"),
        ("--task ROWS --rows 0", "1 or more"),
        ("--task ROWS --adapter other", "Choose from mine"),
        ("--task ROWS --adapter mine --checkpoint BASE", "PEFT folder"),
        ("--task ROWS --report ROWS", "isn't a qnn-llama report"),
        (f"--task ROWS --system {'x' * 64}", "Row 1: The prompt comes to"),
    ],
)
def test_mistakes_are_refused_before_any_answer(tuned, checkpoint, evaluate, options, words):
    files = {"ROWS": tuned.rows, "BASE": checkpoint}
    code, printed, notes = evaluate(*(files.get(word, word) for word in options.split()))
    assert (code, printed) == (1, "") and words in notes and "Answering" not in notes


CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
OPENED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def questions(checkpoint, tmp_path):
    def read(row, system=None, **settings):
        tokenizer = Tokenizer(replace(open_checkpoint(checkpoint).tokenizer, **settings))
        return read_questions(DataFile(write_rows(tmp_path / "rows.jsonl", [row])), tokenizer, None, system)

    return read


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"messages": [*CHAT, *CHAT, CHAT[0]]}, [*CHAT, CHAT[0]], "So."),
        ({"question": "Why?", "answer": "<think>Hm.</think>\n\nSo.\n"}, CHAT[:1], "So."),
        ({"input": "Why?", "output": {"é": [1]}}, CHAT[:1], '{"é": [1]}'),
        ({"input": "Why?", "output": []}, CHAT[:1], "[]"),
        (
            {"input": "Why?", "output": "<|endoftext|>"},
            CHAT[:1],
            "<|endoftext|>",
        ),  # special, but ends no turn
        ({"text": "Why?", "label": 0}, CHAT[:1], "0"),
        ({"text": f"{OPENED}So.<|im_end|>\n"}, OPENED, "So."),
        ({"prompt": OPENED, "completion": "So.<|im_end|>"}, OPENED, "So."),
    ],
)
def test_rows_in_each_form(questions, row, prompt, expected):
    assert questions(row) == [Question(1, prompt, expected)]


def test_a_rows_template_arguments_reach_the_template(tmp_path):
    template = "{{ 'Hm' * 40 if ponder }}" + tiny.CHATML
    tokenizer = Tokenizer(open_checkpoint(tiny.save_checkpoint(tmp_path, chat_template=template)).tokenizer)
    file = DataFile(
        write_rows(tmp_path / "a.jsonl", [{"messages": CHAT, "chat_template_kwargs": {"ponder": True}}])
    )
    expected = tiny.byte_tokenizer(template).apply_chat_template(CHAT, ponder=True)["input_ids"]
    assert [encode_document(tokenizer, row) for row in file] == [expected]
    (question,), given = read_questions(file, tokenizer, None, None), []
    with qnn_llama.load(tmp_path, "float", context=256) as model:
        for arguments in ({}, {"ponder": False}):
            options = {"max_new_tokens": 1, "template_args": arguments}
            given.append(task._reply(model.session(), question, options, tokenizer).stats.prompt_tokens)
    assert given[0] - given[1] == 80


def test_a_model_without_a_template_continues_the_prompt(questions):
    assert questions({"messages": CHAT}, chat_template=None) == [Question(1, "Why?", "So.")]


@pytest.mark.parametrize(
    "row",
    [
        {"text": "Why?"},
        {"messages": CHAT[:1]},
        {"prompt": "", "completion": "So."},
        {"question": None, "answers": ["So."]},
    ],
)
def test_a_row_without_a_request_or_an_answer_is_refused(questions, row):
    with pytest.raises(qnn_llama.UsageError, match=r"Row 1 .* both a request and its answer"):
        questions(row)


def test_tool_calls_are_compared_by_name_and_arguments(questions):
    tools = [{"type": "function", "function": {"name": "dim"}}]
    call = {"id": "1", "function": {"name": "dim", "arguments": '{"room": "hall", "level": 5}'}}
    (question,) = questions(
        {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [call]}], "tools": tools}
    )
    assert (question.prompt, question.tools) == (CHAT[:1], tools)
    for arguments, right in (('{"level":5,"room":"hall"}', True), ('{"level":6,"room":"hall"}', False)):
        reply = SimpleNamespace(tool_calls=[{"id": "2", "function": {"name": "dim", "arguments": arguments}}])
        assert same_answer(question.expected, task._answer(reply, question, None)) == right


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ('{"a": 1, "b": ["é"]}', '{"b":["\\u00e9"],\n"a":1.0}', True),
        ('{"a": true}', '{"a": 1}', False),
        ('{"a": "1"}', '{"a": 1}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1}', '```json\n{"a": 1}\n```', False),
        ("0.10000000000000000001", "0.1", False),
        ("Yes", "yes", False),
        ("Caf\u00e9", "Cafe\u0301", True),
        ("[" * 5000, "[]", False),
    ],
    ids=range(9),
)
def test_answers_match_as_text_or_as_json(one, other, same):
    assert same_answer(one, other) == same


@pytest.mark.parametrize("count", [10, 30, 100])
@pytest.mark.parametrize(("up", "down"), [(0.001, 0.02), (0.001, 0.1), (0.05, 0.05), (0.1, 0.3)])
def test_the_interval_holds_the_true_difference_about_95_times_in_100(count, up, down):
    covered = 0
    for gained in range(count + 1):
        for lost in range(count + 1 - gained):
            low, high = paired_interval(gained, lost, count)
            ways = math.comb(count, gained) * math.comb(count - gained, lost)
            chance = ways * up**gained * down**lost * (1 - up - down) ** (count - gained - lost)
            covered += chance * (low <= up - down <= high)
    assert covered > 0.93
    assert count < 100 or down < 0.05 or covered < 0.98
