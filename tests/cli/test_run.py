import io
import json
import signal

import pytest

import qnn_llama
from qnn_llama.cli import main
from support.spy import END, spied
from support.templates import MAY_THINK, model_with, say


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def model(checkpoint):
    return spied(checkpoint)


@pytest.fixture
def run(checkpoint, monkeypatch, capsys):
    def run(*arguments, piped=b"", typed=None):
        monkeypatch.setattr("sys.stdin", Terminal(typed) if typed else io.TextIOWrapper(io.BytesIO(piped)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["run", str(checkpoint), "--engine", "float", "--context", "256", *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def loads(monkeypatch):
    """Makes the command use a model that the test holds."""
    return lambda model: monkeypatch.setattr(qnn_llama, "load", lambda *_, **__: model, raising=False)


def test_the_reply_goes_to_stdout_and_notes_to_stderr(run, model):
    expected = model.session("S").chat("Hi", max_new_tokens=9)
    code, out, err = run("Hi", "--system", "S", "--max-new-tokens", 9, "--kv-updater", "shift_pointer")
    assert (code, out) == (0, expected.text + "\n")
    assert "float" in err
    assert "token limit" in err


def test_json_raw_and_no_speculate(run, model):
    expected = model.session().complete("<|im_start|>Hi", max_new_tokens=9)
    reply = json.loads(run("<|im_start|>Hi", "--raw", "--json", "--no-speculate", "--max-new-tokens", 9)[1])
    assert (reply["text"], reply["tokens"]) == (expected.text, expected.tokens)
    assert (reply["engine"], reply["finish_reason"]) == ("float", "length")
    assert [reply["stats"][name] for name in ("prompt_tokens", "prefill_calls", "decode_calls")] == [3, 1, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_piped_prompt_saved_on_windows_equals_the_argument(run, encoding):
    options = "--max-new-tokens", 9
    assert run(*options, piped="é\r\nb\r\n \r\n".encode(encoding))[1] == run("é\nb", *options)[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ['{"enum": ["yes"]}', '{"name": "a", "schema": {"enum": ["yes"]}}'])
def test_a_schema_file(run, tmp_path, text, encoding):
    (tmp_path / "schema.json").write_text(text, encoding=encoding)
    assert run("Hi", "--schema", tmp_path / "schema.json")[1] == '"yes"\n'


def test_a_session_file_carries_the_chat_to_the_next_run(run, model, tmp_path):
    session = model.session()
    for message in ("one", "two"):
        out = run(message, "--session", tmp_path / "chat", "--max-new-tokens", 5)[1]
        assert out == session.chat(message, max_new_tokens=5).text + "\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        (["a" * 300], b"", "319 tokens"),
        (["Hi", "--top-p", "7"], b"", "top_p"),
        (["Hi", "--raw", "--system", "S"], b"", "--raw"),
        (["Hi", "--schema", __file__], b"", "isn't valid JSON"),
        (["Hi", "--template-arg", "a"], b"", "KEY=VALUE"),
        (["Hi", "--logprobs", "1"], b"", "--json"),
        (["Hi", "--adapter", "a"], b"", "adapter"),
        (["Hi", "--session", "~chat.bin"], b"", "home"),
        ([], b" \n", "empty"),
        ([], "Hi".encode("utf-16-le"), "UTF-8"),
        ([], "é".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_mistake_prints_its_cause(run, arguments, piped, cause):
    code, out, err = run(*arguments, piped=piped)
    assert (code, out) == (1, "")
    assert cause in err


def test_an_interactive_chat(run, model, tmp_path):
    lines = ["one\\", "1", "x" * 300, "wrong", "/undo", f"/save {tmp_path}/a b", "/reset", "/nonsense"]
    lines += [f"/load {tmp_path}/a b", "//two", "/retry", "y" * 200, "/quit", "unread"]
    code, out, err = run("--json", "--max-new-tokens", 4, typed="\n".join(lines))
    replies, session = [json.loads(line) for line in out.splitlines()], model.session()
    first, second = (session.chat(message, max_new_tokens=4).tokens for message in ("one\n1", "/two"))
    assert (code, len(replies)) == (0, 5)
    assert [replies[index]["tokens"] for index in (0, 2, 3)] == [first, second, second]
    assert all(note in err for note in ("319 tokens", "The commands are", "were dropped"))


def test_ctrl_c_ends_the_reply_and_not_the_chat(run, model, loads):
    loads(model)
    model.engine.say([*model.tokenizer.encode("abcdefgh"), END])
    model.engine.before_step = lambda: len(model.engine.steps) == 2 and signal.raise_signal(signal.SIGINT)
    code, out, _ = run("--json", "--no-speculate", typed="Hi\nGo on\n")
    first, second = map(json.loads, out.splitlines())
    assert (code, first["text"], first["finish_reason"], second["finish_reason"]) == (
        0,
        "abc",
        "cancelled",
        "stop",
    )


def test_reasoning_goes_to_stderr_and_template_arguments_to_the_template(run, checkpoint, loads):
    loads(model := model_with(checkpoint, MAY_THINK))
    say(model, "<think>hm</think>yes")
    _, out, err = run("Hi", "--choice", "yes", "--choice", "no")
    assert (out, err[:4]) == ("yes\n", "hm\n\n")
    loads(model := model_with(checkpoint, MAY_THINK))
    run("Hi", "--template-arg", "enable_thinking=False", "--max-new-tokens", 1)
    assert model.tokenizer.decode(t for step in model.engine.steps for t in step.tokens).endswith(
        "</think>\n\n"
    )


@pytest.mark.parametrize(
    ("is_terminal", "shown"), [(True, "a␛[2J␇␍\ufffd\tb\n"), (False, "a\x1b[2J\a\r\x9b\tb\n")]
)
def test_control_characters_are_harmless_on_a_terminal_and_exact_in_a_pipe(
    run, model, loads, monkeypatch, is_terminal, shown
):
    loads(model)
    say(model, "a\x1b[2J\a\r\x9b\tb")
    monkeypatch.setattr("sys.stdout", stdout := Terminal() if is_terminal else io.StringIO())
    run("Hi")
    assert stdout.getvalue() == shown


def test_commands_that_change_the_settings(run, checkpoint, loads, tmp_path):
    loads(model_with(checkpoint, MAY_THINK))
    (tmp_path / "a schema").write_text('{"const": 7}')
    lines = [
        "/set max-new-tokens 3",
        "/set enable_thinking=false",
        "one",
        "/system Be brief.",
        "/set top_p 7",
    ]
    lines += ["/save ~chat.bin", "/adapter none", "/set temperature 2", "/set seed 1", "two"]
    lines += [f"/schema '{tmp_path}/a schema'", "three", "/schema", "/set regex 12", "four"]
    _, out, err = run("--json", typed="\n".join(lines))
    session = model_with(checkpoint, MAY_THINK).session(template_args={"enable_thinking": False})
    first = session.chat("one", max_new_tokens=3)
    session.messages = [{"role": "system", "content": "Be brief."}, *session.messages]
    second = session.chat("two", max_new_tokens=3, temperature=2, seed=1)
    assert [json.loads(line)["text"] for line in out.splitlines()] == [first.text, second.text, "7", "12"]
    assert err.count("error: ") == 3


def test_loading_another_conversation_leaves_that_of_the_session_file(run, model, tmp_path):
    for name in ("work", "other"):
        run(name, "--session", tmp_path / name, "--max-new-tokens", 2)
    before = [(tmp_path / name).read_bytes() for name in ("work", "other")]
    run("--session", tmp_path / "work", "--max-new-tokens", 2, typed=f"/load {tmp_path}/other\nMore\n")
    assert [(tmp_path / name).read_bytes() for name in ("work", "other")] == before
