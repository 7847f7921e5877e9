import pytest

from qnn_llama import UsageError
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.quantizers.recipes.recipe import matrix_bytes, resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme, read_rules
from qnn_llama.quantizers.recipes.rules import Rules

CONFIG = ModelConfig("llama", 288, 48, 128, 4, 2, 16, 512, 1e-5, (Rope(16),), (Layer(),) * 12)


def test_the_last_matching_pattern_wins():
    rules = Rules(weights={"layers.1.*": "int8", "*.down_proj": "int16"}, activations={"cache": "uint16"})
    recipe = resolve(CONFIG, [find_scheme("16a4w"), rules])
    names = ("layers.1.q_proj", "layers.10.q_proj", "layers.1.down_proj", "head")
    assert [recipe.matrices[name] for name in names] == ["int8", "int4", "int16", "int8"]
    assert recipe.activations["cache"] == "uint16"


def test_blocks_that_dont_divide_a_row_are_left_out_and_it_says_so():
    recipe = resolve(CONFIG, [find_scheme("16a4w_block")])
    assert (recipe.matrices["layers.0.q_proj"], recipe.matrices["layers.0.o_proj"]) == (
        "int4",
        "int4_block32",
    )
    assert "48 inputs" in recipe.notes[0]


def test_sizes_count_codes_and_scales():
    sizes = [matrix_bytes((10, 64), format) for format in ("int4", "int4_block32", "int8", "float16")]
    assert sizes == [360, 380, 680, 1280]


@pytest.mark.parametrize(
    ("scheme", "text", "message"),
    [
        ("16a8w", "weights: {layers.12.*: int4}", "'layers.12.\\*' matches no matrix"),
        ("16a8w", "activations: {layers.0.mlp: uint8}", "matches no region.*layers.0.gate_up"),
        ("16a8w", "weights: {head: int5}", "weights > head"),
        ("16a8w", "weight: {head: int4}", "at weight"),
        ("16a8w", "weights: [", "isn't valid YAML"),
        ("16a8w", "weights:\n  *.q_proj: int4", "quotes"),
        ("16a8w", "", "maps `weights`"),
        ("16a8w", "weights: !!python/object/apply:os.getcwd []", "isn't valid YAML"),
        ("16a8w", "weights: {head: float16}", "float16 throughout"),
        ("16a8w", "activations: {residual: uint8}", "needs 16 bits"),
        ("8a8w", "weights: {layers.0.o_proj: int4_block32}", "layers.0.o uint16"),
        ("8a8w", "widen_above_kl: .nan", "widen_above_kl"),
        ("8a8w", "widen_above_kl: -1", "widen_above_kl"),
        ("16a8w", "weights: {head: int4}\nweights: {embedding: int4}", "'weights' twice"),
        ("16a8w", "weights: {head: int4, '*': int8, head: int16}", "'head' twice"),
    ],
)
def test_a_wrong_recipe_is_refused_with_the_reason(tmp_path, scheme, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve(CONFIG, [find_scheme(scheme), read_rules(tmp_path / "recipe.yaml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['{\r\n\t"weights": {"head": "int4"}\r\n}', "# mine\r\nweights:\r\n  head: int4\r\n"]
)
def test_recipes_read_the_same_however_they_were_saved(tmp_path, text, encoding):
    path = tmp_path / ("recipe.json" if text.startswith("{") else "recipe.yaml")
    path.write_bytes(text.encode(encoding))
    assert read_rules(path) == Rules(weights={"head": "int4"})


def test_a_repeated_key_in_json_is_refused(tmp_path):
    (tmp_path / "recipe.json").write_text('{"weights": {"head": "int4"}, "weights": {}}')
    with pytest.raises(UsageError, match="'weights' twice"):
        read_rules(tmp_path / "recipe.json")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("weights:\n#  head: int4\nactivations:\n  cache: uint8\n", Rules(activations={"cache": "uint8"})),
        ("weights:\n  head: int4\nactivations:\n  # cache: uint8\n", Rules(weights={"head": "int4"})),
        ("# weights:\n#   head: int4\n", Rules()),
    ],
)
def test_a_section_that_is_commented_out_is_empty(tmp_path, text, expected):
    (tmp_path / "recipe.yaml").write_text(text)
    assert read_rules(tmp_path / "recipe.yaml") == expected
