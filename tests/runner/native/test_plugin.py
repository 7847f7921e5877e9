"""The device's path through the real QNN plugin, in both runtimes. Only the phone's FastRPC library is a stand-in."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.pack import Pack, write_pack_manifest
from qnn_llama.errors import EngineError, UsageError
from qnn_llama.progress import Progress
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.qnn_errors import NAMES
from qnn_llama.targets.app import backend, plugin
from qnn_llama.targets.app.options import POWER_MODES
from qnn_llama.targets.app.packing import write_pack
from qnn_llama.targets.native.cargo import SOURCES
from qnn_llama.targets.native.libraries import PLUGIN
from support import tiny
from support.native import need_programs, pack_for_emulator
from support.phone import wait_until

pytestmark = pytest.mark.htp
ASKED = ["Hi", "--max-new-tokens=4", "--temperature=0.9", "--seed=5", "--json"]
LOADED, VOTE = "QnnContext_createFromBinary done successfully", r"Updating htp performance mode to: (\w+)"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """A pack of two shards and a head, and the htp engine's tokens."""
    folder = tmp_path_factory.mktemp("sharded")
    source = tiny.save_checkpoint(folder / "model", tiny.tiny_model())
    bundle = qnn_llama.export(
        source, soc="SM8650", context=64, prefill=32, shards=2, output=folder / "bundle"
    )
    with qnn_llama.load(bundle, "htp") as model:
        tokens = model.session().chat("Hi", max_new_tokens=4, temperature=0.9, seed=5).tokens
    return pack_for_emulator(bundle, folder / "clients-secret"), tokens


@pytest.fixture(scope="module")
def fastrpc(tmp_path_factory):
    """The environments of three kinds of phone."""
    need_programs("gcc")
    folders = {name: tmp_path_factory.mktemp(name) for name in ("none", "old", "new")}
    for name, flags in (("old", []), ("new", ["-DATTR2"])):
        source, library = Path(__file__).with_name("fastrpc.c"), folders[name] / "libcdsprpc.so"
        subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
    return {name: {"LD_LIBRARY_PATH": str(folder)} for name, folder in folders.items()}


@pytest.fixture(params=["native", "python"])
def program(request, runtime):
    return (
        [runtime / "bin/qnn-chat"]
        if request.param == "native"
        else [sys.executable, "-m", "qnn_llama", "run"]
    )


def run(command, status=0, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(("phone", "blocks"), [("old", "4096"), ("new", "4096"), ("new", "1")])
def test_a_model_answers_whatever_the_phone_can_share(program, sharded, fastrpc, phone, blocks, tmp_path):
    variables = fastrpc[phone] | {"RPCMEM_BLOCKS": blocks, "QNN_LLAMA_LOG": str(tmp_path / "log")}
    done, log = run([*program, sharded[0], *ASKED], **variables), (tmp_path / "log").read_text()
    assert json.loads(done.stdout)["tokens"] == sharded[1] and "<E>" not in done.stderr
    assert log.count(LOADED) == 3 and "Updating rpc control latency to: 100us" in log
    # The emulator refuses both the hint and the mapping. Neither is tried a second time.
    for tried in (
        "Applying reused_io_limit_mb: 1",
        "memHandle to ORT tensor shared memory",
        "Failed to register mem",
    ):
        assert log.count(tried) == (phone == "new"), tried


def test_every_vote_is_lowered_after_a_reply_and_raised_for_the_next(runtime, sharded, tmp_path):
    script = (
        "import qnn_llama, sys\n"
        "session = qnn_llama.load(sys.argv[1], power='balanced').session()\n"
        "for line in sys.stdin: session.chat(line, max_new_tokens=2)"
    )
    native = [runtime / "bin/qnn-chat", sharded[0], "--chat", "--power=balanced", "--max-new-tokens=2"]
    for number, command in enumerate([native, [sys.executable, "-c", script, sharded[0]]]):
        (log := tmp_path / str(number)).touch()
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | {"QNN_LLAMA_LOG": str(log)}, **streams) as process:
            for turn in (1, 2):  # the first votes are for loading
                wait_until(
                    lambda log=log, turn=turn: log.read_text().count("to: extreme_power_saver") >= 2 * turn
                )
                process.stdin.write(b"Hi\n" * (turn == 1))
                process.stdin.flush()
        assert process.returncode == 0
        # The shards load as one model, and the head as another.
        events = re.findall(f"{VOTE}|Start execute QNN graph", log.read_text())
        letters = "".join({"balanced": "U", "extreme_power_saver": "D", "": "x"}[each] for each in events)
        assert re.fullmatch("UUDD(UUx+DD)+", letters)


