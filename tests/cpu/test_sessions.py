"""Sessions on the CPU: the native runtime gives Python's tokens, and saved ones cross to and from an NPU."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import qnn_llama
from qnn_llama.errors import UsageError
from support import tiny, vision
from support.checkpoints import IDS
from support.logits import worst_error
from support.native import compile_c, pack_for_app
from support.wordy import model_and_draft, save_wordy

SAMPLED = {"max_new_tokens": 12, "temperature": 0.9, "seed": 5}


@pytest.mark.parametrize("family", ["gemma2", "gemma4", "lfm2", "qwen3.5", "phi4-mini-longrope"])
def test_both_runners_agree_on_every_kind_of_layer(family, cpu_family, both_on, tmp_path):
    both = both_on(pack_for_app(cpu_family(family)[1], tmp_path / "pack"))
    both.call("feed", session=0, ids=IDS[:21])
    both.call("save", session=0, path=tmp_path / "saved")
    both.call("generate", session=0, prompt=IDS[:9] * 3, raw=True, options=SAMPLED)
    both.call("restore", session=0, path=tmp_path / "saved")
    assert len(both.call("feed", session=0, ids=IDS[21:30])) == 288


def test_both_runners_agree_with_an_image_and_an_adapter(seeing, both_on):
    both, options = both_on(seeing.pack, adapter="mine"), SAMPLED | {"images": [vision.photo(40, 30)]}
    assert both.call("generate", session=0, prompt="What?", options=options)["reply"]["engine"] == "cpu"


def test_drafts_are_sized_for_a_cpu_and_change_no_token(both_on, tmp_path):
    for name, model in zip(("model", "draft"), model_and_draft(), strict=True):
        save_wordy(tmp_path / name, model)
    options = {"ptq": "16a16w", "context": 96, "prefill": 32, "draft": tmp_path / "draft"}
    bundle = qnn_llama.export(tmp_path / "model", soc="cpu", output=tmp_path / "bundle", **options)
    both = both_on(pack_for_app(bundle, tmp_path / "pack"))
    asked = {"session": 0, "prompt": [5, 6, 7], "raw": True}
    drafted, plain = (
        both.call("generate", **asked, options={"max_new_tokens": 60, "speculate": speculate})["reply"]
        for speculate in (True, False)
    )
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["stats"]["draft_calls"] and drafted["stats"]["decode_calls"] < 45
    widths = [calls["width"] for calls in drafted["stats"]["calls"] if calls["phase"] == "decode"]
    assert len(set(widths)) > 3 and max(widths) <= 16


@pytest.mark.htp
def test_a_session_crosses_between_the_cpu_and_the_npu_at_its_real_width(
    bundle, cpu_bundle, reference, tmp_path
):
    expected, path = tiny.reference_logits(reference, IDS[:41])[-1], tmp_path / "saved"
    with qnn_llama.load(bundle, "htp") as npu, qnn_llama.load(cpu_bundle) as cpu:
        for first, second in ((npu, cpu), (cpu, npu), (cpu, cpu)):
            (before := first.session()).feed(IDS[:40])
            before.save(path)
            assert load_file(path)["keys_0"].dtype == np.uint16
            (after := second.session()).restore(path)
            assert after.tokens == IDS[:40]
            logits = after.feed(IDS[40:41])
            assert worst_error(expected, logits) < 0.05
        np.testing.assert_array_equal(logits, before.feed(IDS[40:41]))


def test_a_rings_entries_cross_too(cpu_family, tmp_path):
    (reference, bundle), path = cpu_family("gemma3"), tmp_path / "saved"
    with qnn_llama.load(bundle, "sim") as sim, qnn_llama.load(bundle) as cpu:
        assert any(cache.slots for cache in sim.plan.caches)
        for first, second in ((sim, cpu), (cpu, sim)):
            (before := first.session()).feed(IDS[:55])
            before.save(path)
            (after := second.session()).restore(path)
            assert worst_error(tiny.reference_logits(reference, IDS)[-1], after.feed(IDS[55:])) < 0.01


@pytest.mark.htp
def test_a_pack_takes_the_npu_that_fits_and_else_the_cpu(cpu_bundle, runtime, tmp_path):
    bundle = qnn_llama.export(cpu_bundle, soc="cpu,SM8650", context=64, prefill=1, output=tmp_path / "bundle")
    for_phones, emulated = (
        pack_for_app(bundle, tmp_path / str(each), emulator=each) for each in (False, True)
    )

    def native(pack, *options):
        command = [runtime / "bin/qnn-chat", pack, "a", "--raw", "--max-new-tokens=1", "--json", *options]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads(done.stdout)["engine"]

    for pack, engine in ((for_phones, "cpu"), (emulated, "npu")):
        with qnn_llama.load(pack) as model:
            assert native(pack) == model.session().complete("a", max_new_tokens=1).engine == engine
    assert native(emulated, "--soc", "cpu") == native(emulated, "--soc", "Tensor G4") == "cpu"
    assert "Allow the CPU" in native(for_phones, "--no-allow-cpu")
    with pytest.raises(UsageError, match="only Qualcomm's emulator"):
        qnn_llama.load(for_phones, "npu")
    for path in (for_phones / "SM8650").iterdir():  # a device fetches only its own chip's files
        path.unlink()
    assert native(for_phones) == qnn_llama.load(for_phones).engine_name == "cpu"


def test_a_c_program_asks_first_and_uses_all_that_an_app_needs(cpu_pack, runtime, copied, tmp_path):
    broken = copied(cpu_pack)
    (broken / "cpu/head_0_288.bin").write_bytes(bytes((cpu_pack / "cpu/head_0_288.bin").stat().st_size))
    (broken / "tables.safetensors").write_bytes(b"cut")
    lacking = tmp_path / "lacking"
    lacking.mkdir()
    for name in ("pack.json", "pack.sha256"):
        (lacking / name).write_bytes((cpu_pack / name).read_bytes())
    run = compile_c(Path(__file__).with_name("app.c"), runtime, tmp_path)
    unsupported, found, missing, damaged, count, first, shared, trimmed, restored = run(
        cpu_pack, lacking, broken
    )

    assert (unsupported["kind"], unsupported["soc"], unsupported["socs"]) == (
        "unsupported",
        "s5e9945",
        ["SM8650"],
    )
    needed = [path for path in cpu_pack.rglob("*.*") if not path.name.startswith("pack.")]
    assert {cpu_pack / each["path"] for each in found["files"]} == set(needed)
    assert (len(missing["paths"]), missing["bytes"]) == (len(needed), sum(p.stat().st_size for p in needed))
    assert damaged["paths"] == [str(broken / name) for name in ("cpu/head_0_288.bin", "tables.safetensors")]
    with qnn_llama.load(cpu_pack) as model, model.session("Be brief.") as chat:
        assert count == chat.count_tokens("Hello") == first["stats"]["prompt_tokens"]
        assert first["tokens"] == shared["tokens"] == chat.chat("Hello", **SAMPLED).tokens
        assert restored["tokens"] == chat.chat("More", **SAMPLED).tokens
    assert shared["stats"]["prefill_tokens"] == len("Hello") + len("E\nSassistant\n")
    assert trimmed["stats"]["prefill_tokens"] == trimmed["stats"]["prompt_tokens"]
    assert (
        len(trimmed["tokens"]) == 12
        and restored["stats"]["prefill_tokens"] < trimmed["stats"]["prefill_tokens"]
    )
