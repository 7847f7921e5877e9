from types import SimpleNamespace

import pytest
import torch

from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.transforms.balancing import ChannelStatistics, choose_scales


@pytest.mark.parametrize(
    ("format", "spike", "shrunk_by"),
    [
        ("int8", 48, 3),
        ("int4_block32", 48, 1),
        ("int4_block32", 256, 2),
        ("int4_block32", 900, 4),
        ("int4", 900, 1),
    ],
)
def test_a_spiking_neuron_is_shrunk_as_far_as_its_column_can_grow(format, spike, shrunk_by):
    gated, seen = torch.ones(1, 1, 9, 32), ChannelStatistics()
    gated[0, 0, 0, 5] = spike
    seen.record("gated", gated)
    recipe = Recipe({"layers.0.down_proj": format}, {"layers.0.down": "uint16"})
    weights = {"layers.0.down_proj.weight": torch.ones(8, 32)}
    scales = choose_scales(SimpleNamespace(gated_mlp=True), 0, weights, seen, recipe=recipe)["gated"]
    assert scales.tolist() == pytest.approx([shrunk_by if channel == 5 else 1 for channel in range(32)])
