"""What the one decoder needs to know about a model, whatever its family."""

import hashlib
import math
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Literal

from qnn_llama.model.images import EncoderConfig
from qnn_llama.model.pooling import Pooling

EMBEDDING = "embedding.weight"
FINAL_NORM, FINAL_BIAS = "final_norm.weight", "final_norm.bias"
HEAD = "head.weight"
WRITERS = ("o_proj", "out_proj", "down_proj")  # the matrices that add to the residual stream

Activation = Literal["silu", "gelu", "gelu_tanh"]
Mixer = Literal["attention", "convolution", "delta"]


@dataclass(frozen=True)
class Rope:
    """A rotary position encoding. Channel i turns with channel i + dim/2, as in transformers."""

    dim: int  # leading channels of a head that turn; below head_dim for partial RoPE
    theta: float = 10_000.0
    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()  # longrope
    long_factor: tuple[float, ...] = ()
    attention_factor: float = 1.0  # multiplies cos and sin
    turning_pairs: int = 0  # proportional: the channels after these stand still
    # Queries grow by this times log(1 + position // original_max_position_embeddings).
    query_growth: float = 0.0


@dataclass(frozen=True)
class Layer:
    """How one layer lets tokens see each other."""

    rope: int | None = 0  # index into ModelConfig.ropes; None for no position encoding
    window: int | None = None  # a token sees itself and the window - 1 tokens before it
    mixer: Mixer = "attention"
    shares: int | None = None  # the earlier layer whose keys and values it attends to, having none of its own
    # Sizes, where they aren't the model's.
    head_dim: int | None = None
    num_kv_heads: int | None = None
    intermediate_size: int | None = None


