"""Schemes and users' overrides, resolved to a format for every matrix and a type for every region."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

from qnn_llama.errors import UsageError
from qnn_llama.model.blocks import ATTENTION, CACHE, RESIDUAL, STATE
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import layer_regions, model_states
from qnn_llama.model.plan import Plan
from qnn_llama.model.quantized import DataType, Format
from qnn_llama.quantizers.recipes.rules import Rules

Value = TypeVar("Value")
BLOCK_GROUP = 32  # the HTP silently gets blocked weights wrong unless a row's length is a multiple of this
MIXED_WIDE_SHARE = 0.25  # of a mixed head's rows, those with 8 bits


@dataclass(frozen=True)
class Recipe:
    matrices: dict[str, Format]
    activations: dict[str, DataType]
    widen_above_kl: float | None = None
    notes: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # the matrices that have the checkpoint's own codes
    headroom: float = 0.0  # as in `Rules`

    @property
    def half(self) -> bool:
        return self.activations[RESIDUAL] == "float16"

    @property
    def lowest_bits(self) -> int:
        """Of the layers' matrices that are rounded here."""
        names = (name for name in self.matrices if name.startswith("layers.") and name not in self.kept)
        return min((bits_of(self.matrices[name]) for name in names), default=16)

    @property
    def narrow(self) -> bool:
        """Whether any layer computes in 8 bits."""
        return "uint8" in (
            dtype for region, dtype in self.activations.items() if region.startswith("layers.")
        )

    def with_activations(self, types: Mapping[str, DataType]) -> "Recipe":
        return replace(self, activations=self.activations | dict(types))


def bits_of(format: str) -> int:
    if format == "mixed":
        return 8
    return int(format.partition("_")[0].removeprefix("float").removeprefix("int"))


def block_of(format: str) -> int | None:
    return int(format.partition("_block")[2] or 0) or None


def has_blocks(format: str) -> bool:
    return format == "mixed" or block_of(format) is not None


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name.removesuffix(".weight"): s for name, s in config.weight_shapes().items() if len(s) == 2}


def by_width(shape: tuple[int, ...], format: str) -> list[tuple[tuple[int, ...], str]]:
    """The shape and format of each part of a matrix. Only a mixed one has two."""
    if format != "mixed":
        return [(shape, format)]
    wide = int(shape[0] * MIXED_WIDE_SHARE)
    return [((wide, shape[1]), "int8"), ((shape[0] - wide, shape[1]), "int4_block32")]


