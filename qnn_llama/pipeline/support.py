"""What each Hexagon version can run."""

from qnn_llama.bundle.chips import Chip
from qnn_llama.errors import UsageError
from qnn_llama.model.blocks import CACHE, STATE
from qnn_llama.model.config import ModelConfig
from qnn_llama.quantizers.recipes.recipe import Recipe, has_blocks, resolve
from qnn_llama.quantizers.recipes.recipe_file import schemes


def fit_to_chip(config: ModelConfig, recipe: Recipe, chip: Chip, cache_bits: int | None) -> Recipe:
    """The recipe with its cache at the width that was asked for, or else one that the chip has."""
    if cache_bits not in (None, 8, 16) or (cache_bits == 8 and recipe.half):
        raise UsageError(f"--cache-bits can't be {cache_bits}. Use 8 or 16; an fp16 model's cache has 16.")
    if cache_bits and not recipe.half:
        recipe = recipe.with_activations({CACHE: "uint8" if cache_bits == 8 else "uint16"})
    if recipe.activations[CACHE] == "uint16" and not chip.has_wide_products:
        if cache_bits:
            raise UsageError(f"{chip} has {hexagon_name(chip)}, with no 16-bit cache. Use --cache-bits 8.")
        recipe = recipe.with_activations({CACHE: "uint8"})
    if missing := _missing(config, recipe, chip):
        recipes = {name: resolve(config, [rules]) for name, rules in schemes().items()}
        working = [name for name, each in recipes.items() if not _missing(config, each, chip)]
        remedy = f"These schemes work on it: {', '.join(working)}" if working else "Choose a newer chip"
        raise UsageError(f"{chip}, with {hexagon_name(chip)}, lacks {missing}. {remedy}.")
    return recipe


def check_adapters_fit(chip: Chip, recipe: Recipe) -> None:
    if not chip.has_wide_products and not recipe.half:
        raise UsageError(
            f"{chip} has {hexagon_name(chip)}, which can't multiply by an adapter's 16-bit matrices. "
            "For this chip, export each adapter as a model of its own."
        )


def check_encoder_fits(chip: Chip, recipe: Recipe) -> None:
    if not chip.has_wide_products and not recipe.half:
        raise UsageError(
            f"{chip} has {hexagon_name(chip)}, which can't run the image encoder's 16-bit attention. "
            "For this chip, export the text model alone with --image-size 0."
        )


def hexagon_name(chip: Chip) -> str:
    """Where the fault may be the compiler's, the name says so."""
    return f"Hexagon v{chip.hexagon}" + " as QAIRT 2.51 compiles for it" * (chip.hexagon >= 85)


def _missing(config: ModelConfig, recipe: Recipe, chip: Chip) -> str | None:
    formats = {format for name, format in recipe.matrices.items() if name != "embedding"}
    half_state = recipe.activations.get(STATE) == "float16"
    if config.delta and not (chip.has_half if half_state else chip.has_wide_products):
        return "the arithmetic that linear attention needs"
    if (recipe.half or half_state) and not chip.has_half:
        return "float16"
    if "int16" in formats and not chip.has_wide_products:
        return "16-bit weights"
    if any(map(has_blocks, formats)) and not chip.has_blocks:
        return "4-bit weights in blocks"
    return None
