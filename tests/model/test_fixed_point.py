from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.model.graph import GraphBuilder
from qnn_llama.model.ports import Port
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import Interpreter
from qnn_llama.model.quantized import Encoding, Matrix


@given(
    seed=st.integers(0, 2**32 - 1),
    widths=st.sampled_from([("uint8", 8), ("uint16", 8), ("uint16", 16)]),
    columns=st.sampled_from([7, 576, 8192]),
)
def test_a_simulated_product_is_the_integer_product_at_any_width(seed, widths, columns):
    dtype, bits = widths
    random = np.random.default_rng(seed)
    top, largest = np.iinfo(dtype).max, 2 ** (bits - 1) - 1
    weights = random.integers(-largest, largest, (5, columns), dtype=f"int{bits}")
    codes = random.integers(0, top, (70, columns))  # few rows and many are multiplied in different ways
    source = Encoding(dtype, float(np.float32(random.uniform(0.001, 1))), top // 2 + 1)
    step = 1 if dtype == "uint8" else 2**bits
    real = (codes - source.zero_point) @ weights.T.astype(np.int64) // step * step * source.scale
    target = Encoding.covering(real.min(), real.max(), "uint16")
    stored = QuantizedWeights([("m.weight", Matrix(weights, np.ones(5, np.float32), bits))], half=False)

    def product(rows, has_byte_products=False):
        builder = GraphBuilder()
        x = builder.input(Port("x", "hidden"), (1, 1, *rows.shape), "x", "region")
        y = builder.linear(x, "m", range(5), "y")
        builder.output(Port("y", "hidden"), y)
        encodings = {x.encoding_name: source, y.encoding_name: target}
        with patch("qnn_llama.model.pytorch.fixed_point.has_byte_products", return_value=has_byte_products):
            run = Interpreter(builder.finish("product"), stored, encodings)
        return run({"x": torch.from_numpy(source.decode(rows))[None, None]})["y"][0, 0].numpy()

    together = product(codes)
    assert np.abs(together - real).max() <= 1.05 * target.scale  # the zero point is rounded too
    assert np.array_equal(together, np.concatenate([product(rows) for rows in np.split(codes, [1, 2, 18])]))
    assert all(np.array_equal(together[:rows], product(codes[:rows], True)) for rows in (1, 70))


@given(low=st.floats(-1e4, 0), high=st.floats(1e-3, 1e4))
def test_aligning_an_encoding_keeps_its_range_and_nearly_its_step(low, high):
    plain = Encoding.covering(low, high, "uint16")
    aligned, ends = plain.aligned(), np.array([0, 65535])
    assert aligned.zero_point % 256 == 0
    assert (
        aligned.decode(ends) / plain.scale * [-1, 1] >= plain.decode(ends) / plain.scale * [-1, 1] - 0.1
    ).all()
    assert aligned.scale < 1.01 * plain.scale
