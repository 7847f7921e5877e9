"""Whatever Qualcomm's libraries do, the user gets an exception."""

import os
import re
import shlex
import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import HEAD_FILE
from qnn_llama.cli import main
from qnn_llama.htp import libraries
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.htp.worker import Worker, WorkerFailed
from qnn_llama.model.quantized import Encoding


@pytest.mark.htp
def test_a_crash_is_an_exception_that_names_the_signal():
    with closing(Worker()) as worker, pytest.raises(WorkerFailed, match="SIGABRT"):
        worker.call(os.abort)


@pytest.mark.htp
def test_the_emulator_dying_in_mid_turn_leaves_the_session_usable(bundle):
    with qnn_llama.load(bundle, "htp") as model:
        clean, session = model.logits([1, 2, 3, 4, 5])[-1], model.session()
        session.feed([1, 2, 3])
        worker = model.engine.backend.execute.__self__.worker
        call = worker.call
        worker.call = lambda *_: call(signal.raise_signal, signal.SIGSEGV)
        with pytest.raises(qnn_llama.EngineError, match="SIGSEGV"):
            session.feed([4, 5])
        assert list(session.tokens) == [1, 2, 3]
        assert np.allclose(session.feed([4, 5]), clean, atol=0.01)


@pytest.mark.htp
def test_a_binary_that_the_emulator_cant_load_is_an_error_with_its_reason(bundle, tmp_path):
    opened = Bundle(bundle)
    head, emulator = opened.manifest.binaries[-1], Emulator(tmp_path)
    (tmp_path / "binaries").mkdir()
    write_program(head, opened.path, program_path(tmp_path, head), Worker(), shared_buffer=False)
    with closing(emulator), pytest.raises(qnn_llama.EngineError, match=r"(?i)shared"):
        emulator.execute(head, head.graphs[0], [np.zeros((1, 1, 1, 64), np.uint16)])


@pytest.mark.htp
def test_a_graph_that_the_compiler_refuses_is_an_error_and_writes_nothing(bundle, tmp_path):
    opened = Bundle(bundle)
    graphs = opened.layout.graphs(opened.config, opened.layout.heads[0])
    job = CompileJob(graphs, opened.encodings, [opened.file(HEAD_FILE)], opened.chip, share_weights=True)
    mixed = replace(job, encodings=opened.encodings | {"logits@head": Encoding("float16")})
    with pytest.raises(qnn_llama.CompileError, match=r"(?s)SM8650.*ERROR"):
        compile_binary(mixed, tmp_path / "head.bin")
    assert not list(tmp_path.iterdir())


@pytest.mark.htp
def test_a_damaged_twin_is_built_again(checkpoint, tmp_path):
    opened = Bundle(qnn_llama.export(checkpoint, soc="SM8650", context=32, prefill=1, output=tmp_path / "b"))
    twin = emulator_twin(opened)
    program = program_path(twin.folder, twin.binaries[0])
    program.write_bytes(program.read_bytes()[:1000])
    with qnn_llama.load(opened.path, "htp") as emulated, qnn_llama.load(opened.path) as simulated:
        assert np.allclose(emulated.logits([1, 2]), simulated.logits([1, 2]), atol=0.02)


@pytest.mark.parametrize(
    ("function", "value", "named"), [("system", "Darwin", "Darwin"), ("machine", "aarch64", "aarch64")]
)
def test_a_host_with_no_compiler_quantizes_and_says_how_to_compile(
    checkpoint, bundle, monkeypatch, tmp_path, capsys, function, value, named
):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as other_host:
        other_host.setattr(libraries.platform, function, lambda: value)
        other_host.delattr(os, "sched_getaffinity")
        for arguments in (
            ["export", checkpoint, "--soc", "SM8650", "--context", 32, "-o", "a b"],
            ["show", "a b"],
        ):
            with pytest.raises(SystemExit, match="0"):
                main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert named in err
        with qnn_llama.load("a b") as model, qnn_llama.load(bundle) as compiled:
            assert np.array_equal(model.logits([1, 2]), compiled.logits([1, 2]))
        with pytest.raises(qnn_llama.UnsupportedHost, match=rf"{named}.*sim and float"):
            qnn_llama.load("a b", "htp")
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(re.search("run: qnn-llama (.*)", out)[1]))
    assert [binary.soc for binary in Bundle("a b").binaries] == ["SM8650"] * 2


@pytest.mark.htp
def test_an_old_glibc_or_a_wrong_sdk_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_LLAMA_SDK", str(tmp_path))
    with pytest.raises(qnn_llama.UnsupportedHost, match=r"no libQnnHtp\.so"):
        libraries.library_folder()
    monkeypatch.setattr(libraries.platform, "libc_ver", lambda: ("glibc", "2.31"))
    with pytest.raises(qnn_llama.UnsupportedHost, match=r"glibc 2\.31"):
        libraries.library_folder()
