from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.evaluation.quality.streaming import float_head, float_layers
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.quantized import Encoding
from qnn_llama.quantizers.calibration.encodings import choose_encoding
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.products import add_square, mirrored
from qnn_llama.quantizers.recipes.methods import Methods
from qnn_llama.quantizers.recipes.recipe import resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from qnn_llama.quantizers.rounding import gptq
from qnn_llama.quantizers.rounding.correction import InputStatistics
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.quantizers.transforms.rotation import Rotation
from qnn_llama.quantizers.transforms.transformed import TransformedModel, measure_transforms
from support import tiny
from support.families import FAMILIES
from support.logits import some_ids, worst_error


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(count, size, seed):
    return normal(count, size, seed=seed) @ (
        normal(size, size, seed=seed + 1) * torch.logspace(0, -1.5, size)[:, None]
    )


@given(st.floats(-1e4, 0), st.floats(0, 1e4), st.sampled_from(["uint8", "uint16"]), st.booleans())
def test_an_encoding_holds_its_range_and_an_exact_zero(low, high, dtype, symmetric):
    encoding = Encoding.covering(low, high, dtype, symmetric=symmetric)
    values = np.array([low, high, (low + high) / 2, 0], np.float32)
    decoded = encoding.decode(encoding.encode(values))
    assert np.abs(decoded - values).max() <= 0.52 * encoding.scale
    assert decoded[3] == 0


@given(st.integers(2, 130))
def test_a_rotation_of_any_size_is_orthogonal_and_flattens_the_peak(size):
    peak = torch.eye(size)[size // 2] * 1000 + normal(size)
    rotation = Rotation(size, peak)
    matrix = rotation(torch.eye(size))
    assert torch.allclose(matrix @ matrix.T, torch.eye(size), atol=1e-4)
    assert torch.allclose(rotation(peak), peak.norm() / size**0.5, rtol=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_rotation_and_balancing_leave_the_function_alone(family, tmp_path):
    reference, sample = FAMILIES[family](), Sample(tuple(some_ids(24)))
    checkpoint = open_checkpoint(tiny.save_checkpoint(tmp_path, reference))
    methods = Methods(tokens=24, rotation=True, balancing=True)
    recipe = resolve(checkpoint.config, [find_scheme("16a8w")])
    settings = measure_transforms(checkpoint, [sample], methods, recipe, lambda: None)
    model = TransformedModel(checkpoint, settings)
    *_, (hidden,) = float_layers(model, [sample])
    assert not torch.allclose(
        model.layer(0)["layers.0.up_proj.weight"], checkpoint.tensor("layers.0.up_proj.weight")
    )
    assert worst_error(tiny.reference_logits(reference, sample.ids), float_head(model, hidden).numpy()) < 1e-4


@pytest.mark.parametrize(
    ("format", "decibels"),
    [("int4", 18.5), ("int4_block32", 20.5), ("int8", 42), ("int16", 89), ("float16", 70)],
)
def test_rounding_is_as_fine_as_the_format_allows(format, decibels):
    weight = normal(64, 256)
    weight[3] = 0
    matrix = round_to_nearest(weight, format)
    assert 20 * np.log10(np.linalg.norm(weight) / np.linalg.norm(matrix.real() - weight.numpy())) > decibels
    assert matrix.bits > 4 or (matrix.codes.min(), matrix.codes.max()) == (-8, 7)
    assert matrix.block_scales is None or 1 <= matrix.block_scales.min() <= matrix.block_scales.max() <= 16


@pytest.mark.parametrize("format", ["int4", "int4_block32", "int8"])
def test_gptq_beats_rounding_and_output_curvature_beats_gptq(format):
    weight, inputs, gradients = normal(96, 160), correlated(2000, 160, 1), correlated(2000, 96, 3)
    curvature = gptq.Curvature(inputs.T @ inputs, blocked="block" in format)

    def loss(matrix):
        return float((gradients @ (torch.from_numpy(matrix.real()) - weight) @ inputs.T).square().mean())

    one_sided = loss(gptq.quantize(weight, format, curvature))
    assert one_sided < 0.5 * loss(round_to_nearest(weight, format))
    assert (
        loss(gptq.quantize(weight, format, curvature, gptq.Curvature(gradients.T @ gradients, 0.7)))
        < 0.7 * one_sided
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", ["int4_block16", "int4_block32"])
def test_a_spiking_neurons_column_comes_out_nearly_exact(format, seed):
    """No other column can make up for its error, since none is awake with it."""
    weight, energies, column = normal(256, 192, seed=seed), 1 + normal(192, seed=9).abs(), 47 * seed + 5
    weight[:, column] *= 4
    energies[column] = 1e5
    matrix = gptq.quantize(weight, format, gptq.Curvature(energies.diag(), blocked=True))
    errors, plain = (np.square(m.real() - weight.numpy()) for m in (matrix, round_to_nearest(weight, format)))
    assert errors[:, column].mean() < 0.5 * plain[:, column].mean()
    others = np.arange(192) // 32 != column // 32
    assert errors[:, others].mean() < 1.05 * plain[:, others].mean()


def test_gptq_copes_with_inputs_that_calibration_never_saw():
    weight, inputs = normal(8, 64), normal(10, 64)
    inputs[:, :5] = 0
    for moment in (inputs.T @ inputs, torch.zeros(64, 64)):
        assert (
            np.abs(gptq.quantize(weight, "int8", gptq.Curvature(moment)).real() - weight.numpy()).max() < 0.2
        )


def test_correction_undoes_a_systematic_drift_of_the_input():
    weight, exact = normal(16, 32), normal(4000, 32, seed=1)
    drifted = exact @ (torch.eye(32) + 0.02 * normal(32, 32, seed=2))
    seen = InputStatistics()
    for ours, theirs in zip(drifted.split(500), exact.split(500), strict=True):
        seen.add(ours, theirs - ours)
    before, after = ((drifted @ w.T - exact @ weight.T).norm() for w in (weight, seen.corrected(weight)))
    assert after < 0.55 * before


def test_correction_doesnt_fit_noise():
    weight, seen = normal(64, 100), InputStatistics()
    for seed in range(4):
        seen.add(normal(100, 100, seed=seed + 1), normal(100, 64, seed=seed + 9), of_output=True)
    # A plain least-squares fit would change each row by a length of about 0.58.
    assert (seen.corrected(weight) - weight).norm(dim=1).mean() < 0.1


@pytest.mark.parametrize("size", [7, 512, 1100])
def test_a_moment_summed_by_stripes_is_the_whole_moment(size):
    first, second = normal(20, size), normal(30, size, seed=1)
    moment = mirrored(add_square(add_square(None, first), second))
    assert torch.allclose(moment, first.T @ first + second.T @ second, rtol=0.02, atol=0.3)  # maybe bfloat16


@pytest.mark.parametrize(("peak", "kept"), [(4, 4), (8, 5), (20, 10)])
def test_only_8_bit_values_give_up_their_rare_peaks(peak, kept):
    values, recorder = normal(1, 1, 500, 200).clamp(-3.9, 3.9), RangeRecorder()
    values[0, 0, 7, 7] = peak
    for kind in ("query", "value"):
        recorder.observer(Sample((0,) * 500))(SimpleNamespace(quantity=kind), values)

    def reach(kind, dtype):
        return choose_encoding(None, recorder.ranges(), kind, dtype).bounds[1]

    assert [reach("value", "uint8"), reach("query", "uint8")] == pytest.approx([kept, peak], rel=0.02)
    assert reach("value", "uint16") > peak
