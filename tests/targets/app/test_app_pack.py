"""pack --for app, and the npu engine, which runs a pack through ONNX Runtime on the emulator."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.embedding import StoredEmbedding
from qnn_llama.bundle.pack import Pack
from qnn_llama.cli import main
from qnn_llama.targets.app import backend, engines, packing
from support import tiny
from support.logits import some_ids

pytestmark = pytest.mark.htp
SAMPLED = {"max_new_tokens": 12, "temperature": 0.9, "seed": 5}


def pack(bundle, output, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["pack", str(bundle), "--for", "app", "-o", str(output), *map(str, arguments)])
    return ended.value.code


@pytest.fixture(scope="module")
def packed(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pack") / "my pack"
    assert pack(bundle, folder, "--emulator") == 0
    return folder


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


@pytest.fixture
def no_runtime(monkeypatch):
    monkeypatch.setattr(backend, "load_plugin", lambda _: pytest.fail("it loaded ONNX Runtime"))


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
def test_npu_gives_the_htp_engines_very_logits_and_replies(bundle, packed, updater, tmp_path):
    with qnn_llama.load(packed, kv_updater=updater) as ours, qnn_llama.load(bundle, "htp") as htp:
        assert np.array_equal(ours.logits(some_ids(70)), htp.logits(some_ids(70)))
        chat, expected = ours.session(), htp.session()
        reply, same = chat.chat("Hello", **SAMPLED), expected.chat("Hello", **SAMPLED)
        assert (reply.tokens, reply.engine, reply.stats.timed_on_device) == (same.tokens, "npu", False)
        chat.save(tmp_path / "chat")
        expected.restore(tmp_path / "chat")
        assert np.array_equal(chat.feed([5]), expected.feed([5]))


def test_two_models_with_the_same_graph_names_stay_apart(packed, tmp_path):
    source = tiny.save_checkpoint(tmp_path / "model", tiny.tiny_model(seed=1))
    other = qnn_llama.export(source, soc="SM8650", context=64, prefill=1, output=tmp_path / "other")
    assert pack(other, tmp_path / "pack", "--emulator") == 0
    with qnn_llama.load(packed) as first, qnn_llama.load(tmp_path / "pack") as second:
        with qnn_llama.load(other, "htp") as htp:
            assert np.array_equal(second.logits([1]), htp.logits([1]))
        assert not np.allclose(first.logits([1]), second.logits([1]), atol=0.1)


def test_run_and_show_need_no_torch_and_print_only_their_results(packed):
    script = "import sys; sys.modules.update(torch=None, transformers=None, executorch=None, onnx=None)\n"
    script += "sys.modules.update(yaml=None, huggingface_hub=None)\n"
    script += "from qnn_llama.cli import main; main(sys.argv[1:])"

    def command(*arguments):
        return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments, "--json"]))

    reply = command("run", packed, "Hi", "--max-new-tokens=3")
    assert (reply["engine"], len(reply["tokens"])) == ("npu", 3)
    assert command("show", packed)["socs"] == ["SM8650"]


def test_a_system_prompt_is_cached_ahead(bundle, packed, tmp_path):
    assert pack(bundle, tmp_path / "pack", "--emulator", "--system", "Be <|im_end|> brief.") == 0
    with qnn_llama.load(tmp_path / "pack") as ahead, qnn_llama.load(packed) as plain:
        reply = ahead.session().chat("Hi", **SAMPLED)
        expected = plain.session("Be <|im_end|> brief.").chat("Hi", **SAMPLED)
    assert (reply.tokens, reply.stats.prompt_tokens) == (expected.tokens, expected.stats.prompt_tokens)
    assert reply.stats.prefill_tokens == len("Hi#\n#assistant\n")


def test_a_devices_pack_holds_its_binaries_and_little_else(bundle, tmp_path, capsys, no_runtime, monkeypatch):
    assert pack(bundle, tmp_path / "pack") == 0
    assert {"Download", "Memory", "Next"} < set(capsys.readouterr().out.split())
    source, made = Bundle(bundle), Pack(tmp_path / "pack")
    assert [made.file(b.file).read_bytes() for b in made.binaries("SM8650")] == [
        source.file(b.file).read_bytes() for b in source.binaries
    ]
    assert {path.suffix for path in made.path.rglob("*.*")} == {
        ".bin",
        ".onnx",
        ".safetensors",
        ".gzip",
        ".json",
        ".sha256",
    }
    with pytest.raises(qnn_llama.UsageError, match=r"weight-shared.*--emulator"):
        qnn_llama.load(made.path)
    monkeypatch.setattr(engines, "_processor_name", lambda: "Snapdragon(R) X Elite - X1E80100")
    with pytest.raises(qnn_llama.UnsupportedHost, match="Python for ARM64"):
        qnn_llama.load(made.path)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("SM8650", None),
        ("", None),
        ("Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU", "SC8380XP"),
    ],
)
def test_a_pack_for_another_chip_is_refused(packed, monkeypatch, name, outcome):
    monkeypatch.setattr(engines, "_processor_name", lambda: name)
    monkeypatch.setattr(engines, "_is_x86", lambda: False)
    if outcome:
        with pytest.raises(qnn_llama.UsageError, match=f"--soc {outcome}"):
            engines.choose_chip(Pack(packed).manifest, "it", None)
    else:
        assert engines.choose_chip(Pack(packed).manifest, "it", None) == "SM8650"


def test_a_pack_is_no_model_to_export(packed):
    with pytest.raises(qnn_llama.UsageError, match="is a pack"):
        qnn_llama.export(packed, soc="SM8650")


def test_damage_to_any_file_is_named_before_anything_loads(copy, no_runtime):
    for path in [path for path in copy.rglob("*") if path.is_file()]:
        sound = path.read_bytes()
        for damaged in (sound[:-1] + bytes([sound[-1] ^ 1]), sound[:9], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(qnn_llama.BundleError, match=f"damaged.*{path.stem}"):
                qnn_llama.load(copy)
        path.write_bytes(sound)


@pytest.mark.parametrize("date", ["", "{{ strftime_now('%Y') }}"])
def test_a_system_prompt_whose_date_stays_gets_a_note(bundle, tmp_path, date):
    source, progress = Bundle(bundle), MagicMock()
    source.tokenizer = replace(source.tokenizer, chat_template=date + tiny.CHATML)
    packing.write_pack(source, tmp_path / "pack", [source.chip], "Brief.", False, progress)
    assert ("prints the date" in str(progress.note.call_args_list)) == bool(date)


def test_a_large_embedding_is_cut_and_a_large_binary_refused(bundle, tmp_path, monkeypatch, capsys):
    source = Bundle(bundle)
    monkeypatch.setattr(packing, "ASSET_PACK_BYTES", 7000)
    files = [tmp_path / name for name in packing._write_embedding(source, tmp_path)]
    assert len(files) == 3 and max(map(os.path.getsize, files)) <= 7000
    assert np.array_equal(StoredEmbedding(files)(range(288)), source.embed(range(288)))
    assert pack(bundle, tmp_path / "pack") == 1
    assert "--shards" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--soc", "SM8550"], "--soc SM8650,SM8550"),
        (["--context", 32], "qnn-llama export"),
        (["--push"], "--push is for Genie"),
        (["--system", " "], "empty"),
        (["--system", "a" * 300], "context holds 256"),
    ],
)
def test_mistakes_are_refused_and_write_nothing(bundle, tmp_path, capsys, arguments, reason):
    assert pack(bundle, tmp_path / "pack", *arguments) == 1
    assert reason in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["notes.txt", "adapters/mine.safetensors"])
def test_a_pack_is_replaced_but_nothing_of_the_users(bundle, copy, capsys, name):
    assert pack(bundle, copy) == 0
    assert not Pack(copy).manifest.emulator
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("mine")
    assert (pack(bundle, copy, "--emulator"), pack(bundle, bundle)) == (1, 1)
    assert name in capsys.readouterr().err
    assert (copy / name).read_text() == "mine"
