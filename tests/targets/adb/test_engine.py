"""The whole path: adb, adbd, the host-built agent, ONNX Runtime and the HTP emulator."""

import json
import shutil
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
from fastapi.testclient import TestClient

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import find_chip
from qnn_llama.cli import main
from qnn_llama.errors import CacheLost
from qnn_llama.files import cache_folder
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.progress import Progress
from qnn_llama.server.app import Settings, create_server
from qnn_llama.targets.adb import deploy, packs
from qnn_llama.targets.adb.build import AGENT
from qnn_llama.targets.adb.device import HOME, Device, DeviceError
from qnn_llama.targets.app import packing
from qnn_llama.targets.app.packing import write_pack
from support.native import pack_for_emulator
from support.phone import Phone, script, wait_until
from support.vision import photo
from support.wordy import model_and_draft, save_wordy

pytestmark = [pytest.mark.adb, pytest.mark.htp]
SAMPLED = {"max_new_tokens": 8, "temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 5}
AWKWARD = 'it\'s "$(touch /tmp/run)" `id`\n你好'


@pytest.fixture
def command(capsys):
    """Gives what a command prints with --json."""

    def run(*arguments, engine="adb"):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), "--engine", engine, "--json"])
        assert ended.value.code == 0
        return json.loads(capsys.readouterr().out)

    return run


def two_turns(model):
    """The second outgrows the first context."""
    with model.session() as chat:
        replies = [chat.chat(text, **SAMPLED).tokens for text in ("Hello", "ab ab ab ab ab ab ab")]
        assert len(chat.tokens) > 64
        return replies, chat.feed([7]).tolist()


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
def test_results_are_identical_to_the_htp_engines(phone, bundle, updater):
    with qnn_llama.load(bundle, "htp", updater) as htp, qnn_llama.load(bundle, "adb", updater) as adb:
        assert two_turns(adb) == two_turns(htp)
        np.testing.assert_array_equal(adb.logits(range(70)), htp.logits(range(70)), strict=True)
    wait_until(lambda: not phone.processes(AGENT))


def test_a_bundle_with_a_draft_model_gives_qnn_chats_tokens_and_calls(phone, runtime, command, tmp_path):
    for name, model in zip(("model", "draft"), model_and_draft(), strict=True):
        save_wordy(tmp_path / name, model)
    options = {"soc": "SM8650", "context": 96, "prefill": 16, "draft": tmp_path / "draft"}
    bundle = qnn_llama.export(tmp_path / "model", output=tmp_path / "drafted", **options)
    arguments = ["abc", "--raw", "--max-new-tokens", "24"]
    pack = pack_for_emulator(bundle, tmp_path / "pack")
    expected = json.loads(subprocess.check_output([runtime / "bin/qnn-chat", pack, *arguments, "--json"]))
    reply = command("run", bundle, *arguments)
    assert reply["tokens"] == expected["tokens"]
    for name in ("calls", "decode_calls", "draft_calls", "ddr_bytes"):
        assert reply["stats"][name] == expected["stats"][name]
    assert reply["stats"]["draft_calls"] > 0
    assert reply["stats"]["decode_calls"] < len(reply["tokens"]) - 1


def test_the_cache_crosses_the_cable_only_to_be_saved_or_restored(phone, bundle, tmp_path):
    # tee passes bytes on before it records them, so each load is counted when its agent has ended.
    sent, received, file = tmp_path / "sent", tmp_path / "received", tmp_path / "chat"
    tapped = f'tee {sent} | {phone.client} "$@" | tee {received}'
    script(phone.bin / "adb", f'case "$*" in *exec*{AGENT}) {tapped};; *) exec {phone.client} "$@";; esac')

    def traffic(finish):
        with qnn_llama.load(bundle, "adb") as model:
            chat, other = model.session(), model.session()
            chat.chat("ab " * 40, **SAMPLED)
            other.copy_from(chat)
            assert other.chat("Go on", **SAMPLED).stats.prefill_tokens < 40
            tokens = len(chat.tokens)
            finish(chat)
        return sent.stat().st_size, received.stat().st_size, tokens

    earlier = {path.name for path in phone.path(HOME).glob("*")}  # other tests share this phone
    up, down, tokens = traffic(lambda _: None)
    caches = Bundle(bundle).plan.caches
    cache_bytes = tokens * sum(cache.heads * cache.size for cache in caches)  # at a byte for each value
    assert up + down < min(10_000, cache_bytes)
    assert traffic(lambda chat: chat.save(file))[1] > down + cache_bytes
    assert traffic(lambda chat: chat.restore(file))[0] > up + cache_bytes
    assert {path.name for path in phone.path(HOME).iterdir()} == earlier | {"models", "runtime"}
    assert not [path for path in phone.path(HOME / "models").rglob("*") if "session" in path.name]


