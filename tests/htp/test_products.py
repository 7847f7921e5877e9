"""Single matrix products on the emulator, at sizes and encodings that tiny models don't have."""

from contextlib import closing

import numpy as np
import pytest
import torch

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.manifest import Binary
from qnn_llama.bundle.weights import save_weights
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.worker import Worker
from qnn_llama.model.graph import GraphBuilder
from qnn_llama.model.layout import Stage
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import Port
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import Interpreter
from qnn_llama.model.quantized import Encoding
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.runner.engines.compiled import CompiledBackend

pytestmark = pytest.mark.htp
# format, outputs, inputs, tokens
PRODUCTS = [
    *(("int4_block32", 64, inputs, 16) for inputs in (32, 96, 288, 576, 1152, 4864, 11008)),
    *(("int4_block16", 64, inputs, 16) for inputs in (32, 96, 576, 1152, 4864)),
    *(("int4", 64, inputs, 16) for inputs in (48, 50, 1536)),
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
    graph, stage = builder.finish("products"), Stage("layers", 0, 1)
    save_weights(tmp_path / "weights", weights)
    job = CompileJob([graph], encodings, [tmp_path / "weights"], chip, share_weights=False)
    binary = Binary(soc, stage, "products.bin", False, *compile_binary(job, tmp_path / "products.bin"))
    with closing(Emulator(tmp_path)) as emulator:
        write_program(binary, tmp_path, program_path(tmp_path, binary), Worker(), shared_buffer=False)
        backend = CompiledBackend([binary], emulator.execute, None)
        outputs = backend.run(Call(stage.name, graph.name), lambda port: inputs[port.name])
    emulated = {port.name: value for port, value in outputs.items()}
    simulate = Interpreter(graph, QuantizedWeights(weights.items(), half=False), encodings)
    simulated = simulate({name: torch.from_numpy(value) for name, value in inputs.items()})
    for number, product in enumerate(PRODUCTS):
        limit = 1.01 * encodings[y.encoding_name].scale
        if chip.hexagon < 73:  # these add an offset to each channel, of up to a step and 16 output codes
            step = 256 * encodings[x.encoding_name].scale * weights[f"m{number}.weight"].scales
            limit = 17 * limit + 1.01 * step
        assert (np.abs(emulated[f"y{number}"] - simulated[f"y{number}"].numpy()) <= limit).all(), product
