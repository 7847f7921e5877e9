"""Which algorithms an effort level runs, and on how much text."""

from dataclasses import dataclass, replace

from qnn_llama.data.documents import built_in_articles, built_in_calibration, built_in_paragraphs
from qnn_llama.data.records import Document
from qnn_llama.errors import UsageError
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.config import ModelConfig
from qnn_llama.quantizers.recipes.recipe import Recipe

EFFORTS = {"fast": 1, "best": 2, "max": 4}  # how many times the calibration text of `fast`
_RANGE_TOKENS, _POOLED_TOKENS = 4096, 16384
_STREAM_BYTES = 2 << 30  # at `fast`, for the float and the quantized activations of all calibration tokens
_FAST_TOKENS = 16384
_SMALL_MODEL = 500e6  # weights. It is quick enough to take twice that
_BUILT_IN_TOKENS = 65536  # no tokenizer makes many more of the built-in text


@dataclass(frozen=True)
class Methods:
    tokens: int
    rotation: bool = False
    balancing: bool = False
    gptq_bits: int = 0  # a layer's matrices of at most this many bits get GPTQ
    head_gptq: bool = False
    correction: bool = False
    output_curvature: bool = False
    residual_curvature: bool = False  # also for the matrices that add to the residual stream
    key_rotation: bool = False
    backward_samples: int = 4  # passages on which outliers, sensitivity and curvature are measured
    articles: bool = False  # the last part of the built-in text
    quick_products: bool = True  # in bfloat16, where the processor has it

    def memory_bytes(self, config: ModelConfig) -> int:
        """At the peak, roughly: a layer's weights several times over, the activations, and the head."""
        streams = 4 * (1 + self.correction) * self.tokens * _carried_columns(config)
        layer = layer_working_bytes(config)
        moments = 16 * _widest_input(config) ** 2 if self.gptq_bits else 0
        head_row = max(config.hidden_size * 8 * self.output_curvature, config.embedding_size * 2)
        return streams + max(layer + moments, config.vocab_size * head_row)

    def scratch_bytes(self, config: ModelConfig) -> int:
        backward = len(config.layers) * 512 * self.backward_samples * config.embedding_size
        moments = self.residual_curvature * 2 * len(config.layers) * config.hidden_size**2
        return 4 * (4 * self.tokens * config.embedding_size + self.output_curvature * backward + moments)

    def built_in_documents(self) -> list[Document]:
        more = built_in_paragraphs() if self.gptq_bits else []
        return built_in_calibration() + more + (built_in_articles() if self.articles else [])

    def names(self) -> tuple[str, ...]:
        labels = {
            "rotation": self.rotation,
            "channel balancing": self.balancing,
            "GPTQ": self.gptq_bits,
            "GPTQ on the head": self.head_gptq and not self.gptq_bits,
            "error correction": self.correction,
            "output curvature": self.output_curvature,
            "key rotation": self.key_rotation,
        }
        return tuple(label for label, used in labels.items() if used)


def layer_working_bytes(config: ModelConfig) -> int:
    """To transform one layer's float weights and run them beside their rounded form."""
    return 14 * max(map(config.layer_weights, range(len(config.layers))))


def _widest_input(config: ModelConfig) -> int:
    return max(config.at(index).intermediate_size for index in range(len(config.layers)))


def _carried_columns(config: ModelConfig) -> int:
    """For each calibration token, in the middle of a layer."""
    return _widest_input(config) + config.hidden_size + config.embedding_size


def check_effort(effort: str) -> None:
    if effort not in EFFORTS:
        raise UsageError(f"There is no effort {effort!r}. Choose from {', '.join(EFFORTS)}.")


def choose_methods(
    config: ModelConfig, recipe: Recipe, effort: str, cache_bits: int | None = None
) -> Methods:
    narrow_cache = cache_bits == 8 if cache_bits else recipe.activations[CACHE] == "uint8"
    # With 8-bit activations the keys are rounded before they could be rotated.
    rotates = effort == "max" and narrow_cache and not recipe.narrow
    methods = replace(_by_effort(config, recipe, effort), key_rotation=rotates)
    # A rotation would change a checkpoint's own codes, and move the values that it clips.
    return replace(methods, rotation=False) if recipe.kept or config.limits else methods


def _by_effort(config: ModelConfig, recipe: Recipe, effort: str) -> Methods:
    rounding = Methods(_RANGE_TOKENS, rotation=True, balancing=True, head_gptq=True)
    if config.pooling:
        if effort != "fast" or recipe.narrow:
            raise UsageError(
                "Higher efforts and 8-bit activations are tuned by a model's logits, and this one has none. "
                "Use --effort fast, and a --ptq with 16-bit activations."
            )
        if config.post_norms and recipe.half:
            raise UsageError(
                "An encoder's layer norms run only on integers. Use --ptq 16a16w in place of fp16."
            )
        rounds = recipe.lowest_bits < 16
        return Methods(_POOLED_TOKENS, rotation=True, balancing=True, gptq_bits=8 * rounds, correction=rounds)
    if recipe.lowest_bits == 16 or (recipe.lowest_bits == 8 and effort == "fast"):
        return rounding
    # The widest matrix's input moment needs several tokens for each of its columns.
    quick = _FAST_TOKENS * (2 if config.multiplied_weights < _SMALL_MODEL else 1)
    tokens = min(16 * _widest_input(config), quick, _STREAM_BYTES // (8 * _carried_columns(config)))
    tokens = max(_RANGE_TOKENS, min(tokens * EFFORTS[effort], _BUILT_IN_TOKENS))
    fast = replace(rounding, tokens=tokens, gptq_bits=4, correction=True, output_curvature=True)
    if effort == "fast":
        return fast
    return replace(
        fast, gptq_bits=8, residual_curvature=True, backward_samples=16, articles=True, quick_products=False
    )