def test_a_second_load_packs_and_pushes_nothing(phone, bundle, monkeypatch):
    qnn_llama.load(bundle, "adb").close()
    monkeypatch.delattr(Device, "copy")
    monkeypatch.delattr(packs, "write_pack")
    with qnn_llama.load(bundle, "adb") as model:
        assert model.logits([1]).shape == (1, 288)


def test_only_the_latest_packs_are_kept_and_a_damaged_one_is_made_again(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def packed(source):
        with packs.cached_pack(Bundle(source), False, Progress()) as pack:
            return pack.path

    copies = [shutil.copytree(bundle, tmp_path / name, copy_function=shutil.copy) for name in "abc"]
    first, _, again, third = (packed(copies[index]) for index in (0, 1, 0, 2))
    assert set((cache_folder() / "packs").iterdir()) == {first, again, third}
    (first / "tables.safetensors").unlink()
    assert (packed(copies[0]) / "tables.safetensors").is_file()


def test_a_damaged_bundle_is_packed_for_verify_and_never_kept(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    damaged = Bundle(shutil.copytree(bundle, tmp_path / "damaged"), checksums=False)
    binary = damaged.path / damaged.binaries[0].file
    binary.write_bytes(binary.read_bytes()[::-1])
    with packs.cached_pack(damaged, False, Progress()) as pack:
        assert pack.path.is_dir()
    assert not list(cache_folder().rglob("*.bin"))
    with (
        pytest.raises(qnn_llama.BundleError, match="damaged"),
        packs.cached_pack(Bundle(damaged.path), False, Progress()),
    ):
        pass


def test_its_pack_isnt_held_to_google_plays_limit(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(packing, "ASSET_PACK_BYTES", 7000)
    with packs.cached_pack(Bundle(bundle), False, Progress()) as pack:
        assert max(pack.manifest.files[binary.file].size for binary in pack.manifest.binaries) > 7000


def test_a_slow_phone_has_time_to_read_a_long_context_token_by_token():
    assert deploy.timeout_seconds(32_768, emulated=False) > 32_768 / 5


def test_run_resumes_a_session_file(phone, bundle, command, tmp_path):
    def second_reply(engine):
        options = ["--session", tmp_path / engine, "--max-new-tokens", 2]
        command("run", bundle, "Hello", *options, engine=engine)
        return command("run", bundle, "Go on", *options, engine=engine)

    adb, htp = second_reply("adb"), second_reply("htp")
    assert adb["tokens"] == htp["tokens"]
    assert adb["stats"]["prefill_tokens"] == htp["stats"]["prefill_tokens"] < adb["stats"]["prompt_tokens"]


def test_a_pack_runs_as_it_is_with_its_system_prompt_cached(phone, bundle, tmp_path):
    opened = Bundle(bundle)
    with pytest.raises(DeviceError, match="--emulator"):
        qnn_llama.load(write_pack(opened, tmp_path / "a", [opened.chip], None, False, Progress()).path, "adb")
    pack = pack_for_emulator(bundle, tmp_path / "b", "Brief.")
    with qnn_llama.load(pack, "adb") as adb, qnn_llama.load(bundle, "htp") as htp:
        reply = adb.session().chat("Hello", **SAMPLED)
        assert reply.tokens == htp.session("Brief.").chat("Hello", **SAMPLED).tokens
    assert reply.stats.prefill_tokens < reply.stats.prompt_tokens
    assert reply.stats.load_seconds == adb.load_seconds > 0
    assert not reply.stats.timed_on_device


def test_awkward_prompts_and_paths_arrive_unchanged(phone, bundle, command, tmp_path):
    emulator_twin(Bundle(bundle))
    moved = shutil.copytree(bundle, tmp_path / AWKWARD.replace("/", " ") / "my model's $(touch run)")
    htp, adb = (command("run", moved, AWKWARD, "--max-new-tokens", 4, engine=name) for name in ("htp", "adb"))
    assert (adb["tokens"], adb["engine"]) == (htp["tokens"], "adb")
    assert not [*phone.path("/tmp").glob("run"), *phone.path(HOME).rglob("run")]


def kill_the_agent(phone):
    (agent,) = phone.processes(AGENT)
    agent.kill()


@pytest.mark.parametrize(
    ("accident", "cause"), [(kill_the_agent, "was killed"), (Phone.unplug, "disconnected")]
)
def test_an_accident_in_mid_turn_is_clear_and_the_conversation_comes_back(phone, bundle, accident, cause):
    options = SAMPLED | {"speculate": False}
    with qnn_llama.load(bundle, "adb", "shift_pointer") as model:
        clean, hit, bystander = (model.session() for _ in range(3))
        for chat in (clean, hit, bystander):
            chat.chat("Hello", **options)
        expected = clean.chat("Go on", **options).tokens

        stream = hit.stream("Go on", **options)
        next(stream)
        accident(phone)
        with pytest.raises(CacheLost, match=cause):
            list(stream)
        wait_until(lambda: not phone.processes(AGENT))
        if accident is not kill_the_agent:
            with pytest.raises(DeviceError, match="Plug the phone in"):
                hit.chat("Go on", **options)
            phone.plug_in()
        assert [chat.chat("Go on", **options).tokens for chat in (hit, bystander)] == [expected] * 2


def test_images_and_adapters_work_and_outlive_the_agent(phone, seeing_export, tmp_path):
    def logprobs(engine, accident):
        """A tiny model's tokens alone hardly depend on the image."""
        with qnn_llama.load(seeing_export.bundle, engine) as model:
            first, restored, adapted = model.session(), model.session(), model.session(adapter="mine")
            first.chat("What?", images=photo(20, 20), max_new_tokens=2)
            first.save(tmp_path / engine)
            restored.restore(tmp_path / engine)
            adapted.copy_from(restored)
            accident(first)
            replies = [chat.chat("So?", max_new_tokens=2, logprobs=0) for chat in (first, restored, adapted)]
        return [each["logprob"] for reply in replies for each in asdict(reply)["logprobs"]]

    def lose_the_agent(chat):
        stream = chat.stream("Lost")
        kill_the_agent(phone)
        with pytest.raises(CacheLost):
            list(stream)

    assert logprobs("adb", lose_the_agent) == pytest.approx(logprobs("htp", lambda _: None), abs=1e-5)


def test_eval_verify_and_bench_work_through_it(phone, bundle, command, tmp_path):
    (tmp_path / "text").write_text("The ferry leaves at nine, and is back before dark.")
    scored = command("eval", bundle, "--text", tmp_path / "text")
    assert scored["engine"] == "adb"
    assert 0 < scored["kl"] < 0.01
    (task := tmp_path / "task.jsonl").write_text('{"prompt": "Is it?", "completion": "yes"}\n')
    adb, htp = (qnn_llama.evaluate_task(bundle, task, name, max_new_tokens=3) for name in ("adb", "htp"))
    assert adb.rows == htp.rows
    assert command("verify", bundle)["engine"] == "adb"
    assert command("bench", bundle, "--max-new-tokens", 2)["device"] is None


def test_verify_runs_each_shard_of_the_phones_own_chip_alone(phone, checkpoint, tmp_path):
    options = {"soc": "SM8650,SM8750", "context": 64, "prefill": 1, "shards": 2}
    bundle = qnn_llama.export(checkpoint, output=tmp_path / "two", **options)
    phone.set_properties({"ro.soc.model": "SM8750"})
    verification = qnn_llama.verify(bundle, "adb")
    assert verification.passed and verification.checks[-1].stage == "adb"
    chips = [find_chip(soc) for soc in Bundle(bundle).socs]
    qnn_llama.load(
        write_pack(Bundle(bundle), tmp_path / "both", chips, None, True, Progress()).path, "adb"
    ).close()
    for name in ("two", "both"):
        assert [path.name for path in phone.path(HOME / "models" / name).glob("SM*")] == ["SM8750"]


def test_the_server_answers_through_it(phone, bundle):
    request = {"model": "tiny", "prompt": "Hello", "max_tokens": 4, "temperature": 0}
    with qnn_llama.load(bundle, "adb") as model:
        expected = model.session().complete("Hello", max_new_tokens=4).text
        with TestClient(
            create_server(model, Settings("tiny")).config.app, base_url="http://127.0.0.1"
        ) as client:
            assert client.post("/v1/completions", json=request).json()["choices"][0]["text"] == expected
            assert client.post("/v1/completions", json=request | {"prompt": "a" * 300}).status_code == 400


def test_the_self_test_runs_over_adb(phone, bundle, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["self-test", str(bundle), "--power", "balanced", "--provider-option", "rpc_control_latency=0"])
    page = capsys.readouterr().out
    assert ended.value.code == 0, page
    assert 'power balanced, provider options ["rpc_control_latency"]' in page and page.count("4 of 4") == 2
