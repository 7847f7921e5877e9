"""How a size budget is spent."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.quantizers.recipes.budget import budget_bytes, promote
from qnn_llama.quantizers.recipes.recipe import npu_weight_bytes, resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from qnn_llama.quantizers.recipes.rules import Rules

# Every layer's matrix is 64 by 64: 2,432 bytes in blocks of 32, 2,560 in blocks of 16, and 4,352 in 8 bits.
CONFIG = ModelConfig("llama", 256, 64, 64, 4, 4, 16, 512, 1e-5, (Rope(16),), (Layer(),) * 2)
BLOCKED = resolve(CONFIG, [find_scheme("16a4w_block")])
NAMES = [name for name in BLOCKED.matrices if name.startswith("layers.")]
LEAST = npu_weight_bytes(CONFIG, BLOCKED.matrices)
LADDER = ["int4_block32", "int4_block16", "int8"]


@given(st.lists(st.floats(1e-6, 1), min_size=14, max_size=14, unique=True), st.integers(0, 30_000))
def test_it_is_filled_and_never_passed_and_costlier_matrices_come_first(costs, room):
    matrices = promote(CONFIG, BLOCKED, dict(zip(NAMES, costs, strict=True)), LEAST + room).matrices
    left = LEAST + room - npu_weight_bytes(CONFIG, matrices)
    rungs = [LADDER.index(matrices[name]) for _, name in sorted(zip(costs, NAMES, strict=True))]
    assert left >= 0 and rungs == sorted(rungs)
    assert rungs[0] == 2 or left < (128, 1792)[rungs[0]]


@pytest.mark.parametrize(("cost", "expected"), [(3, "int4_block16"), (6, "int8")])
def test_8_bits_go_before_the_others_half_blocks_only_if_they_save_more_for_a_byte(cost, expected):
    costs = dict.fromkeys(NAMES, 1.0) | {NAMES[5]: cost}
    assert promote(CONFIG, BLOCKED, costs, LEAST + 1920).matrices[NAMES[5]] == expected


def test_a_scheme_without_blocks_gets_none():
    recipe = resolve(CONFIG, [find_scheme("16a4w")])
    raised = promote(CONFIG, recipe, None, npu_weight_bytes(CONFIG, recipe.matrices) + 3000)
    assert {raised.matrices[name] for name in NAMES} == {"int4", "int8"}


@pytest.mark.parametrize(
    ("rules", "room"),
    [
        (Rules(), 425),
        (Rules(weights={"head": "int8"}), 425),
        (Rules(headroom=0), None),
        (Rules(weights={"*.v_proj": "int4_block32"}), None),
        (Rules(weights={"*.v_proj": "int4_block32"}, headroom=0.5), 17_024),
    ],
)
def test_the_schemes_headroom_yields_to_a_recipe_that_sets_a_layers_format(rules, room):
    recipe = resolve(CONFIG, [find_scheme("16a4w_block"), rules])
    assert budget_bytes(CONFIG, recipe, None) == (room and npu_weight_bytes(CONFIG, recipe.matrices) + room)
