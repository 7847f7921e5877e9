"""The whole runtime, through ONNX Runtime on Qualcomm's emulator, against the htp engine."""

import json
import signal
import subprocess
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest

import qnn_llama
from qnn_llama.cli import main
from support import tiny
from support.adapters import save_lora
from support.families import FAMILIES
from support.native import compile_c, pack_for_emulator

pytestmark = pytest.mark.htp
SAMPLED = {"max_new_tokens": 6, "temperature": 0.9, "seed": 5}
FLAGS = ["--max-new-tokens=6", "--temperature=0.9", "--seed=5"]


@pytest.fixture
def qnn_chat(runtime):
    def run(*arguments, stdin="", status=0):
        command = [runtime / "bin/qnn-chat", *arguments]
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        done = subprocess.run(command, input=data, env={}, capture_output=True)
        assert done.returncode == status, done.stderr
        return done.stderr.decode() if status else done.stdout.decode()

    return run


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
def test_qnn_chat_with_no_environment_gives_the_htp_engines_tokens(qnn_chat, emulator_pack, bundle, updater):
    turns = ["Hello", "ab ab ab ab ab ab ab"]  # the second outgrows the first context
    printed = qnn_chat(
        emulator_pack, "--chat", "--json", "--kv-updater", updater, *FLAGS, stdin="\n".join(turns)
    )
    replies = [json.loads(line) for line in printed.split("\n")[:-1]]
    with qnn_llama.load(bundle, "htp", updater) as model, model.session() as chat:
        assert [reply["tokens"] for reply in replies] == [chat.chat(text, **SAMPLED).tokens for text in turns]
        assert len(chat.tokens) > 64
    assert not replies[0]["stats"]["timed_on_device"]


def test_qnn_chats_options_and_commands_combine(qnn_chat, emulator_pack, bundle, tmp_path):
    schema, kept = tmp_path / "schema.json", tmp_path / "chat"
    schema.write_text('{"enum": ["yes", "no"]}', "utf-16")  # as PowerShell saves it
    options = ["--system", "Brief.", "--schema", schema, "--session", kept, "--no-speculate"]
    first = qnn_chat(emulator_pack, *options, stdin="Is it?\r\n")
    lines = ["/save ~nobody/chat", "Wrong", "/undo", "Two \\", "lines", "/retry", "/quit", "Unread"]
    _, second, retried = qnn_chat(emulator_pack, "--chat", *options, stdin="\n".join(lines)).splitlines()
    assert {json.loads(first), json.loads(second)} <= {"yes", "no"}
    with qnn_llama.load(bundle, "htp") as model, model.session() as chat:
        chat.restore(kept)
        contents = [message["content"] for message in chat.messages]
    assert contents == ["Brief.", "Is it?", first.strip(), "Two \nlines", retried]


