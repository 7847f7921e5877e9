"""The formula for a graph's time, against what the compiler estimated for QCS9100 (scripts/bench_time.py)."""

import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.timing import Speed
from qnn_llama.evaluation.report.summary import summarize
from qnn_llama.model.blocks import Scope
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.decoder import layers_graph

SMALL, LARGE = (576, 1536, 9, 3, 64), (2048, 8192, 32, 8, 64)


@pytest.mark.parametrize("heads_apart", [False, True])
@pytest.mark.parametrize(
    ("sizes", "width", "context", "moved", "microseconds"),
    [
        (LARGE, 1, 4096, 35.4e6, 1015),
        (LARGE, 128, 4096, 37.0e6, 2512),
        (LARGE, 128, 256, 62.1e6, 1665),
        (SMALL, 16, 1024, 4.5e6, 111),
        (SMALL, 128, 1024, 4.9e6, 368),
    ],
)
def test_a_layer_takes_about_what_the_compiler_says(sizes, width, context, moved, microseconds, heads_apart):
    config = ModelConfig("llama", 64, *sizes, context, 1e-5, (Rope(64),), (Layer(),))
    graph = layers_graph("layer", Scope(config, width, context, heads_apart=heads_apart), range(1))
    assert Speed(45.3).graph_seconds(graph, moved) == pytest.approx(microseconds / 1e6, rel=0.2)


def test_a_reply_takes_the_time_of_its_calls(bundle):
    steps = {each["name"]: each["estimated_seconds"] for each in summarize(Bundle(bundle))["graphs"]}
    with qnn_llama.load(bundle) as model:
        stats = model.session().complete([*range(20)], max_new_tokens=4, speculate=False).stats
    assert stats.estimated_seconds == pytest.approx(steps["prefill_w32_c64"] + 3 * steps["decode_w1_c64"])
    assert steps["decode_w1_c64"] > 2e-3  # the layers and the head are a call each, however small they are
