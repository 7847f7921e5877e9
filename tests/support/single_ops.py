"""A graph made by hand, on the emulator and on sim."""

from contextlib import closing

import torch

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.manifest import Binary
from qnn_llama.bundle.weights import save_weights
from qnn_llama.htp.compiler import CompileJob, compile_binary
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.program import program_path, write_program
from qnn_llama.htp.worker import Worker
from qnn_llama.model.layout import Stage
from qnn_llama.model.plan import Call
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import Interpreter
from qnn_llama.runner.engines.compiled import CompiledBackend


def emulated_and_simulated(graph, weights, encodings, inputs, soc, folder):
    """The outputs of each, by name."""
    stage = Stage("layers", 0, 1)
    save_weights(folder / "weights", weights)
    job = CompileJob([graph], encodings, [folder / "weights"], find_chip(soc), share_weights=False)
    binary = Binary(soc, stage, "ops.bin", False, *compile_binary(job, folder / "ops.bin"))
    with closing(Emulator(folder)) as emulator:
        write_program(binary, folder, program_path(folder, binary), Worker(), shared_buffer=False)
        backend = CompiledBackend([binary], emulator.execute, None)
        outputs = backend.run(Call(stage.name, graph.name), lambda port: inputs[port.name])
    simulate = Interpreter(graph, QuantizedWeights(weights.items(), half=False), encodings)
    simulated = simulate({name: torch.from_numpy(value) for name, value in inputs.items()})
    return {p.name: value for p, value in outputs.items()}, {
        n: value.numpy() for n, value in simulated.items()
    }
