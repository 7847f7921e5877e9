"""Single matrix products on the emulator, at sizes and encodings that tiny models don't have."""

import numpy as np
import pytest
import torch

from qnn_llama.bundle.chips import find_chip
from qnn_llama.model.graph import GraphBuilder
from qnn_llama.model.ports import Port
from qnn_llama.model.quantized import Encoding
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from support.single_ops import emulated_and_simulated

pytestmark = pytest.mark.htp
# format, outputs, inputs, tokens
PRODUCTS = [
    *(("int4_block32", 64, inputs, 16) for inputs in (32, 96, 288, 576, 1152, 4864, 11008)),
    *(("int4_block16", 64, inputs, 16) for inputs in (32, 96, 576, 1152, 4864)),
    *(("int4", 64, inputs, 16) for inputs in (48, 50, 1536)),
    *(("int2", 64, inputs, tokens) for inputs, tokens in ((52, 16), (1536, 1), (12288, 128))),
    *(("int8", 64, inputs, 16) for inputs in (49, 8192)),
    *(
        (format, 259, 576, tokens)
        for format in ("int4", "int4_block16", "int4_block32")
        for tokens in (1, 128)
    ),
]


@pytest.mark.parametrize("soc", ["SM8350", "SM8450", "SM8550", "SM8650", "SM8750", "SM8850"])
def test_sim_has_the_emulators_very_sums(soc, tmp_path):
    """The inputs use a sliver of their encoding, as after a first token's spike, so the sums' steps show."""
    random, builder, chip = np.random.default_rng(0), GraphBuilder(), find_chip(soc)
    weights, encodings, inputs = {}, {}, {}
    for number, (format, rows, columns, tokens) in enumerate(PRODUCTS):
        x = builder.input(Port(f"x{number}", "hidden"), (1, 1, tokens, columns), f"x{number}", "region")
        y = builder.linear(x, f"m{number}", range(rows), f"y{number}")
        builder.output(Port(f"y{number}", "hidden"), y)
        real = random.normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        weights[f"m{number}.weight"] = round_to_nearest(torch.from_numpy(real), format)
        encodings[x.encoding_name] = Encoding.covering(-20, 7000, "uint16").aligned()
        encodings[y.encoding_name] = Encoding.covering(-40, 40, "uint16")
        inputs[x.name] = random.normal(0, 2, x.shape).astype(np.float32)
    graph = builder.finish("products")
    emulated, simulated = emulated_and_simulated(graph, weights, encodings, inputs, soc, tmp_path)
    for number, product in enumerate(PRODUCTS):
        limit = 1.01 * encodings[y.encoding_name].scale
        if chip.hexagon < 73:  # these add an offset to each channel, of up to a step and 16 output codes
            step = 256 * encodings[x.encoding_name].scale * weights[f"m{number}.weight"].scales
            limit = 17 * limit + 1.01 * step
        assert (np.abs(emulated[f"y{number}"] - simulated[f"y{number}"]) <= limit).all(), product
