import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import HEAD_FILE
from qnn_llama.quantizers.rounding.mixed import wide_rows
from support.logits import some_ids, worst_error


def test_the_likeliest_runs_of_ids_are_wide_wherever_they_lie():
    head = torch.zeros(1000, 2)
    head[[70, 990], 0], head[[300, 500], 1] = 9, 9
    wide = wide_rows(head.split(300), torch.eye(2))
    assert np.flatnonzero(wide).tolist() == [
        *range(64, 128),
        *range(256, 320),
        *range(448, 512),
        *range(960, 1000),
    ]


@pytest.mark.htp
def test_a_mixed_head_has_both_widths_and_is_the_same_on_every_engine(checkpoint, bundle, tmp_path):
    sizes = {"soc": "SM8650,cpu", "context": 64, "prefill": 16}
    mixed = Bundle(qnn_llama.export(checkpoint, head_bits="mixed", output=tmp_path / "mixed", **sizes))
    runs = mixed.weights(HEAD_FILE)["head.weight"].by_width()
    assert {run.bits for run in runs} == {4, 8} and sum(len(run.codes) for run in runs if run.bits == 8) <= 64
    logits = {}
    for name, engine in ((bundle, "sim"), *((mixed.path, engine) for engine in ("sim", "htp", "cpu"))):
        with qnn_llama.load(name, engine) as model, model.session() as session:
            logits[engine, name == bundle] = session.feed(some_ids(20))
    assert worst_error(logits["sim", False], logits["htp", False]) < 0.005
    assert worst_error(logits["sim", False], logits["cpu", False]) < 0.05
    assert 0.005 < worst_error(logits["sim", True], logits["sim", False]) < 0.2


@pytest.mark.parametrize("line", ["layers.0.up_proj: mixed", "embedding: int2"])
def test_a_format_that_a_matrix_cant_have_is_refused(checkpoint, tmp_path, line):
    (tmp_path / "recipe.yaml").write_text(f"weights: {{{line}}}")
    with pytest.raises(qnn_llama.UsageError, match=line.replace(":", " can't be")):
        qnn_llama.export(checkpoint, soc="cpu", recipe=tmp_path / "recipe.yaml", dry_run=True)
