"""Which algorithms an effort level runs, and on how much text."""

from dataclasses import dataclass, replace

from qnn_llama.errors import UsageError
from qnn_llama.model.config import ModelConfig
from qnn_llama.quantizers.recipes.recipe import Recipe

EFFORTS = ("fast", "best", "max")
# A wider output's moment would need more tokens than calibration has, and gigabytes of disk.
WIDEST_MOMENT = 4096
_RANGE_TOKENS, _POOLED_TOKENS = 4096, 16384
_STREAM_BYTES = 2 << 30  # for the float and the quantized activations of all calibration tokens
_QUICK_WEIGHT_TOKENS = 3.4e12  # weights times tokens that `fast` may generate: about two minutes on two cores
_FEWEST_GENERATED = 8192
_BUILT_IN_TOKENS = 13_000  # about


@dataclass(frozen=True)
class Methods:
    tokens: int
    rotation: bool = False
    balancing: bool = False
    gptq_bits: int = 0  # a layer's matrices of at most this many bits get GPTQ
    head_gptq: bool = False
    correction: bool = False
    output_curvature: bool = False
    generated_text: bool = False
    tuning: bool = False
    quick_products: bool = True  # in bfloat16, where the processor has it

    def memory_bytes(self, config: ModelConfig) -> int:
        """At the peak, roughly: a layer's weights several times over, the activations, and the head."""
        streams = 4 * (1 + self.correction) * self.tokens * _carried_columns(config)
        layer = layer_working_bytes(config)
        tuned = 4 * self.tokens * config.embedding_size + 2 * layer if self.tuning else 0
        moments = 16 * _widest_input(config) ** 2 if self.gptq_bits else 0
        head_row = max(config.hidden_size * 8 * self.output_curvature, config.embedding_size * 2)
        return streams + max(layer + max(moments, tuned), config.vocab_size * head_row)

    def scratch_bytes(self, config: ModelConfig) -> int:
        layers = map(config.projection_shapes, range(len(config.layers)))
        moments = sum(rows**2 for shapes in layers for rows, _ in shapes.values() if rows <= WIDEST_MOMENT)
        backward = len(config.layers) * min(self.tokens, 16384) * config.embedding_size + moments
        return 4 * (4 * self.tokens * config.embedding_size + self.output_curvature * backward)

    def names(self) -> tuple[str, ...]:
        labels = {
            "rotation": self.rotation,
            "channel balancing": self.balancing,
            "GPTQ": self.gptq_bits,
            "GPTQ on the head": self.head_gptq and not self.gptq_bits,
            "error correction": self.correction,
            "output curvature": self.output_curvature,
            "generated text": self.generated_text,
            "gradient tuning": self.tuning,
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


def choose_methods(config: ModelConfig, recipe: Recipe, effort: str) -> Methods:
    methods = _by_effort(config, recipe, effort)
    # A rotation would change a checkpoint's own codes, and move the values that it clips. Tuning moves codes too.
    return replace(methods, rotation=False, tuning=False) if recipe.kept or config.limits else methods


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
    affordable = _STREAM_BYTES // (8 * _carried_columns(config))
    widest = _widest_input(config)
    wanted = {"fast": min(16 * widest, 16384), "best": 32 * widest, "max": 64 * widest}[effort]
    fast = replace(rounding, tokens=max(_RANGE_TOKENS, min(wanted, affordable)), gptq_bits=4, correction=True)
    if effort == "fast":
        # More text helps more than any algorithm does, and a small model can write it quickly.
        quick = min(int(_QUICK_WEIGHT_TOKENS / config.multiplied_weights), 16 * widest)
        if quick < _FEWEST_GENERATED:
            return fast
        return replace(fast, tokens=min(quick + _BUILT_IN_TOKENS, affordable), generated_text=True)
    best = replace(fast, gptq_bits=8, output_curvature=True, generated_text=True, quick_products=False)
    return best if effort == "best" else replace(best, tuning=True, quick_products=True)
