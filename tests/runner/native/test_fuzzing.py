"""Runs the targets of runner/native/fuzz with libFuzzer, from a fixed seed. FUZZ_RUNS sets how many inputs.

They are built by cargo fuzz, with AddressSanitizer, if FUZZ_WITH_CARGO_FUZZ is set. That needs nightly Rust.
"""

import os
import re
import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest

import qnn_llama.runner.session.model
from qnn_llama.model.steps import CacheView, Pick, Sampling, Step, StepShape
from qnn_llama.runner.remote.protocol import HEADER, Request, step_request
from qnn_llama.targets.native.cargo import SOURCES, find_cargo
from support.native import need_cargo
from support.stand_in import HashModel, small_config
from support.tiny import byte_tokenizer
from support.tokenizers import ours

pytestmark = pytest.mark.slow_build
HOST = "x86_64-unknown-linux-gnu"
# The instrumentation of cargo fuzz, as far as stable Rust has it.
COVERAGE = "-Cpasses=sancov-module " + " ".join(
    f"-Cllvm-args=-sanitizer-coverage-{option}"
    for option in ("level=4", "inline-8bit-counters", "pc-table", "trace-compares")
)


@pytest.fixture(scope="module")
def fuzzers():
    need_cargo()
    work = Path(os.environ["CARGO_TARGET_DIR"]) / "fuzz"
    environment, command = os.environ | {"RUSTFLAGS": COVERAGE}, ["build", "--release"]
    if os.environ.get("FUZZ_WITH_CARGO_FUZZ"):
        environment, command = os.environ, ["+nightly", "fuzz", "build", "--codegen-units=16"]
    command += ["--target", HOST, "--target-dir", work]
    subprocess.run([find_cargo(), *command], cwd=SOURCES / "fuzz", env=environment, check=True)
    return work / HOST / "release"


def pack_seeds(model):
    names = ["pack.json", "embedding_0.safetensors", "tables.safetensors"]
    return [bytes([choice]) + (model.folder / name).read_bytes() for choice, name in enumerate(names)]


def saved_seeds(model):
    with qnn_llama.runner.session.model.Model(model.host_engine(), None).session("Brief.") as session:
        session.feed([1, 2])
        session.save(model.folder / "seed")
    return [(model.folder / "seed").read_bytes()]


def agent_seeds(model):
    pick = Pick(Sampling(0.7, 5, 0.9, 0.01, 1.2, 3), 60, (1, 2), b"\xff" * 8)
    requests = [
        Request("load", asdict(model.description)),
        Request("open", {"cache": 0}),
        step_request(0, Step(StepShape(3, 8), CacheView(8, 0, 0, 0), (1, 2, 3), (2,))),
        step_request(
            0, Step(StepShape(3, 8), CacheView(8, 2, 2, 6), (1, 2, 3), (0, 2), pick, (-1, 0, 0), ((1, 0),))
        ),
        Request("read", {"cache": 0, "lane": 1, "length": 2}),
        Request("reset", {"cache": 0, "view": CacheView(8, 1, 1, 7)}),
        Request("write", {"cache": 0, "lane": 0, "length": 1}, bytes(8)),
        Request("close", {"cache": 0}),
    ]
    lines = (Request(r.kind, r.fields).frame(1)[HEADER.size :] + b"\t" + r.data for r in requests)
    return [b"\n".join(lines), b"".join(request.frame(1) for request in requests)]


@pytest.mark.parametrize(
    ("target", "seeds"), [("pack", pack_seeds), ("saved", saved_seeds), ("agent", agent_seeds)]
)
def test_no_input_makes_it_panic_hang_or_take_much_memory(fuzzers, tmp_path, target, seeds):
    model = HashModel(tmp_path / "pack", small_config(64), embedding="blocks", contexts=(8,), prefill=3)
    model.write_pack(ours(byte_tokenizer()).spec)
    (corpus := tmp_path / "corpus").mkdir()
    for number, seed in enumerate(seeds(model)):
        (corpus / str(number)).write_bytes(seed)
    # A child inherits pytest's own peak of memory, so only single allocations can be limited.
    options = ["-seed=1", f"-runs={os.environ.get('FUZZ_RUNS', 5000)}", "-timeout=20", "-rss_limit_mb=0"]
    command = [fuzzers / target, *options, "-malloc_limit_mb=64", corpus]
    done = subprocess.run(command, cwd=model.folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    seeded, reached = (int(re.search(rf"{at} +cov: (\d+)", done.stderr)[1]) for at in ("INITED", "DONE"))
    assert reached > seeded > 300  # the seeds get far, and the fuzzer found more