@dataclass(frozen=True)
class DeltaSizes:
    """Of the heads of linear attention."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int


@dataclass(frozen=True)
class Limit:
    """A matrix that was trained with 8-bit inputs and outputs relies on their clipping, at -128 and 127 steps."""

    matrix: str
    input_step: float  # 0 for no limit
    output_step: float


@dataclass(frozen=True)
class ModelConfig:
    """Sizes and features. Constant multipliers aren't here: checkpoints fold them into the weights."""

    family: str  # for display only; nothing may branch on it
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    ropes: tuple[Rope, ...]
    layers: tuple[Layer, ...]
    activation: Activation = "silu"
    biased: tuple[str, ...] = ()  # the projections that have a bias, such as "q_proj"
    qk_norm: bool = False  # RMS norm over each query and key head, before RoPE
    output_norms: bool = False  # RMS norm on attention's and the MLP's output, before the residual sum
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    encoder: EncoderConfig | None = None  # of images
    input_norms: bool = True  # RMS norm on the mixer's and the MLP's input
    qk_norm_across_heads: bool = False  # qk_norm takes all heads as one vector
    value_norm: bool = False  # RMS norm over each value head
    attention_gate: bool = False  # attention's result is multiplied by a sigmoid of the layer's input
    layer_scales: bool = False  # each layer multiplies its output by a trained number
    per_layer_size: int = 0  # a token's embedding has this many more columns for each layer
    conv_taps: int = 0  # the tokens that a layer's convolution sees
    delta: DeltaSizes | None = None
    gated_mlp: bool = True
    # As BERT's: the input norms are layer norms with a bias, and the residual stream goes on from their output.
    post_norms: bool = False
    both_ways: bool = False  # a token also sees those after it
    pooling: Pooling | None = None  # in place of a head
    limits: tuple[Limit, ...] = ()
    # Set by export, never by a checkpoint: queries and keys go through one Hadamard matrix after RoPE.
    # The scores stay the same, and an 8-bit cache spends its steps evenly on a head's channels.
    rotated_keys: bool = False

    @property
    def hadamard_size(self) -> int:
        """The largest power of two that divides every head."""
        common = math.gcd(*(layer.head_dim or self.head_dim for layer in self.layers))
        return common & -common

    @property
    def long_rope_after(self) -> int | None:
        """The length past which LongRoPE turns every position of a sequence by its long factors."""
        return next((r.original_max_position_embeddings for r in self.ropes if r.kind == "longrope"), None)

    @property
    def embedding_size(self) -> int:
        return self.hidden_size + len(self.layers) * self.per_layer_size

    def limit(self, matrix: str) -> Limit:
        return next((each for each in self.limits if each.matrix == matrix), Limit(matrix, 0, 0))

    def per_layer_columns(self, index: int) -> tuple[int, int]:
        start = self.hidden_size + index * self.per_layer_size
        return start, start + self.per_layer_size

    def at(self, index: int) -> "ModelConfig":
        """With the sizes of one layer."""
        layer = self.layers[index]
        return replace(
            self,
            head_dim=layer.head_dim or self.head_dim,
            num_kv_heads=layer.num_kv_heads or self.num_kv_heads,
            intermediate_size=layer.intermediate_size or self.intermediate_size,
        )

    def projection_shapes(self, index: int) -> dict[str, tuple[int, int]]:
        """[out, in] of each matrix of a layer."""
        own, hidden = self.at(index), self.hidden_size
        readers, writer, mixed = own._mixer_sizes(self.layers[index])
        shapes = {name: (rows, hidden) for name, rows in readers.items()} | {writer: (hidden, mixed)}
        inner, extra = own.intermediate_size, self.per_layer_size
        shapes |= {"gate_proj": (inner, hidden)} if self.gated_mlp else {}
        shapes |= {"up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        return shapes | ({"ple_gate_proj": (extra, hidden), "ple_proj": (hidden, extra)} if extra else {})

    @property
    def multiplied_weights(self) -> int:
        """Those that each token is multiplied by."""
        return sum(map(self.layer_weights, range(len(self.layers)))) + self.vocab_size * self.hidden_size

    def layer_weights(self, index: int) -> int:
        """How many there are in its matrices."""
        return sum(rows * columns for rows, columns in self.projection_shapes(index).values())

    def _mixer_sizes(self, layer: Layer) -> tuple[dict[str, int], str, int]:
        """The rows of each matrix that reads the mixer's input; the one that writes its output; and its columns."""
        if layer.mixer == "convolution":
            readers = dict.fromkeys(("b_proj", "c_proj", "x_proj"), self.hidden_size)
            return readers, "out_proj", self.hidden_size
        if layer.mixer == "delta":
            assert self.delta
            heads, keys = self.delta.value_heads, self.delta.key_heads * self.delta.key_size
            values = heads * self.delta.value_size
            readers = {"x_proj": 2 * keys + values, "z_proj": values, "a_proj": heads, "b_proj": heads}
            return readers, "out_proj", values
        queries, keys = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        readers = {"q_proj": queries} | ({"k_proj": keys, "v_proj": keys} if layer.shares is None else {})
        return readers | ({"g_proj": queries} if self.attention_gate else {}), "o_proj", queries

    def _vector_sizes(self, index: int) -> dict[str, int]:
        """Of a layer's norms and other weights that multiply channel by channel."""
        layer, matrices, size = self.layers[index], self.projection_shapes(index), self.at(index).head_dim
        sizes = dict.fromkeys(("attn_norm", "mlp_norm") if self.input_norms else (), self.hidden_size)
        for letter in "qk" * self.qk_norm + "v" * self.value_norm:
            if shape := matrices.get(f"{letter}_proj"):
                sizes[f"{letter}_norm"] = shape[0] if self.qk_norm_across_heads else size
        if layer.mixer != "attention":
            sizes |= {f"tap_{tap}": matrices["x_proj"][0] for tap in range(self.conv_taps)}
        if layer.mixer == "delta" and (delta := self.delta):
            sizes |= {"l2": delta.key_size, "decay": delta.value_heads, "out_rms": delta.value_size}
        if self.output_norms:
            blocks = ("attn", "mlp", "ple") if self.per_layer_size else ("attn", "mlp")
            sizes |= {f"{block}_out_norm": self.hidden_size for block in blocks}
        return sizes | ({"scale": 1} if self.layer_scales else {})

    def layer_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        """Name and shape of every weight of one layer."""
        matrices = self.projection_shapes(index)
        outputs = matrices | ({"conv": matrices["x_proj"]} if "x_proj" in matrices else {})
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in matrices.items()}
        shapes |= {f"{name}.bias": outputs[name][:1] for name in self.biased if name in outputs}
        shapes |= {f"{name}.weight": (size,) for name, size in self._vector_sizes(index).items()}
        shapes |= {f"{block}_norm.bias": (self.hidden_size,) for block in ("attn", "mlp") if self.post_norms}
        return {f"layers.{index}.{name}": shape for name, shape in shapes.items()}

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Name and shape of every weight. A tied head is listed too."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.embedding_size)}
        for index in range(len(self.layers)):
            shapes |= self.layer_shapes(index)
        shapes |= dict.fromkeys([FINAL_NORM, *[FINAL_BIAS] * self.post_norms], (self.hidden_size,))
        return shapes if self.pooling else shapes | {HEAD: (self.vocab_size, self.hidden_size)}


def settings_hash(config: ModelConfig, multipliers: tuple[float, ...]) -> str:
    """Saved files hold it. Fields at their defaults are left out, so that adding a field doesn't change it."""

    def given(value: object) -> object:
        if is_dataclass(value):
            held = ((field, getattr(value, field.name)) for field in fields(value))
            return sorted((field.name, given(each)) for field, each in held if each != field.default)
        return [given(each) for each in value] if isinstance(value, tuple) else value

    return hashlib.sha256(repr((given(config), multipliers)).encode()).hexdigest()
