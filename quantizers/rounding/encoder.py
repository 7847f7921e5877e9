"""Quantizes the image encoder a block at a time, and carries the calibration tiles through it.

It has 16-bit activations and, whatever the decoder's scheme, weights of 8 bits or more. It runs once for each
tile, on a thousand rows, so its time goes to arithmetic and narrower weights would save none.
"""

from collections.abc import Iterator, Sequence

import torch

from qnn_llama.checkpoint.encoder import EncoderWeights, named_weights
from qnn_llama.model.encoder import encoder_graph
from qnn_llama.model.ports import HIDDEN_OUT
from qnn_llama.model.pytorch.interpreter import Interpreter, Values
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.quantized import Format, Range, Weight
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.quantizers.transforms.rotation import Rotation

# On top of the usual headroom, as the calibration images may be only synthetic ones.
_HEADROOM = 1.5
_READERS = frozenset({"q_proj", "k_proj", "v_proj", "up_proj"})


def encoder_format(recipe: Recipe) -> Format:
    formats = (format for name, format in recipe.matrices.items() if name.startswith("layers."))
    widest = max(formats, key=bits_of)
    return widest if bits_of(widest) == 16 else "int8"


def rotated_block(encoder: EncoderWeights, index: int, decoder: Rotation | None) -> Values:
    """The same function with its outliers spread, and with its output in the decoder's rotated basis."""
    config, matrices = encoder.config, encoder.block(index)
    # Layer norm subtracts the mean, so it commutes only with a rotation that keeps the constant vector.
    residual = Rotation(config.hidden_size, torch.ones(config.hidden_size))
    heads = Rotation(config.hidden_size // config.num_heads)

    def reads(name: str, rotation: Rotation) -> None:
        matrices[name] = rotation.columns(matrices[name][0]), matrices[name][1]

    def writes(name: str, rotation: Rotation) -> None:
        matrix, bias = matrices[name]
        matrices[name] = rotation.rows(matrix), rotation.columns(bias)

    if index == 0:
        writes("first_norm" if config.first_norm else "patches", residual)
    elif index <= config.num_layers:
        for name in _READERS:
            reads(name, residual)
        writes("v_proj", heads)
        reads("o_proj", heads)
        writes("o_proj", residual)
        writes("down_proj", residual)
    else:
        reads("up_proj" if config.connector_activation else "down_proj", residual)
        if decoder:
            writes("down_proj", decoder)
    return named_weights(index, matrices)


def quantize_encoder(
    encoder: EncoderWeights, decoder: Rotation | None, format: str, tiles: list[torch.Tensor]
) -> Iterator[tuple[dict[str, Weight], dict[str, Range]]]:
    """Yields each block's weights and ranges. At the end, `tiles` holds the embeddings in place of the pixels."""
    for index in range(encoder.config.blocks):
        exact = rotated_block(encoder, index, decoder)
        matrices = {name: round_to_nearest(exact[name], format) for name in exact if name.endswith(".weight")}
        rounded = {name: torch.from_numpy(matrix.real()) for name, matrix in matrices.items()}
        quick, recorder = QuickWeights(rounded), RangeRecorder()
        quick.update({name: tensor for name, tensor in exact.items() if name not in matrices})
        graph = encoder_graph("block", encoder.config, range(index, index + 1))
        for number, tile in enumerate(tiles):
            outputs = Interpreter(graph, quick)({graph.inputs[0].name: tile}, recorder.observer(Sample(())))
            tiles[number] = outputs[HIDDEN_OUT.name]
        ranges = {name: _roomy(seen.first + seen.later) for name, seen in recorder.ranges().items()}
        yield {name: tensor.numpy() for name, tensor in exact.items()} | matrices, ranges


def _roomy(extremes: Sequence[float]) -> Range:
    return Range((0.0, 0.0), (_HEADROOM * min(extremes), _HEADROOM * max(extremes)))
