"""One export for several chips, and chips whose graphs can't share weights."""

import json
import re
from contextlib import closing

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.weights import HEAD_FILE
from qnn_llama.cli import main
from qnn_llama.htp import twin
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.htp.worker import Worker
from qnn_llama.model.graph import GraphBuilder

pytestmark = pytest.mark.htp


def test_every_chip_that_is_named_is_compiled_and_old_ones_unshared(bundle, tmp_path, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, arguments)))
        return capsys.readouterr()

    chips = ("--soc", "SM8650,8 Gen 1", "--soc", "sm8750", "--soc", "SM8650")
    notes = command("export", bundle, *chips, "--context", 32, "--prefill", 8, "-o", tmp_path / "b").err
    assert "for SM8450 each of 2 graphs has its own copy" in notes
    facts = json.loads(command("show", tmp_path / "b", "--json").out)
    assert (facts["socs"], facts["cache"]) == (["SM8650", "SM8450", "SM8750"], "uint8")
    made = Bundle(tmp_path / "b")
    for soc, shared in zip(made.socs, (True, False, True), strict=True):
        assert {(b.soc, b.shared_weights) for b in made.for_chip(find_chip(soc)).binaries} == {(soc, shared)}
    assert len({made.manifest.files[binary.file].sha256 for binary in made.manifest.binaries}) == 6
    with pytest.raises(qnn_llama.UsageError, match="--soc SM8650,SM8450,SM8750,SM8550"):
        made.for_chip(find_chip("SM8550"))

    # The emulator refuses shared weights, so loading the old chip's own binary shows that it has none.
    head = made.for_chip(find_chip("SM8450")).binaries[-1]
    write_program(head, made.path, program_path(made.path, head), Worker(), shared_buffer=False)
    with closing(Emulator(made.path)) as emulator:
        assert emulator.execute(head, head.graphs[0], [np.zeros((1, 1, 1, 64), np.uint16)])[0].size == 288


@pytest.mark.parametrize("soc", ["SM8950", "SM8975"])
def test_the_compiler_targets_v85_though_executorch_ends_at_v81(bundle, tmp_path, soc):
    opened = Bundle(bundle)
    graphs = opened.layout.graphs(opened.config, opened.layout.heads[0])[:1]
    job = CompileJob(graphs, opened.encodings, [opened.file(HEAD_FILE)], find_chip(soc), share_weights=False)
    with closing(Worker()) as worker:
        compile_binary(job, tmp_path / "head.bin", worker)
        assert set(re.findall(r"DSP arch \(min_arch\) = (\d+)", worker.log())) == {"85"}


def test_a_twin_that_the_host_cant_compile_whole_isnt_packed(bundle, monkeypatch):
    monkeypatch.setattr(twin, "total_memory", lambda: 1e6)
    with pytest.raises(qnn_llama.UsageError, match="more --shards"):
        twin.programs_for(Bundle(bundle), emulator=True, progress=None)


def test_a_twin_is_built_again_when_the_graphs_would_differ(bundle, monkeypatch):
    before, norm = emulator_twin(Bundle(bundle)).folder, GraphBuilder.rms_norm
    monkeypatch.setattr(twin, "_build", lambda *_: pytest.fail("it compiled"))
    assert emulator_twin(Bundle(bundle)).folder == before
    monkeypatch.setattr(twin, "_build", lambda *_: "built again")
    monkeypatch.setattr(
        GraphBuilder, "rms_norm", lambda self, x, name, eps, q: norm(self, x, name, 2 * eps, q)
    )
    assert emulator_twin(Bundle(bundle)).binaries == "built again"
