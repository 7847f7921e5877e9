"""The backward pass, against autograd through transformers' own model."""

import pytest
import torch

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.quantizers.products import precision
from qnn_llama.quantizers.recipes.methods import choose_methods
from qnn_llama.quantizers.recipes.recipe import resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from qnn_llama.quantizers.rounding import sensitivity
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from support.logits import some_ids

IDS = some_ids(40)


def first_layers_moments(checkpoint, effort, scratch):
    model = TransformedModel(open_checkpoint(checkpoint), {})
    methods = choose_methods(model.config, resolve(model.config, [find_scheme("16a4w_block")]), effort)
    samples, cpu = [Sample(tuple(IDS))], torch.device("cpu")
    with torch.no_grad(), precision(quick=False):
        *_, first = sensitivity.measure_sensitivity(model, samples, scratch, cpu, methods, None)
    return {name.removeprefix("layers.0."): moment for name, moment in first.output_moments.items()}


@pytest.mark.parametrize(("effort", "more"), [("fast", set()), ("best", {"o_proj", "down_proj"})])
def test_the_residual_streams_curvature_takes_a_higher_effort(checkpoint, tmp_path, effort, more):
    assert first_layers_moments(checkpoint, effort, tmp_path).keys() == {"q_proj", "k_proj"} | more


def test_it_is_the_moment_of_the_gradients_that_transformers_gives(
    checkpoint, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(sensitivity, "_drawn_tokens", lambda logits, _: logits.argmax(1))
    outputs, down = [], reference.model.layers[0].mlp.down_proj
    with (
        down.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
        torch.enable_grad(),
    ):
        logits = reference(torch.tensor([IDS])).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, logits.argmax(1), reduction="sum")
    rows = torch.autograd.grad(loss, outputs)[0][0]
    expected = (rows / rows.norm(dim=1, keepdim=True)).T @ rows
    assert torch.allclose(
        first_layers_moments(checkpoint, "best", tmp_path)["down_proj"][0], expected, atol=1e-3
    )
