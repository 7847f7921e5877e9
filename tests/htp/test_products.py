"""Single matrix products on the emulator, at sizes and encodings that tiny models don't have."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qnn_llama.bundle.chips import find_chip
from qnn_llama.model.blocks import Scope
from qnn_llama.model.blocks.mlp import mlp
from qnn_llama.model.config import Layer, Limit, ModelConfig
from qnn_llama.model.decoder import head, hidden_input
from qnn_llama.model.graph import GraphBuilder
from qnn_llama.model.ports import LOGITS, Port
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


@pytest.mark.parametrize("width", [1, 16, 128])
def test_clipping_holds_beside_the_ops_that_the_compiler_fuses_it_with(width, tmp_path):
    """A whole MLP and the head, at sizes that are cut into tiles."""
    names = ("layers.0.gate_proj", "layers.0.up_proj", "layers.0.down_proj", "head")
    limits = tuple(Limit(name, 0.01, 0.008) for name in names)
    config = ModelConfig(
        "gemma", 2048, 256, 2048, 1, 1, 256, 8, 1e-6, (), (Layer(None),), "gelu_tanh", limits=limits
    )
    scope, random = Scope(replace(config, logit_softcap=3.0), width, 0), np.random.default_rng(0)
    x = hidden_input(scope, 0)
    logits = head(scope, mlp(scope, x, 0), range(2048))
    scope.graph.output(LOGITS, scope.graph.reshape(logits, (width, 8, 4, 64)))
    graph, shapes = scope.graph.finish("clipped"), config.weight_shapes()
    weights = {"final_norm.weight": np.ones(256, np.float32)}
    for name in (f"{name}.weight" for name in names):
        real = random.normal(0, shapes[name][1] ** -0.5, shapes[name]).astype(np.float32)
        weights[name] = round_to_nearest(torch.from_numpy(real), "int2")
    encodings = {t.encoding_name: Encoding.covering(-8, 8, "uint16").aligned() for t in graph.tensors()}
    encodings["capped_logits.tanh@head"] = Encoding("uint16", 2**-15, 2**15)
    inputs = {x.name: random.normal(0, 1, x.shape).astype(np.float32)}
    emulated, simulated = emulated_and_simulated(graph, weights, encodings, inputs, "SM8750", tmp_path)
    assert simulated["logits"].max() == pytest.approx(3 * np.tanh(1.016 / 3), abs=1e-3)
    assert np.abs(emulated["logits"] - simulated["logits"]).max() < 0.05
