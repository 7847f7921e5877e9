"""verify's stages for the image encoder. They run one tile, since the emulator takes minutes for a real one."""

import inspect

import torch

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import encoder_file
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.checkpoint.encoder import named_weights
from qnn_llama.errors import UsageError
from qnn_llama.evaluation.quality.streaming import Simulation, relative_error
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.evaluation.verify.float_check import load_reference
from qnn_llama.evaluation.verify.probes import with_one_graph_from
from qnn_llama.model.encoder import encoder_graph
from qnn_llama.model.ports import HIDDEN_OUT
from qnn_llama.model.pytorch.interpreter import FloatWeights, Interpreter, Values
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.synthetic_images import synthetic_images
from qnn_llama.quantizers.rounding.encoder import rotated_block
from qnn_llama.quantizers.transforms.rotation import Rotation
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.images.tiles import cut_tiles, patch_rows

# All are errors as shares of an embedding's length.
_FLOAT_TOLERANCE, _LARGEST_BLOCK_ERROR, _LARGEST_SIM_ERROR, _LEAST_ENGINE_LIMIT = 1e-3, 0.1, 0.25, 0.02


class EncoderCheck:
    """Call its stages in order: the engine's limit comes from how far sim is from float."""

    def __init__(self, bundle: Bundle, checkpoint: Checkpoint, progress: Progress) -> None:
        assert checkpoint.encoder
        self._bundle, self._checkpoint, self._progress = bundle, checkpoint, progress
        self._encoder, self._config = checkpoint.encoder, checkpoint.encoder.config
        format = self._config.format
        self._tile = cut_tiles(synthetic_images(format.side)[1], format)[1][-1]
        self._patches = torch.from_numpy(patch_rows(self._tile, format))
        self._sim_error = 0.0

    def against_transformers(self) -> Check:
        if isinstance(reference := load_reference(self._checkpoint), str):
            return Check("encoder float", "skipped", reference)
        normal = self._encoder.pixels
        centred = torch.tensor(self._tile) * normal.factor - torch.tensor(normal.mean)
        pixels = (centred / torch.tensor(normal.deviation)).permute(2, 0, 1)[None]
        if "pixel_attention_mask" in inspect.signature(reference.get_image_features).parameters:
            pixels = pixels[None]  # such a model takes a list of tiles for each conversation
        expected = reference.get_image_features(pixel_values=pixels).pooler_output[0] * self._encoder.scale
        del reference
        hidden = self._patches
        for index in range(self._config.blocks):
            hidden = self._float_block(index, named_weights(index, self._encoder.block(index)), hidden)
        detail = f"differs from transformers by {(error := _worst_row(expected, hidden[0, 0])):.1e}"
        if error <= _FLOAT_TOLERANCE:
            return Check("encoder float", "passed", detail)
        return Check("encoder float", "failed", detail, "image encoder")

    def against_float(self, rotation: Rotation | None) -> Check:
        """`rotation` is the decoder's."""
        bundle, exact, ours = self._bundle, self._patches, self._patches
        simulation = Simulation(bundle.config, bundle.weights, bundle.encodings)
        advance = self._progress.stage("Comparing the image encoder on sim with float", self._config.blocks)
        own_errors = []
        for index in range(self._config.blocks):
            graph = encoder_graph("block", self._config, range(index, index + 1))
            block = Interpreter(graph, simulation.weights(encoder_file(index)), bundle.encodings)
            alone, ours = (_run(block, each) for each in (exact, ours))
            exact = self._float_block(index, rotated_block(self._encoder, index, rotation), exact)
            own_errors.append(relative_error(exact, alone))
            advance()
        self._sim_error, error = _worst_row(exact, ours), relative_error(exact, ours)
        detail = f"an image's embeddings are {error:.1%} off float"
        wrong = [index for index, own in enumerate(own_errors) if not own <= _LARGEST_BLOCK_ERROR]
        if not wrong and error <= _LARGEST_SIM_ERROR:
            return Check("encoder sim", "passed", detail)
        index = wrong[0] if wrong else own_errors.index(max(own_errors))
        detail += f"; block {index} alone is off by {own_errors[index]:.1%}"
        return Check("encoder sim", "failed", detail, f"encoder block {index}")

    def against_sim(self, sim: Engine, engine: Engine) -> Check:
        stage, limit = f"encoder {engine.name}", _LEAST_ENGINE_LIMIT + 2 * self._sim_error
        advance = self._progress.stage(f"Comparing the image encoder on {engine.name} with sim", 1)
        expected = torch.from_numpy(sim.encode_tile(self._patches.numpy()))

        def error_on(other: Engine) -> float:
            return _worst_row(expected, torch.from_numpy(other.encode_tile(self._patches.numpy())))

        try:
            error = error_on(engine)
        except UsageError as refusal:
            return Check(stage, "skipped", str(refusal))
        advance()
        detail = f"an image's embeddings are up to {error:.1%} off sim (limit {limit:.1%})"
        if error <= limit:
            return Check(stage, "passed", detail)
        calls = sim.plan.encoder
        if len(calls) > 1 and isinstance(engine, Engine):
            wrong = tuple(c for c in calls if not error_on(with_one_graph_from(sim, engine, c)) <= limit)
            calls = wrong or calls
        graphs = tuple(call.graph for call in calls)
        return Check(stage, "failed", f"in {' or '.join(graphs)}, {detail}", "image encoder", None, graphs)

    def _float_block(self, index: int, weights: Values, hidden: torch.Tensor) -> torch.Tensor:
        graph = encoder_graph("block", self._config, range(index, index + 1))
        return _run(Interpreter(graph, FloatWeights(weights)), hidden)


def _run(block: Interpreter, hidden: torch.Tensor) -> torch.Tensor:
    return block({block.graph.inputs[0].name: hidden})[HIDDEN_OUT.name]


def _worst_row(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max())
