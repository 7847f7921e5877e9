"""The blocks that a layer is made of, one in each file, and what they share.

Shapes: T new tokens, S cache slots, E hidden size, D head size, KV key heads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from qnn_llama.model.attention_cut import AttentionCut
from qnn_llama.model.blocks.lora import with_lora
from qnn_llama.model.config import Activation, ModelConfig
from qnn_llama.model.graph import GraphBuilder, Tensor
from qnn_llama.model.ports import FIRST_TOKEN

# Regions that all layers share. The tensors of a region have one bit width.
RESIDUAL, ATTENTION, CACHE = "residual", "attention", "cache"
STATE = "state"  # all that a mixer with a state does between its projections
# The width of a graph for the CPU, which takes any number of rows. No real size equals it.
ANY_WIDTH = 1_000_000_007


@dataclass(frozen=True)
class Scope:
    """The graph that is being built, and the size of step that it is for."""

    config: ModelConfig
    width: int
    slots: int  # 0 for a whole sequence at once, with no cache and no state as input
    # For the HTP, each op of attention takes one head. With heads in the batch axis the compiler spills, and
    # silently miscompiles QK norm, and slices on Hexagon v69. PyTorch is fastest with all heads at once.
    # Both forms give the same numbers, because all heads share their quantization scales.
    heads_apart: bool = False
    adapter_rank: int = 0  # if not 0, every matrix of a layer takes a LoRA of this rank as two inputs
    adapts_embeddings: bool = False  # so does the projection that per-layer embeddings were made with
    rings: bool = False  # the caches of sliding-window layers have only the slots that their window needs
    isolated: bool = False  # every token is the first of a sequence of its own
    damped_from: int | None = None  # from this layer's MLP on, a sequence's first token is scaled down
    gives_entries: bool = True  # its new keys and values are outputs
    cut: AttentionCut | None = None
    graph: GraphBuilder = field(default_factory=GraphBuilder)
    # Each head's cached and new entries, by cache, for later layers that share them.
    attended: dict[str, Sequence[Tensor]] = field(default_factory=dict)
    apart: dict[str, Sequence[tuple[Tensor, Tensor]]] = field(
        default_factory=dict
    )  # those that `cut` leaves unjoined

    @property
    def is_dynamic(self) -> bool:
        """Such a graph reads only the cache slots that are in use, and writes its new entries into them."""
        return self.width == ANY_WIDTH

    def norm(self, x: Tensor, norm: str, quantity: str | None = None) -> Tensor:
        return self.graph.rms_norm(x, norm, self.config.norm_eps, quantity or norm)

    def layer_norm(self, x: Tensor, norm: str) -> Tensor:
        plain = self.graph.unary("layer_norm", x, f"{norm}.plain", epsilon=self.config.norm_eps)
        return self.graph.unary("bias", self.graph.gain(plain, norm, f"{norm}.scaled"), norm, matrix=norm)

    def project(self, x: Tensor, index: int, projection: str, quantity: str) -> Tensor:
        graph, at = self.graph, f"layers.{index}"
        matrix, rows = f"{at}.{projection}", range(self.config.projection_shapes(index)[projection][0])
        biased, limit = projection in self.config.biased, self.config.limit(matrix)
        x = self.clipped(x, limit.input_step)
        product = graph.linear(x, matrix, rows, f"{at}.unbiased_{quantity}" if biased else f"{at}.{quantity}")
        if self.adapter_rank:
            product = with_lora(graph, x, product, matrix, self.adapter_rank, RESIDUAL)
        if biased:
            # An op of its own: a convolution's bias is scaled by its input and weights, and can overflow 32 bits.
            product = graph.unary("bias", graph.convert(product, RESIDUAL), f"{at}.{quantity}", matrix=matrix)
        return self.clipped(product, limit.output_step)

    def clipped(self, x: Tensor, step: float, cap: float | None = None) -> Tensor:
        """To the range of 8 bits, or to where a soft `cap` has taken its ends."""
        low, high = (cap * math.tanh(codes * step / cap) if cap else codes * step for codes in (-128, 127))
        return self.graph.unary("clip", x, x.quantity, low=low, high=high) if step else x

    def damps(self, index: int) -> bool:
        return self.damped_from is not None and index >= self.damped_from

    def damped(self, x: Tensor) -> Tensor:
        """With the row of position 0 scaled down. quantizers/transforms/damping.py says why."""
        gain = self.graph.input(FIRST_TOKEN, (1, 1, self.width, 1), "pattern", RESIDUAL)
        at, _, kind = x.quantity.rpartition(".")
        return self.graph.binary("multiply", x, self.graph.convert(gain, x.region), f"{at}.damped_{kind}")

    def activated(self, x: Tensor, activation: Activation, at: str) -> Tensor:
        if activation != "silu":
            return self.graph.unary("gelu", x, f"{at}.active", tanh=activation == "gelu_tanh")
        sigmoid = self.graph.unary("sigmoid", x, f"{at}.sigmoid")
        return self.graph.binary("multiply", x, sigmoid, f"{at}.active")

    def masked_scores(self, queries: Tensor, keys: Tensor, mask: Tensor, at: str) -> Tensor:
        graph, cap = self.graph, self.config.attention_softcap
        scores = graph.matmul(queries, keys, f"{at}.raw_scores" if cap else f"{at}.scores")
        return graph.binary("add", self.soft_cap(scores, cap, f"{at}.scores"), mask, f"{at}.masked_scores")

    def soft_cap(self, x: Tensor, cap: float | None, quantity: str) -> Tensor:
        if cap is None:
            return x
        shrunk = self.graph.unary("scale", x, f"{quantity}.shrunk", factor=1 / cap)
        bounded = self.graph.unary("tanh", shrunk, f"{quantity}.tanh")
        return self.graph.unary("scale", bounded, quantity, factor=cap)
