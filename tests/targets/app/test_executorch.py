"""pack --for executorch"""

import json
from contextlib import closing

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.htp.emulator import _execute
from qnn_llama.htp.worker import Worker
from qnn_llama.model.plan import Call

pytestmark = pytest.mark.htp


def pack(bundle, output, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["pack", str(bundle), "--for", "executorch", "-o", str(output), *arguments])
    return ended.value.code


def test_programs_hold_the_bundles_binaries_and_replace_nothing_of_the_users(bundle, tmp_path):
    opened = Bundle(bundle)
    assert not [name for name in opened.manifest.files if name.endswith(".pte")]
    assert pack(bundle, tmp_path) == 0
    for binary in opened.binaries:
        assert opened.file(binary.file).read_bytes() in (tmp_path / f"{binary.stage.name}.pte").read_bytes()
    (tmp_path / "notes.txt").write_text("mine")
    assert (pack(bundle, tmp_path), (tmp_path / "notes.txt").read_text()) == (1, "mine")


def test_executorch_runs_a_program_as_its_index_describes_it(bundle, tmp_path):
    assert pack(bundle, tmp_path, "--emulator") == 0
    program = json.loads((tmp_path / "programs.json").read_text())["programs"][-1]
    graph = program["graphs"][0]
    (hidden,), (logits,) = graph["inputs"], graph["outputs"]
    codes = np.random.default_rng(0).integers(20_000, 45_000, hidden["shape"], np.uint16)
    with closing(Worker()) as worker:
        (found,) = worker.call(_execute, tmp_path / program["file"], graph["name"], [codes])

    def real(port, codes):
        return (codes.astype(np.float32) - port["encoding"]["zero_point"]) * np.float32(
            port["encoding"]["scale"]
        )

    with qnn_llama.load(bundle, "sim") as sim:
        call = Call("head_0_288", graph["name"])
        (expected,) = sim.engine.backend.run(call, lambda _: real(hidden, codes)).values()
    np.testing.assert_allclose(real(logits, found), expected, atol=0.01)
