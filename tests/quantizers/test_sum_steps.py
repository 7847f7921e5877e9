import numpy as np
import pytest
import torch

from qnn_llama.model.graph import GraphBuilder
from qnn_llama.model.ports import Port
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.quantized import Range
from qnn_llama.quantizers.calibration.encodings import choose_encoding
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.quantizers.rounding.sum_steps import with_finer_sums


@pytest.mark.parametrize(("spike", "columns", "bits"), [(8, 64, 4), (7000, 64, 4), (7000, 48, 8)])
def test_a_spike_doesnt_drown_the_other_tokens(spike, columns, bits):
    random, builder = torch.Generator().manual_seed(0), GraphBuilder()
    builder.linear(builder.input(Port("x", "hidden"), (1, 1, 50, columns), "x", "down"), "m", range(32), "y")
    plain = round_to_nearest(torch.randn(32, columns, generator=random) / 8, "int4")
    ranges = {"x": Range((0, spike), (-4, 4)), "y": Range((0, spike), (-4, 4))}
    recipe = Recipe({"m": "int4"}, {"down": "uint16"})
    stored = with_finer_sums(None, builder.finish("g"), {"m.weight": plain}, ranges, recipe)["m.weight"]
    assert np.array_equal(stored.real(), plain.real())
    assert (stored.bits, stored is plain) == (bits, spike == 8)

    encoding = choose_encoding(None, ranges, "x", "uint16")
    x = encoding.decode(encoding.encode(torch.randn(1, 1, 50, columns, generator=random).numpy()))
    product = QuantizedWeights([("m", stored)], half=False).product("m", range(32), encoding)
    assert np.abs(product(torch.from_numpy(x)).numpy() - x @ plain.real().T).mean() < 0.05
