"""Packs that the runtime refuses before it loads anything, and what it does when the NPU fails."""

import hashlib
import json
from dataclasses import replace

import pytest

import qnn_llama
from qnn_llama.text.generation_config import read_generation
from support.native import pack_for_emulator
from support.stand_in import HashModel, small_config
from support.tiny import CHATML, byte_tokenizer
from support.tokenizers import ours

OPTIONS = {"max_new_tokens": 12, "temperature": 1, "seed": 1}


@pytest.fixture
def pack(tmp_path):
    return HashModel(tmp_path / "pack", small_config(288), contexts=(96,)).write_pack(
        ours(byte_tokenizer()).spec
    )


def edit(pack, change):
    """Changes the manifest, and gives it a matching checksum."""
    change(manifest := json.loads((pack / "pack.json").read_text()))
    (pack / "pack.json").write_text(text := json.dumps(manifest))
    (pack / "pack.sha256").write_text(hashlib.sha256(text.encode()).hexdigest())


def refusal(native, pack, **options):
    result = native.send("load", pack=pack, options=options, script={})
    assert (result.get("error"), native.call("counts")["loads"]) == ("Pack", 0), result
    return result["message"]


def test_each_file_is_missed_when_it_is_gone_cut_short_or_changed(native, pack):
    for path in sorted(pack.iterdir()):
        content = path.read_bytes()
        for damaged in (content[:-1], content[:-2] + bytes([content[-2] ^ 1]) + content[-1:]):
            path.write_bytes(damaged)
            assert "damaged" in refusal(native, pack)
        path.unlink()
        assert path.name in refusal(native, pack)
        path.write_bytes(content)
    assert native.call("load", pack=pack, options={}, script={})["soc"] == "SM8650"


def first_port(manifest, role):
    return next(port for port in manifest["binaries"][0]["graphs"][0]["inputs"] if port["role"] == role)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda m: m.update(format_version=99), "Upgrade"),
        (lambda m: m.update(format_version=1), "qnn-llama upgrade"),
        (lambda m: m["checks"][0]["ids"].pop(), "other tokens than Python does for plain text"),
        (lambda m: m["binaries"][1].update(shared_weights=True), "--emulator"),
        (lambda m: m["binaries"][0].update(file="../layers_0_2.bin"), "has no file"),
        (lambda m: m["binaries"].pop(), "lacks the graph"),
        (lambda m: m["plan"].update(vocabulary=289), "doesn't cover the vocabulary"),
        (lambda m: first_port(m, "cache").update(shape=[1]), "doesn't suit its role"),
        (lambda m: first_port(m, "mask").update(role="telepathy"), "doesn't know"),
        (lambda m: m["chat"].update(template="{% if %}"), "chat template"),
    ],
)
def test_a_manifest_that_cant_run_here_is_refused(native, pack, change, problem):
    edit(pack, change)
    assert problem in refusal(native, pack)


def pack_with(folder, **changes):
    spec = replace(ours(byte_tokenizer()).spec, **changes)
    return HashModel(folder, small_config(288), contexts=(96,)).write_pack(spec)


@pytest.mark.parametrize(
    ("expression", "agrees"),
    [
        ("message['content'].title()", True),
        ("'' ~ message['content'] | e", True),
        ("message['content'] | e", False),  # Python also escapes what + joins to it
        ("message['content'] | center(30)", True),
        ("message['content'].zfill(30)", True),
        ("message['content'].swapcase()", False),
        ("message['content'] | wordwrap(9)", False),
        ("message['content'].upper() | trim", True),
        ("strftime_now('%d %b %Y %H:%M:%S') + message['content']", True),
    ],
)
def test_a_template_that_renders_differently_here_is_refused(native, tmp_path, expression, agrees):
    pack = pack_with(tmp_path, chat_template=CHATML.replace("message['content']", f"({expression})"))
    if agrees:
        assert native.call("load", pack=pack, options={}, script={})["has_template"]
    else:
        assert "other tokens than Python does" in refusal(native, pack)