def test_ctrl_c_ends_qnn_chats_reply_and_then_the_program(runtime, emulator_pack):
    command = [runtime / "bin/qnn-chat", emulator_pack, "--chat", "--regex", "a{200}", "--no-speculate"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(b"Hi\n")
        assert process.stdout.read(1) == b"a"
        process.send_signal(signal.SIGINT)
        assert len(process.stdout.readline()) < 199
        process.stdin.write(b"/undo\n")
        assert any(b"Took back: Hi" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def test_qnn_chat_explains_mistakes(qnn_chat, emulator_pack, bundle, tmp_path):
    (tmp_path / "notes").write_text("the user's own")
    for arguments, problem in [
        ([], "Name the pack"),
        ([bundle, "Hi"], "it is a bundle"),
        ([emulator_pack], "prompt is empty"),
        ([emulator_pack, "Hi", "--top-p", "2"], "top_p"),
        ([emulator_pack, "Hi", "--kv-updater", "ring"], "smart_mask"),
        ([emulator_pack, "Hi", "--heat"], "--help"),
        ([emulator_pack, "Hi", "--session", tmp_path / "notes"], "isn't a saved session"),
        ([emulator_pack, "Hi", "--library-folder", tmp_path], "libonnxruntime.so is missing"),
        ([emulator_pack, "Hi" * 200], "the context holds 256"),
    ]:
        assert problem in qnn_chat(*arguments, status=1)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Other weights, in two shards, packed with a system prompt."""
    folder = tmp_path_factory.mktemp("sharded")
    source = tiny.save_checkpoint(folder / "model", tiny.tiny_model(seed=1))
    bundle = qnn_llama.export(
        source, soc="SM8650", context=64, prefill=16, shards=2, output=folder / "bundle"
    )
    return bundle, pack_for_emulator(bundle, folder / "pack", "Brief.")


def test_two_models_are_open_at_once_and_a_packs_system_prompt_is_cached(
    native, runtime, emulator_pack, bundle, sharded
):
    models = [(bundle, emulator_pack, None), (*sharded, "Brief."), (bundle, emulator_pack, None)]
    for number, (_, pack, _) in enumerate(models):
        native.call("load", pack=pack, options={"library_folder": runtime / "lib"})
        native.call("open", session=number, options={})
    for number, (source, _, system) in enumerate(models):
        reply = native.call("generate", session=number, prompt="Hello", options=SAMPLED)["reply"]
        with qnn_llama.load(source, "htp") as model, model.session(system) as chat:
            assert reply["tokens"] == chat.chat("Hello", **SAMPLED).tokens
            np.testing.assert_array_equal(
                np.float32(native.call("feed", session=number, ids=[7])), chat.feed([7])
            )
        assert (reply["stats"]["prefill_tokens"] < reply["stats"]["prompt_tokens"]) == bool(system)


def test_a_c_program_streams_a_reply_and_is_clean_under_the_sanitizers(
    runtime, emulator_pack, bundle, tmp_path
):
    run = compile_c(Path(__file__).with_name("chat.c"), runtime, tmp_path)
    info, ids, streamed, reply, cancelled, logits, state = run(emulator_pack, tmp_path / "saved")
    with qnn_llama.load(bundle, "htp") as model, model.session() as chat:
        expected = chat.chat("Hello", **SAMPLED)
        assert (reply["tokens"], bytes.fromhex(streamed).decode()) == (expected.tokens, expected.text)
        np.testing.assert_array_equal(np.float32(logits), chat.feed([7]))
        assert (state["tokens"], state["messages"]) == (chat.tokens, chat.messages)
        assert ids == model.tokenizer.encode("ab")
    assert (info["context"], info["emulated"], cancelled["finish_reason"]) == (256, True, "cancelled")


def test_the_library_is_at_most_15_mb(runtime):
    assert (runtime / "lib/libqnn_llama.so").stat().st_size <= 15_000_000


def test_qnn_chat_answers_by_turns_with_two_adapters(qnn_chat, reference, checkpoint, tmp_path):
    loras = {name: tmp_path / name for name in ("first", "second")}
    for seed, folder in enumerate(loras.values()):
        save_lora(folder, reference, checkpoint, seed, strength=0.1)
    bundle = qnn_llama.export(
        checkpoint, soc="SM8650", context=64, prefill=1, adapter=loras, output=tmp_path / "bundle"
    )
    order = ["first", "second", None, "first"]
    lines = "".join(f"/adapter {name or ''}\n/reset\nHi\n" for name in order)
    printed = qnn_chat(
        pack_for_emulator(bundle, tmp_path / "pack"), "--chat", "--json", "--logprobs=0", *FLAGS, stdin=lines
    )
    replies = [json.loads(line) for line in printed.split("\n")[:-1]]
    with qnn_llama.load(bundle, "htp") as model:
        expected = {
            name: model.session(adapter=name).chat("Hi", logprobs=0, **SAMPLED).logprobs for name in order[:3]
        }
    assert len({each[0].logprob for each in expected.values()}) == 3
    for name, reply in zip(order, replies, strict=True):
        assert [each["logprob"] for each in reply["logprobs"]] == pytest.approx(
            [e.logprob for e in expected[name]], abs=1e-5
        )


@pytest.mark.parametrize("family", ["gemma4", "qwen3.5"])
def test_rings_shared_caches_and_states_cross_shards(qnn_chat, tmp_path, family):
    source = tiny.save_checkpoint(tmp_path / "model", FAMILIES[family]())
    bundle = qnn_llama.export(
        source, soc="SM8650", context=96, prefill=8, shards=2, output=tmp_path / "bundle"
    )
    printed = qnn_chat(
        pack_for_emulator(bundle, tmp_path / "pack"),
        "--chat",
        "--json",
        *FLAGS,
        stdin="Hello\nNo\n/undo\nMore",
    )
    with qnn_llama.load(bundle, "htp") as model, model.session() as chat:
        expected = [chat.chat(text, **SAMPLED).tokens for text in ("Hello", "No")]
        chat.undo()
        expected.append(chat.chat("More", **SAMPLED).tokens)
    assert [json.loads(line)["tokens"] for line in printed.split("\n")[:-1]] == expected


def test_qnn_chat_loads_another_conversation_and_leaves_that_of_its_session_file(
    qnn_chat, emulator_pack, tmp_path
):
    files = [tmp_path / "work", tmp_path / "other"]
    for file in files:
        qnn_chat(emulator_pack, file.name, "--session", file, *FLAGS)
    before = [file.read_bytes() for file in files]
    assert qnn_chat(emulator_pack, "--chat", "--session", files[0], *FLAGS, stdin=f"/load {files[1]}\nMore\n")
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("mode", [[], ["--chat"]])
def test_qnn_chat_reads_utf_16_as_python_does(qnn_chat, emulator_pack, mode):
    def tokens(data):
        return json.loads(qnn_chat(emulator_pack, *mode, "--json", *FLAGS, stdin=data))["tokens"]

    assert tokens("Hé\r\n".encode("utf-16")) == tokens("Hé\r\n".encode("utf-8-sig")) == tokens("Hé")
    assert not qnn_chat(emulator_pack, "--chat", *FLAGS, stdin="Hi".encode("utf-16-le"))


def test_qnn_chat_sets_and_clears_a_template_argument(qnn_chat, tmp_path):
    template = "{{ 'no' * 5 if enable_thinking is false }}" + tiny.CHATML
    source = tiny.save_checkpoint(tmp_path / "model", tiny.tiny_model(seed=1))
    (source / "chat_template.jinja").write_text(template)
    bundle = qnn_llama.export(source, soc="SM8650", context=64, prefill=1, output=tmp_path / "bundle")
    lines = ["/set enable_thinking", "/set enable_thinking false", "/set enable_thinking true"]
    options = ["--chat", "--json", "--max-new-tokens=1", "--template-arg", "enable_thinking=false"]
    typed = "".join(f"{line}\n/reset\nHi\n" for line in lines)
    printed = qnn_chat(pack_for_emulator(bundle, tmp_path / "pack"), *options, stdin=typed)
    counts = [json.loads(line)["stats"]["prompt_tokens"] for line in printed.split("\n")[:-1]]
    assert [count - counts[0] for count in counts] == [0, 10, 0]


def test_both_runners_read_a_tools_file_alike_and_take_a_tool_choice(qnn_chat, tmp_path, capsys):
    source = tiny.save_checkpoint(tmp_path / "model", tiny.tiny_model(seed=1))
    (source / "chat_template.jinja").write_text("{{ tools | tojson if tools }}" + tiny.CHATML)
    bundle = qnn_llama.export(source, soc="SM8650", context=384, prefill=16, output=tmp_path / "bundle")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "f", "input_schema": schema}]))
    options = ["Hi", "--json", "--tools", str(tmp_path / "tools.json"), "--tool-choice", "f"]
    pack = pack_for_emulator(bundle, tmp_path / "pack")
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["run", str(bundle), *options])
    replies = [json.loads(text) for text in (capsys.readouterr().out, qnn_chat(pack, *options))]
    assert len({reply["stats"]["prompt_tokens"] for reply in replies}) == 1
    assert [json.loads(reply["tool_calls"][0]["function"]["arguments"]) for reply in replies] == [
        {"a": 1}
    ] * 2
    assert "Leave one out" in qnn_chat(pack, *options, "--regex", "a", status=1)