def test_options_are_passed_on_and_qnns_own_lines_explain_a_failure(program, sharded):
    said = run([*program, sharded[0], "Hi", "--provider-option=htp_reused_io_limit_mb=9"], 1).stderr
    assert "<E> HTP Config option: 17 not supported" in said and "Check the provider options" in said
    said = run([*program, sharded[0], "Hi", "--provider-option=backend_path=/no/libQnnHtp.so"], 1).stderr
    assert "/no/libQnnHtp.so: cannot open shared object file" in said and "CPU EP" not in said
    for option in ("--power=default", "--provider-option=htp_performance_mode=burst"):
        assert "power" in run([*program, sharded[0], "Hi", option], 1).stderr


def test_only_a_real_npu_takes_a_power_mode(bundle):
    with pytest.raises(UsageError, match="npu and adb"):
        qnn_llama.load(bundle, power="balanced")


@pytest.mark.parametrize(
    ("name", "fault", "line"),
    [
        ("libonnxruntime.so", "garbage", "invalid ELF header"),
        (PLUGIN, "other", "CreateEpFactories"),
        ("libQnnHtp.so", "missing", "libQnnHtp.so: cannot open shared object file"),
        ("libQnnHtp.so", "other", "QnnInterface_getProviders"),
        ("libQnnSystem.so", "missing", "libQnnSystem.so is missing"),
    ],
)
def test_a_wrong_library_is_named_twice_and_the_remedy_works(
    runtime, stand_in, sharded, fastrpc, name, fault, line, tmp_path
):
    folder = shutil.copytree(runtime, tmp_path / "runtime", copy_function=os.link) / "lib"
    (folder / "libQnnHtp.so").unlink()
    shutil.copy(runtime / "lib/libQnnHtp.so", folder)  # the loader would take a link for the same library
    (folder / name).unlink()
    if fault == "garbage":
        (folder / name).write_text("no library" * 99)
    elif fault == "other":
        shutil.copy(Path(fastrpc["old"]["LD_LIBRARY_PATH"], "libcdsprpc.so"), folder / name)
    with closing(Agent([*stand_in, "agent"], 60)) as agent:

        def load(libraries):
            options = {"library_folder": str(libraries)}
            return agent.start("load", {"folders": [str(sharded[0])], "options": options}).answer()

        for _ in range(2):
            with pytest.raises(EngineError, match=f"(?s){line}.*build-runtime"):
                load(folder)
        assert load(runtime / "lib")["info"]["context"] == 64
        with pytest.raises(EngineError, match="start the program again"):
            load(folder)


