"""A rough head: the head's matrix cut to half its rank, at 4 bits, which is good enough to find the likely ids.

Of all matrices of that rank, it is the nearest to the head on inputs like the calibration text's. runner/shortlist.py
says how it is used.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from qnn_llama.model.config import FINAL_NORM, HEAD, ROUGH_HEAD, ROUGH_IN, ModelConfig
from qnn_llama.model.decoder import head_graph, rough_rank
from qnn_llama.model.pytorch.interpreter import FloatWeights, Interpreter
from qnn_llama.model.pytorch.samples import vocabulary_blocks
from qnn_llama.model.quantized import Encoding, Matrix, Range, Weight
from qnn_llama.model.steps import Floats
from qnn_llama.quantizers.products import add_square, factor, mirrored
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.rounding.grids import Grid, round_to_nearest
from qnn_llama.quantizers.transforms.rotation import Rotation
from qnn_llama.runner.shortlist import LEVELS, STEPS

SHORTEST_LIST = 1024
_LONGEST_SHARE = 16  # a list is at most this part of the vocabulary, or a head saves too little
_FEWEST_IDS = 16 * SHORTEST_LIST
_TRIAL_SAMPLES = 3  # of the calibration text. They aren't fitted to, and tell how long the list must be
_COVERED, _MARGIN = 0.998, 3  # the list is 3 times as long as that share of their likeliest tokens need
_SHRINKAGE = 0.2  # of the typical direction's variance, which every direction gets for text of other kinds
_GAUSSIAN_STEP = 0.335  # the best step of 16 levels, in standard deviations


@dataclass(frozen=True)
class RoughHead:
    weights: dict[str, Weight]
    ranges: dict[str, Range]
    shortlist: int


def can_have_rough_head(config: ModelConfig, recipe: Recipe) -> bool:
    """The CPU repeats the arithmetic of an 8-bit head on 16-bit inputs."""
    usual = (recipe.matrices["head"], recipe.activations["head"]) == ("int8", "uint16")
    return usual and config.vocab_size >= _FEWEST_IDS


def head_inputs(config: ModelConfig, head: Mapping[str, Weight], hidden: torch.Tensor) -> torch.Tensor:
    """The last layer's output [1, 1, T, E] as what the head's matrix multiplies, [T, E]."""
    return torch.rms_norm(
        hidden[0, 0].cpu(), hidden.shape[3:], torch.as_tensor(head[FINAL_NORM]), config.norm_eps
    )


def centred_blocks(config: ModelConfig, matrix: Weight) -> Iterator[torch.Tensor]:
    """A head's rows, less their mean. That shifts all logits alike, and would take up precision."""
    assert isinstance(matrix, Matrix)
    mean = torch.from_numpy(matrix.rows(slice(None, None, 16)).real()).mean(0)
    return (torch.from_numpy(matrix.rows(rows).real()).sub_(mean) for rows in vocabulary_blocks(config))


def fit_rough_head(
    config: ModelConfig, head: Mapping[str, Weight], inputs: Sequence[torch.Tensor]
) -> RoughHead | None:
    """`inputs` are each sample's head_inputs. None if the list would have to be too long."""
    stride = max(2, len(inputs) // _TRIAL_SAMPLES)
    trial = torch.cat(list(inputs[::stride][:_TRIAL_SAMPLES]))
    fitted = torch.cat(
        [rows for n, rows in enumerate(inputs) if n % stride or n >= stride * _TRIAL_SAMPLES] or [trial]
    )
    into, out_of = _factors(config, head[HEAD], fitted)
    first = round_to_nearest(into, "int8")
    second = Matrix.stacked([_rounded(rows @ out_of) for rows in centred_blocks(config, head[HEAD])])

    reduced = trial @ torch.from_numpy(first.real()).T
    rough = torch.cat(
        [
            factor(reduced) @ factor(torch.from_numpy(second.rows(rows).real())).T
            for rows in vocabulary_blocks(config)
        ],
        1,
    )
    best = torch.cat(
        [factor(trial) @ factor(rows).T for rows in centred_blocks(config, head[HEAD])], 1
    ).argmax(1, keepdim=True)
    places = (rough >= rough.gather(1, best)).sum(1).float()
    needed = -(-int(_MARGIN * places.quantile(_COVERED)) // SHORTEST_LIST) * SHORTEST_LIST
    if needed > max(SHORTEST_LIST, config.vocab_size // _LONGEST_SHARE):
        return None
    seen = {"rough_hidden": reduced, "rough_logits": rough}
    ranges = {
        name: Range((0.0, 0.0), (float(values.min()), float(values.max()))) for name, values in seen.items()
    }
    return RoughHead({FINAL_NORM: head[FINAL_NORM], ROUGH_IN: first, ROUGH_HEAD: second}, ranges, needed)


def _factors(config: ModelConfig, matrix: Weight, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[rank, E] and [E, rank], such that the head is near head @ second @ first."""
    variances, directions = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
    spreads = (
        variances.clamp(min=0) + _SHRINKAGE * variances[-min(len(inputs), len(variances)) :].median() + 1e-12
    ).sqrt()
    colouring = directions * spreads  # from uncorrelated inputs of unit size to the real ones
    gram = None
    for rows in centred_blocks(config, matrix):
        gram = add_square(gram, factor(rows) @ factor(colouring))
    assert gram is not None
    energies, kept = (part[..., -rough_rank(config) :] for part in torch.linalg.eigh(mirrored(gram).double()))
    # Rounding costs least if each factor takes half of a direction's size, and the directions are then mixed.
    halves, mix = (energies / energies.mean()).clamp(min=1e-12) ** 0.25, Rotation(rough_rank(config))
    return mix(((directions / spreads) @ kept * halves).float()).T.contiguous(), mix(
        (colouring @ kept / halves).float()
    )


def _rounded(rows: torch.Tensor) -> Matrix:
    grid = Grid(4, (_GAUSSIAN_STEP * rows.square().mean(1).sqrt()).clamp(min=1e-12))
    return grid.matrix(grid.nearest(rows))


def scoring_tables(config: ModelConfig, encodings: Mapping[str, Encoding]) -> dict[str, Floats]:
    """What the CPU needs beside the head's matrix."""
    graph = head_graph("head", config, range(1 << 16), width=1)
    at, product = next((at, node) for at, node in enumerate(graph.nodes) if node.op == "linear")
    source, target = (encodings[tensor.encoding_name] for tensor in (*product.inputs, *product.outputs))
    values = torch.from_numpy(target.decode(torch.arange(1 << 16).numpy())).view(product.outputs[0].shape)
    rest = graph.cut([at + 1])[1]
    (levels,) = Interpreter(rest, FloatWeights({}), encodings)({product.outputs[0].name: values}).values()
    steps = torch.tensor([source.scale, target.scale, target.zero_point])
    return {LEVELS: levels.flatten().numpy(), STEPS: steps.numpy()}