def test_a_template_that_differs_only_with_tools_refuses_only_requests_with_tools(native, tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.function.name ~ 'a'.swapcase() }}{% endfor %}" + CHATML
    ask = chat(native, pack_with(tmp_path, chat_template=template))
    tools = [{"type": "function", "function": {"name": "time"}}]
    refused = native.send("generate", session=0, prompt="Hi", options={"tools": tools})
    assert "other tokens than Python does for tools" in refused["message"]
    assert ask("Hi")["value"]["reply"]["tokens"]


@pytest.mark.parametrize("top_k", [-1, 50.0])
def test_sampling_defaults_reach_the_runtime_in_types_that_it_takes(native, tmp_path, top_k):
    generation, _ = read_generation({"do_sample": True, "top_k": top_k}, ())
    assert chat(native, pack_with(tmp_path, generation=generation))("Hi")["value"]["reply"]["tokens"]


def test_another_chip_is_refused_with_both_names(native, pack):
    assert "is for SM8650, and this device has SM8550" in refusal(native, pack, soc="SM8550")
    assert native.call("load", pack=pack, options={"soc": "sm8650-AB"}, script={})["soc"] == "SM8650"


def test_a_pack_may_come_in_parts(native, pack, tmp_path):
    (pack / "layers_0_2.bin").rename(tmp_path / "layers_0_2.bin")
    assert native.call("load", pack=pack, options={"more_folders": [tmp_path]}, script={})["context"] == 96


@pytest.mark.htp
def test_shards_in_different_folders_load_as_one_model_on_the_emulator(native, runtime, checkpoint, tmp_path):
    sizes = {"context": 64, "prefill": 8, "shards": 2}
    bundle = qnn_llama.export(checkpoint, soc="SM8650", output=tmp_path / "bundle", **sizes)
    pack, part = pack_for_emulator(bundle, tmp_path / "pack"), tmp_path / "pièce 2"
    (part / "SM8650").mkdir(parents=True)
    with qnn_llama.load(pack) as model:
        expected = model.session().chat("Hi", **OPTIONS).tokens
    edit(
        pack, lambda manifest: [w.update(graphs=[]) for w in manifest["binaries"][1]["wrappers"]]
    )  # not alone
    (pack / "SM8650/layers_1_2.bin").rename(part / "SM8650/layers_1_2.bin")
    native.call("load", pack=pack, options={"more_folders": [part], "library_folder": runtime / "lib"})
    native.call("open", session=0, options={})
    assert native.call("generate", session=0, prompt="Hi", options=OPTIONS)["reply"]["tokens"] == expected


def chat(native, pack, updater="smart_mask", **script):
    native.call("load", pack=pack, options={"kv_updater": updater}, script=script)
    native.call("open", session=0, options={})
    return lambda text: native.send("generate", session=0, prompt=text, options=OPTIONS)


def test_after_a_restart_of_the_npu_it_reloads_and_the_reply_goes_on(native, pack):
    def replies(**script):
        ask = chat(native, pack, **script)
        return [ask(text)["value"]["reply"]["tokens"] for text in ("Hi", "More")], native.call("counts")

    expected, counts = replies()
    for run in range(0, counts["runs"], 7):
        tokens, counts_now = replies(restarts=[run])
        assert (tokens, counts_now["loads"]) == (expected, 2)


@pytest.mark.parametrize("script", [{"failures": [20]}, {"restarts": [20, 21]}])
def test_a_failure_leaves_the_session_as_it_was_and_the_next_call_works(native, pack, script):
    ask = chat(native, pack, **script)
    assert ask("Hi")["error"] == "Engine"
    assert native.call("state", session=0) == {"messages": [], "tokens": [], "dropped_tokens": 0}
    assert ask("Hi")["value"]["reply"]["tokens"]


def test_under_smart_mask_all_memory_is_shared_with_the_npu_and_a_closed_cache_is_freed(native, pack):
    chat(native, pack)("Hi")
    before = native.call("counts")
    native.call("close", session=0)
    assert before["unshared_regions"] == 0
    assert before["live_shared_buffers"] - native.call("counts")["live_shared_buffers"] == 6
    chat(native, pack, "shift_pointer")("Hi")
    assert native.call("counts")["unshared_regions"] > 0