def test_shared_memory_outlives_the_sessions_that_were_loaded_with_it(
    runtime, stand_in, sharded, fastrpc, monkeypatch
):
    monkeypatch.setenv("LD_LIBRARY_PATH", fastrpc["new"]["LD_LIBRARY_PATH"])
    binary = Pack(sharded[0]).binaries("SM8650")[-1]
    with closing(Agent([*stand_in, "agent"], 60)) as agent:

        def ask(name, arguments, *data):
            return agent.start(name, arguments).answer(data, bytearray().extend)

        loaded = ask(
            "load", {"folders": [str(sharded[0])], "options": {"library_folder": str(runtime / "lib")}}
        )
        model = loaded["handle"]
        session = ask("open_session", {"model": model, "options": {}})["handle"]
        ask("feed", {"session": session, "ids": [1]})
        assert (loaded["info"]["shared_memory"], ask("info", model)["shared_memory"]) == (True, False)
        # This drops every session of ONNX Runtime, as a failed call does.
        ask(
            "run_graph",
            {"model": model, "stage": binary.stage.name, "graph": binary.graphs[0].name},
            bytes(128),
        )
        ask("feed", {"session": session, "ids": [2]})
        assert ask("close", model) == {} and agent.alive


def test_a_pack_that_spills_loads(runtime, tmp_path):
    source = tiny.save_checkpoint(tmp_path / "model", tiny.tiny_model())
    bundle = qnn_llama.export(
        source, soc="SM8650", context=8192, prefill=512, shards=2, output=tmp_path / "b"
    )
    spills = [binary.spill_buffer_bytes for binary in Bundle(bundle).binaries[:2]]
    device = write_pack(Bundle(bundle), tmp_path / "device", [Bundle(bundle).chip], None, False, Progress())
    nodes = onnx.load(device.path / "SM8650/decode_w1_c8192.onnx").graph.node
    assert (
        [each.i for node in nodes for each in node.attribute if each.name == "max_size"] == spills != [0, 0]
    )
    pack = pack_for_emulator(bundle, tmp_path / "pack")
    with qnn_llama.load(pack) as model:
        expected = model.session().complete("a", max_new_tokens=2).tokens
    done = run([runtime / "bin/qnn-chat", pack, "a", "--raw", "--max-new-tokens=2", "--json"])
    assert json.loads(done.stdout)["tokens"] == expected


def test_python_loads_again_after_a_restart_and_goes_on(sharded, monkeypatch):
    real, failures = plugin.Plugin.run, ["NPU crashed again after SSR recovery."]

    def restarting(*arguments):
        if failures:
            raise RuntimeError(failures.pop())
        real(*arguments)

    monkeypatch.setattr(plugin.Plugin, "run", restarting)
    with qnn_llama.load(sharded[0]) as model:
        assert model.session().chat("Hi", max_new_tokens=4, temperature=0.9, seed=5).tokens == sharded[1]
        failures += ["SSR recovery: graphRetrieve failed for graph: x"] * 2
        with pytest.raises(EngineError, match="keeps restarting"):
            model.logits([1])


