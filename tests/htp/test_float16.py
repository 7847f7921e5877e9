"""Float16 on the emulator, from its least numbers to its largest."""

from typing import get_args

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.model.graph import LAYOUT_OPS, GraphBuilder, Op
from qnn_llama.model.ports import Port
from qnn_llama.model.quantized import HALF_MAX, Encoding
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from support import tiny
from support.logits import kl, some_ids
from support.single_ops import emulated_and_simulated

pytestmark = pytest.mark.htp
POSITIVE = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
EVERY = np.concatenate([POSITIVE, -POSITIVE]).reshape(1, 1, -1, 256)
SIZES = np.float32([0, 6e-8, 1e-6, 6.2e-5, 1e-3, 0.1, 0.5, 1, 2, 10, 255, 257, 1000, 3e4, 4e4, HALF_MAX])
ENDS = np.concatenate([SIZES, -SIZES]).astype(np.float16).astype(np.float32)


def fitting(operation, left, right):
    """`left` where the result is a float16, since export refuses a model whose results aren't."""
    return np.where(np.abs(operation(left, right)) <= HALF_MAX, left, 0).astype(np.float32)


@pytest.mark.parametrize("soc", ["SM8650", "SM8850"])
def test_each_op_agrees_with_sim_at_both_ends_of_its_range(soc, tmp_path):
    random, graph, inputs = np.random.default_rng(0), GraphBuilder(), {}

    def given(values, region="half"):
        inputs[name := f"x{len(inputs)}"] = np.ascontiguousarray(values, np.float32)
        return graph.input(Port(name, "hidden"), values.shape, name, region)

    column = np.broadcast_to(ENDS[:, None], (1, 1, 32, 32))
    rows = random.uniform(-1, 1, (1, 1, 16, 64)) * SIZES[:, None]
    matrix = random.uniform(-1, 1, (32, 64)).astype(np.float32) / 16
    weights = {
        "ends.weight": ENDS,
        "ends.bias": ENDS,
        "norm.weight": random.uniform(0.5, 2, 64).astype(np.float32),
        "matrix.weight": round_to_nearest(torch.from_numpy(matrix), "float16"),
    }
    pairs = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "maximum": np.maximum}
    rate = graph.gain(given(np.abs(column) * (ENDS < 0)), "ends", "rate", may_overflow=True)
    mask = given(np.broadcast_to(np.arange(32) % 2 * -HALF_MAX, (1, 1, 16, 32)))
    scores = graph.matmul(given(rows), given(matrix.T[None, None]), "scores")
    row = given(column.swapaxes(2, 3))
    results = [
        *(graph.unary(op, given(EVERY), op) for op in ("exp", "sigmoid", "tanh")),
        graph.unary("gelu", given(EVERY), "gelu", tanh=False),
        graph.unary("scale", given(fitting(np.multiply, EVERY, 30)), "scale", factor=30.0),
        *(graph.binary(op, given(fitting(f, column, ENDS)), row, op) for op, f in pairs.items()),
        graph.gain(given(fitting(np.multiply, column, ENDS)), "ends", "gain"),
        graph.unary("bias", given(fitting(np.add, column, ENDS)), "bias", matrix="ends"),
        graph.unary("clip", given(EVERY), "clip", low=-1.28, high=127.0),
        graph.peak(given(rows)),
        graph.unary("scale", given(EVERY), "zero", factor=0.0),
        graph.rms_norm(given(rows), "norm", 1e-8, "rms_norm"),
        graph.unary("softmax", given(rows), "softmax"),
        graph.linear(given(rows), "matrix", range(32), "linear"),
        graph.matmul(given(rows), given(matrix.T[None, None]), "matmul"),
        # Into a float16 state and out of it, where a value that is too large is clipped.
        graph.convert(given(rows, "codes"), "half"),
        graph.convert(given(EVERY), "codes"),
        # These two may overflow downwards: a masked score, and a decay's rate before it is limited.
        graph.unary("softmax", graph.binary("add", scores, mask, "masked"), "masked_softmax"),
        graph.binary("maximum", rate, graph.constant(np.full((1, 1, 1, 1), -20), rate, "least"), "limited"),
    ]
    for result in results:
        graph.output(Port(f"y_{result.quantity}", "hidden"), result)
    built = graph.finish("ops")
    only_integers = {"layer_norm", "gather"}  # of encoders, and for Genie
    not_compiled = {"rope", "attention", "uncached_attention", "delta_rule", "piece_products"}
    assert {node.op for node in built.nodes} == set(get_args(Op)) - LAYOUT_OPS - only_integers - not_compiled
    integers = Encoding.covering(-1000, 1000, "uint16")
    encodings = {
        t.encoding_name: integers if t.region == "codes" else Encoding("float16") for t in built.tensors()
    }
    emulated, simulated = emulated_and_simulated(built, weights, encodings, inputs, soc, tmp_path)
    # The HTP approximates these functions, and a conversion may round the other way.
    slack = {"y_sigmoid": 1e-3, "y_gelu": 2e-3, "y_softmax": 2e-3, "y_masked_softmax": 2e-3}
    slack[f"y_{results[-3].quantity}"] = 1.01 * integers.scale
    wrong = [
        n for n, ours in simulated.items() if not np.allclose(emulated[n], ours, 0.006, slack.get(n, 1e-5))
    ]
    assert not wrong


def test_a_state_equals_sims_for_any_decay(tmp_path):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = tiny.tiny_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes)
    mixer = model.model.layers[0].linear_attn
    # The middle two are as transformers starts them.
    mixer.A_log.data, mixer.dt_bias.data = (
        torch.tensor([1e-8, 5, 13, 6e4]).log(),
        torch.tensor([-150.0, 1, 1, 150]),
    )
    options = {"context": 64, "prefill": 16, "output": tmp_path / "bundle"}
    bundle = qnn_llama.export(tiny.save_checkpoint(tmp_path / "model", model), soc="SM8650", **options)
    ids, logits = some_ids(35), {}
    for engine in ("sim", "htp"):
        with qnn_llama.load(bundle, engine) as loaded:
            session = loaded.session()
            logits[engine] = np.stack([session.feed(part) for part in (ids[:16], ids[16:32], *zip(ids[32:]))])
    assert kl(logits["sim"], logits["htp"]) < 1e-4
    assert kl(tiny.reference_logits(model, ids)[[15, 31, 32, 33, 34]], logits["htp"]) < 0.002


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    """sim would clip its values, and the HTP makes NaN of them."""
    model = tiny.tiny_model()
    for matrix in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
        matrix.weight.data *= 1000
    checkpoint = tiny.save_checkpoint(tmp_path / "model", model)
    with pytest.raises(qnn_llama.UsageError, match=r"layers\.0.* float16.*16a16w"):
        qnn_llama.export(checkpoint, soc="SM8650", ptq="fp16", context=64, output=tmp_path / "bundle")
