"""One compiled graph at a time goes wrong, and verify names it. The emulator does the rest of the work."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.evaluation.verify.engine_check import EngineCheck
from qnn_llama.evaluation.verify.verification import _allowed_kl
from qnn_llama.htp.emulator import Emulator
from qnn_llama.progress import Progress
from qnn_llama.quantizers.recipes.recipe_file import schemes
from qnn_llama.runner.engines.compiled import CompiledBackend
from qnn_llama.targets.engines import open_engine
from support.logits import some_ids

pytestmark = pytest.mark.htp
# The whole sweep takes minutes: ALL_SCHEMES=1 pytest tests/evaluation/test_graph_damage.py
SCHEMES = list(schemes()) if os.environ.get("ALL_SCHEMES") else ["16a4w_block"]


def zeros(port, codes):
    return np.full_like(codes, port.encoding.zero_point)


def reversed_channels(port, codes):
    return codes[..., ::-1].copy() if port.role != "cache" else codes


def halved(port, codes):
    return port.encoding.encode(port.encoding.decode(codes) / 2)


def without_late_slots(port, codes):
    """Right as long as the cache is at most half full."""
    if port.role == "cache":
        codes = codes.copy()
        np.moveaxis(codes, port.axis, 0)[codes.shape[port.axis] // 2 :] = port.encoding.zero_point
    return codes


def damaged(execute, name, damage):
    def run(binary, graph, codes):
        if graph.name != name:
            return execute(binary, graph, codes)
        if damage is without_late_slots:
            return execute(binary, graph, list(map(damage, graph.inputs, codes)))
        return list(map(damage, graph.outputs, execute(binary, graph, codes)))

    return run


@pytest.fixture(scope="module", params=SCHEMES)
def sharded(request, checkpoint, tmp_path_factory):
    output = tmp_path_factory.mktemp("damage") / "bundle"
    sizes = {"context": 64, "prefill": 16, "shards": 2}
    if os.environ.get("ALL_SCHEMES"):
        sizes |= {"context": (96, 256), "prefill": 40}
    return Bundle(qnn_llama.export(checkpoint, soc="SM8650", ptq=request.param, output=output, **sizes))


def test_damage_in_each_graph_is_caught_and_named(sharded):
    plan, found, planted = sharded.plan, {}, {}
    with closing(open_engine(sharded, "sim")) as sim, closing(open_engine(sharded, "htp")) as htp:
        remembered = {}

        def execute(binary, graph, codes):
            key = (graph.name, *(each.tobytes() for each in codes))
            if key not in remembered:
                remembered[key] = htp.backend.execute(binary, graph, codes)
            return remembered[key]

        def check(execute):
            engine = replace(htp, backend=CompiledBackend(htp.backend._binaries, execute, lambda: None))
            graphs = EngineCheck(sim, engine, sharded.layout, some_ids(256))
            return graphs.agreement(_allowed_kl(sharded), None, Progress())

        assert check(execute).status == "passed"
        for route in plan.steps + plan.heads:
            kinds = [zeros, reversed_channels, halved] + [without_late_slots] * (route in plan.steps)
            for graph, damage in ((call.graph, damage) for call in route.calls for damage in kinds):
                planted[graph, damage.__name__] = (graph,)
                found[graph, damage.__name__] = check(damaged(execute, graph, damage)).graphs
    assert found == planted


def test_a_head_of_width_1_that_gives_zeros_fails_verify(sharded, monkeypatch):
    (call,), execute = sharded.plan.heads[0].calls, Emulator.execute

    def broken(emulator, *arguments):
        return damaged(lambda *given: execute(emulator, *given), call.graph, zeros)(*arguments)

    monkeypatch.setattr(Emulator, "execute", broken)
    failure = qnn_llama.verify(sharded.path).first_failure
    assert (failure.stage, failure.location) == ("htp", "head") and call.graph in failure.detail