def test_python_loads_after_a_load_that_was_interrupted(sharded, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    real, interrupts = plugin.Plugin.session, [signal.SIGINT]

    def interrupted(self, model, *arguments):
        session = real(self, model, *arguments)
        if interrupts and "ep.share_ep_contexts" in arguments[0]:
            os.kill(os.getpid(), interrupts.pop())
        return session

    monkeypatch.setattr(plugin.Plugin, "session", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qnn_llama.load(sharded[0])
    with qnn_llama.load(sharded[0]) as model:
        assert model.session().chat("Hi", max_new_tokens=4, temperature=0.9, seed=5).tokens == sharded[1]


def test_each_message_that_we_match_is_in_the_pinned_libraries(runtime):
    sources = "".join(
        path.read_text() for path in (*SOURCES.glob("src/npu/*.rs"), SOURCES / "src/ort/log.rs")
    )
    marks = [
        mark for text in re.findall(r"_MARKS?: .*? = (.*);", sources) for mark in re.findall(r'"(.*?)"', text)
    ]
    assert {*backend.RESTART_MARKS, backend.NO_FALLBACK_MARK} < set(marks)
    assert re.findall(r'"(\w+)",', sources.partition("POWER_MODES")[2].partition("];")[0]) == list(
        POWER_MODES
    )
    options = [backend.REUSE_OPTION, "rpc_control_latency", "ep.dynamic.qnn_htp_performance_mode"]
    libraries = b"".join(
        (runtime / "lib" / name).read_bytes() for name in (PLUGIN, "libQnnHtp.so", "libonnxruntime.so")
    )
    assert [text for text in (*marks, *NAMES, *options) if text.encode() not in libraries] == []


@pytest.mark.parametrize("preset", [{}, {"ADSP_LIBRARY_PATH": "/a;/b"}, {"DSP_LIBRARY_PATH": "/c"}])
def test_our_skels_come_first(preset, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(preset))
    for _ in range(2):
        plugin.put_skels_first(Path("/ours"))
    assert os.environ["ADSP_LIBRARY_PATH"].startswith("/ours;" + preset.get("ADSP_LIBRARY_PATH", "/vendor"))
    assert os.environ.get("DSP_LIBRARY_PATH") == ("/ours;/c" if "DSP_LIBRARY_PATH" in preset else None)


@pytest.mark.parametrize(
    ("soc", "advice"),
    [("Tensor G4", "no Snapdragon"), ("s5e9945", "no Snapdragon"), ("SM8550", "--soc SM8550")],
)
def test_another_makers_chip_gets_no_advice_to_export_for_it(runtime, sharded, soc, advice):
    said = run([runtime / "bin/qnn-chat", sharded[0], "Hi", "--soc", soc], 1).stderr
    assert advice in said and (f"--soc {soc}" in said) == ("--soc" in advice) and "Add cpu" in said


@pytest.mark.parametrize(
    ("phone", "reason"), [("none", "libcdsprpc.so is absent"), ("new", "QnnMem API is not supported")]
)
def test_the_self_tests_page(runtime, sharded, fastrpc, phone, reason):
    page = run([runtime / "bin/qnn-chat", sharded[0], "--self-test"], **fastrpc[phone]).stdout
    version = os.environ.get("QNN_LLAMA_TEST_ONNXRUNTIME", "").partition(".so.")[2] or "1.32.0"
    for expected in (
        "SM8650 (Hexagon v75)",
        "9 graphs in 3 binaries",
        f"ONNX Runtime {version}",
        "QNN v2.51",
        reason,
        "PASSED",
    ):
        assert expected in page
    # QNN counts 8 MiB for a graph, and 2 MiB for weights as small as these.
    assert int(re.search(r"(\d+) MB by QNN's count", page)[1]) == pytest.approx(
        9 * 10 * 2**20 / 1e6, rel=0.03
    )
    rows = re.findall(r"(\d+) +64 +[\d.]+ +[\d.]+ +(\d+ of \d+)", page)
    assert rows == [("32", "20 of 20"), ("16", "20 of 20"), ("1", "4 of 4")]


def test_the_self_test_fails_on_a_wrong_graph_and_names_no_folder(runtime, sharded, tmp_path):
    copy = shutil.copytree(sharded[0], tmp_path / sharded[0].name)
    manifest, command = Pack(copy).manifest, [runtime / "bin/qnn-chat", copy, "--self-test"]
    stored = manifest.expectation
    write_pack_manifest(
        copy, replace(manifest, expectation=replace(stored, next=stored.next[:40] + stored.next[:4]))
    )
    page = run(command, 1).stdout
    assert re.search(r"20 of 20\n +1 +64 .*WRONG\nResult +FAILED.*verify", page)
    write_pack_manifest(copy, replace(manifest, expectation=None))
    assert "stores no text" in run(command, 1).stdout
    (copy / "tables.safetensors").unlink()
    page += run(command, 1).stdout + run([command[0], f"{copy}/", "--self-test"], 1).stdout
    page += run([command[0], sharded[0], "--self-test", f"--library-folder={tmp_path}/secret//"], 1).stdout
    assert "PACK/tables.safetensors is missing" in page and "secret" not in page and "/tmp" not in page
