"""Runs the targets of runner/native/fuzz with libFuzzer, from a fixed seed. FUZZ_RUNS sets how many inputs.

They are built by cargo fuzz, with AddressSanitizer, if FUZZ_WITH_CARGO_FUZZ is set. That needs nightly Rust.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

from qnn_llama.runner.remote.agent import frame
from qnn_llama.runner.session.model import HostModel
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
    with HostModel(model.host_engine(), None).session("Brief.") as session:
        session.feed([1, 2])
        session.save(model.folder / "seed")
    return [(model.folder / "seed").read_bytes()]


def agent_seeds(_):
    requests = [b'{"feed": {"session": 1, "ids": [1, 2.5, "\\u00e9"]}}', b"true", b"", b"true", b"null"]
    return [b"\n".join(requests), b"".join(frame(1, request, b"data") for request in requests)]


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
