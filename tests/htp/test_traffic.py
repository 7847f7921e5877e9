"""What the compiler says that a step moves, against the least it could."""

import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.evaluation.report.traffic import step_traffic
from support import tiny

pytestmark = pytest.mark.htp
# SmolLM2's widths. In a tiny model the scales would outweigh the weights, and hide a regression.
HIDDEN, INNER, KEYS, VOCAB, LAYERS = 576, 1536, 192, 4096, 2
SHAPES = [(HIDDEN, HIDDEN), (KEYS, HIDDEN), (INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = tiny.tiny_model(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_attention_heads=9,
        num_key_value_heads=3,
        head_dim=64,
        max_position_embeddings=1024,
    )
    checkpoint = tiny.save_checkpoint(folder / "model", model)
    return Bundle(qnn_llama.export(checkpoint, soc="SM8650", context=(256, 1024), output=folder / "bundle"))


def floor(context):
    weights = sum(rows * (columns + 4) for rows, columns in [*SHAPES * LAYERS, (VOCAB, HIDDEN)])
    return weights + LAYERS * 2 * KEYS * context * 2


def test_each_step_stays_near_its_floor(small):
    # Over two layers, a step's own inputs and outputs weigh far more than over a model's thirty.
    allowed = {1: 1.06, 16: 1.085, 128: 1.13}
    for shape in small.layout.shapes:
        step = step_traffic(small, shape)
        assert step.floor_bytes == floor(shape.context)
        assert step.spill_bytes == 0
        assert 1 < step.total_bytes / step.floor_bytes < allowed[shape.width], step


def test_a_row_of_logits_isnt_padded(small):
    assert small.manifest.binaries[-1].graphs[0].traffic.write_bytes < 2 * 2 * VOCAB


@pytest.mark.slow_build
def test_a_large_vocabulary_doesnt_spill(tmp_path):
    checkpoint = tiny.save_checkpoint(tmp_path / "model", tiny.tiny_model(vocab_size=128_256))
    bundle = Bundle(qnn_llama.export(checkpoint, soc="SM8650", context=256, output=tmp_path / "bundle"))
    assert [step_traffic(bundle, shape).spill_bytes for shape in bundle.layout.shapes] == [0, 0, 0]


def test_six_graphs_share_one_copy_of_the_weights(small):
    size = sum(record.size for name, record in small.manifest.files.items() if name.endswith(".bin"))
    assert size < 1.25 * floor(0)