def matrix_bytes(shape: tuple[int, ...], format: str) -> int:
    """Codes at their width, 4 bytes for each row's scale and 1 for each block's."""
    rows, columns = shape
    if format == "mixed":
        return sum(matrix_bytes(*part) for part in by_width(shape, format))
    block = block_of(format)
    scales = 0 if format == "float16" else 4 + (columns // block if block else 0)
    return rows * (columns * bits_of(format) // 8 + scales)


def npu_weight_bytes(config: ModelConfig, matrices: Mapping[str, Format]) -> int:
    """Every matrix but the embedding, which stays on the CPU."""
    shapes = matrix_shapes(config)
    return sum(matrix_bytes(shapes[name], format) for name, format in matrices.items() if name != "embedding")


def embedding_bytes(config: ModelConfig, recipe: Recipe) -> int:
    return matrix_bytes(matrix_shapes(config)["embedding"], recipe.matrices["embedding"])


def cache_bytes(plan: Plan, dtype: DataType, context: int, layers: Container[int] | None = None) -> int:
    """Of one conversation's caches, which have this type, and its states, in all layers or some."""
    width = 1 if dtype == "uint8" else 2
    sizes = [
        (each.layer, width * math.prod(each.shape(each.ring(context) or context))) for each in plan.caches
    ]
    sizes += [(state.layer, 2 * math.prod(state.shape)) for state in plan.states]
    return sum(size for layer, size in sizes if layers is None or layer in layers)


def resolve(
    config: ModelConfig, recipes: Sequence[Rules], stored_bits: Mapping[str, int | None] | None = None
) -> Recipe:
    """The first of `recipes` is a scheme. `stored_bits` are a checkpoint's `quantized_bits`."""
    shapes, (scheme, *overrides) = matrix_shapes(config), recipes
    regions = [RESIDUAL, ATTENTION, CACHE, "head", *([STATE] if model_states(config) else [])]
    for index in range(len(config.layers)):
        regions += [f"layers.{index}.{region}" for region in layer_regions(config, index)]
    if config.pooling:  # it has no head, and so no logits to measure sensitivity by
        if any(rules.headroom for rules in overrides):
            raise UsageError("headroom is for a model that generates text, and this one pools. Leave it out.")
        weights = {k: v for k, v in scheme.weights.items() if k != "head"}
        scheme = scheme.model_copy(update={"weights": weights, "headroom": None})
    stored_bits = stored_bits or {}
    own = _own_formats(scheme, stored_bits)
    if own and scheme.weights.get("head") == "mixed":  # its 4-bit rows need the rotation that this rules out
        scheme = scheme.model_copy(update={"weights": scheme.weights | {"head": "int8"}})
    recipes = [scheme, _for_states(config, scheme), Rules(weights=own), *overrides]
    matrices = _apply([rules.weights for rules in recipes], list(shapes), "matrix")
    activations = _apply([rules.activations for rules in recipes], regions, "region")
    thresholds = [rules.widen_above_kl for rules in recipes if rules.widen_above_kl is not None]
    fitted = {name: _fitted(format, shapes[name][1]) for name, format in matrices.items()}
    changes = sorted({(shapes[name][1], matrices[name], fitted[name]) for name in matrices})
    notes = tuple(
        f"Matrices with {columns} inputs can't be {old}, and are {new}."
        for columns, old, new in changes
        if new != old
    )
    kept = tuple(name for name, format in own.items() if fitted[name] == format)
    if kept:
        notes += (f"{len(kept)} matrices keep the checkpoint's own codes and widths, with no rotation.",)
    if again := [name for name in stored_bits if name not in kept and bits_of(fitted[name]) < 16]:
        notes += (
            f"The checkpoint's {again[-1]}"
            + f" and {len(again) - 1} more matrices" * (len(again) > 1)
            + " will be rounded a second time. The unquantized model would lose less.",
        )
    # Whoever sets a layer's format gets that format.
    layers = [name for name in shapes if name.startswith("layers.")]
    patterns = (pattern for rules in overrides for pattern in rules.weights)
    is_set = any(fnmatchcase(name, pattern) for pattern in patterns for name in layers)
    shares = [rules.headroom for rules in (overrides if is_set else recipes) if rules.headroom is not None]
    threshold, headroom = thresholds[-1] if thresholds else None, shares[-1] if shares else 0.0
    recipe = Recipe(fitted, {**activations}, threshold, notes, kept, headroom)
    _check_types(config, recipe)
    return recipe


def _own_formats(scheme: Rules, stored_bits: Mapping[str, int | None]) -> dict[str, Format]:
    """None if the scheme asks for fewer bits than any layer has, or for 16, which lose nothing anyway."""
    formats: dict[int, Format] = {2: "int2", 4: "int4", 8: "int8"}
    usable = {name: bits for name, bits in stored_bits.items() if bits}
    fewest = min((bits for name, bits in usable.items() if name.startswith("layers.")), default=16)
    if not fewest <= bits_of(scheme.weights["*"]) < 16:
        return {}
    # The runtimes read no embedding of 2 bits.
    return {name: formats[max(4, bits) if name == "embedding" else bits] for name, bits in usable.items()}


def _for_states(config: ModelConfig, scheme: Rules) -> Rules:
    """What layers with a state need, whatever the scheme. scripts/bench_states.py measures their drift."""
    if not model_states(config) or scheme.activations["*"] == "float16":
        return Rules()
    deltas = [index for index, layer in enumerate(config.layers) if layer.mixer == "delta"]
    # These have one row for each head, and their errors add up in the state.
    gates = [f"layers.{index}.{name}_proj" for index in deltas for name in "ab"]
    weights: dict[str, Format] = dict.fromkeys(gates if bits_of(scheme.weights["*"]) == 4 else (), "int8")
    return Rules(weights=weights, activations={STATE: "float16" if deltas else "uint16"})


def _apply(layers: Sequence[Mapping[str, Value]], names: list[str], noun: str) -> dict[str, Value]:
    chosen: dict[str, Value] = {}
    for pattern, value in (rule for rules in layers for rule in rules.items()):
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            examples = ", ".join(name for name in names if not name.startswith("layers.") or ".0." in name)
            raise UsageError(f"The recipe's {pattern!r} matches no {noun}. The names go: {examples}, ...")
        chosen |= dict.fromkeys(matches, value)
    return chosen


def _fitted(format: Format, columns: int) -> Format:
    """The nearest format whose blocks, or pairs of 4-bit codes, divide a row."""
    if format == "mixed" or (format == "int2" and columns % 4):
        return "int8" if columns % BLOCK_GROUP else format
    if bits_of(format) != 4 or columns % (BLOCK_GROUP if block_of(format) else 2) == 0:
        return format
    return "int8" if columns % 2 else "int4"


def _check_types(config: ModelConfig, recipe: Recipe) -> None:
    for name, format in recipe.matrices.items():
        if (format == "mixed" and name != "head") or (format == "int2" and name == "embedding"):
            raise UsageError(
                f"{name} can't be {format}: only the head can be mixed, and the embedding has 4 bits or more."
            )
    on_npu = {name: format for name, format in recipe.matrices.items() if name != "embedding"}
    for name, value in [*on_npu.items(), *recipe.activations.items()]:
        if (value == "float16") != recipe.half and (recipe.half or name != STATE):
            raise UsageError(
                f"{name} can't be {value} while the residual stream is {recipe.activations[RESIDUAL]}: "
                "a model is float16 throughout (--ptq fp16) or integers throughout."
            )
    for region in (RESIDUAL, ATTENTION, STATE):
        if recipe.activations.get(region) == "uint8":
            raise UsageError(f"The {region} region needs 16 bits: its values span more than 8 bits can hold.")
    regions = {
        f"layers.{index}.{matrix}": f"layers.{index}.{region}"
        for index in range(len(config.layers))
        for region, matrices in layer_regions(config, index).items()
        for matrix in matrices
    }
    for name, format in on_npu.items():
        region = regions.get(name, "head")
        if recipe.activations[region] == "uint8" and format not in ("int8", "int4"):
            raise UsageError(
                f"The HTP runs {format} weights only on 16-bit activations. Give {region} uint16."
            )
