"""The decoder, written once. Prefill, decode, verification and calibration are this at different sizes."""

from dataclasses import replace

from qnn_llama.model.blocks import RESIDUAL, Scope
from qnn_llama.model.blocks.attention import attention, attention_caches
from qnn_llama.model.blocks.convolution import convolution_state, gated_convolution
from qnn_llama.model.blocks.delta import delta_state, gated_delta_rule
from qnn_llama.model.blocks.mlp import mlp
from qnn_llama.model.blocks.per_layer import per_layer_embedding
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Graph, Tensor
from qnn_llama.model.ports import HIDDEN_IN, HIDDEN_OUT, LOGITS, KvCache, Port, State

# A layer's own regions, with the matrices that may lie in them. The matrices of a region share their input.
_LAYER_REGIONS = {
    "qkv": ("q_proj", "k_proj", "v_proj", "g_proj", "a_proj", "b_proj", "c_proj", "x_proj", "z_proj"),
    "o": ("o_proj", "out_proj"),
    "gate_up": ("gate_proj", "up_proj"),
    "gating": (),
    "down": ("down_proj",),
    "ple_gate": ("ple_gate_proj",),
    "ple": ("ple_proj",),
}
_MIXERS = {"attention": attention, "convolution": gated_convolution, "delta": gated_delta_rule}


def layer_regions(config: ModelConfig, index: int) -> dict[str, list[str]]:
    """The regions that one layer has, in order, each with its matrices."""
    shapes = config.projection_shapes(index)
    present = {region: [name for name in names if name in shapes] for region, names in _LAYER_REGIONS.items()}
    return {region: names for region, names in present.items() if names or not _LAYER_REGIONS[region]}


def layers_graph(name: str, scope: Scope, layers: range) -> Graph:
    """The hidden state [1, 1, T, E] through some layers, with each layer's state as inputs and outputs."""
    hidden = hidden_input(scope, layers.start)
    for index in layers:
        hidden = layer(scope, hidden, index)
    scope.graph.output(HIDDEN_OUT, hidden)
    return scope.graph.finish(name)


def head_graph(name: str, config: ModelConfig, ids: range, width: int) -> Graph:
    """The hidden state [1, 1, T, E] to the logits of a part of the vocabulary, laid out as [T, len(ids)]."""
    scope = Scope(config, width, slots=0)
    logits = head(scope, hidden_input(scope, len(config.layers)), ids)
    # The HTP writes whole tiles of 8 x 4 positions, so it would pad a single row of logits 32-fold.
    if not (scope.is_dynamic or len(ids) % 32):
        logits = scope.graph.reshape(logits, (width, 8, 4, len(ids) // 32))
    scope.graph.output(replace(LOGITS, first_id=ids.start), logits)
    return scope.graph.finish(name)


def model_caches(config: ModelConfig, rings: bool = False) -> tuple[KvCache, ...]:
    if config.pooling:
        return ()
    owners = (n for n, each in enumerate(config.layers) if each.mixer == "attention" and each.shares is None)
    return tuple(cache for index in owners for cache in attention_caches(config, index, rings))


def model_states(config: ModelConfig) -> tuple[State, ...]:
    kept = {"attention": (), "convolution": (convolution_state,), "delta": (convolution_state, delta_state)}
    return tuple(
        state(config, index) for index, each in enumerate(config.layers) for state in kept[each.mixer]
    )


def hidden_input(scope: Scope, index: int, port: Port = HIDDEN_IN) -> Tensor:
    """What enters a layer or, after the last one, the head."""
    quantity = f"layers.{index - 1}.output" if index else "embedding"
    return scope.graph.input(port, (1, 1, scope.width, scope.config.hidden_size), quantity, RESIDUAL)


def layer(scope: Scope, hidden: Tensor, index: int) -> Tensor:
    """A mixer, through which tokens see each other, and then a feed-forward block."""
    config, at = scope.config.at(index), f"layers.{index}"
    scope = replace(scope, config=config)

    def enter(x: Tensor, block: str) -> tuple[Tensor, Tensor]:
        """A block's input, and what its output is added to."""
        if config.post_norms:
            return (scope.layer_norm(x, f"{at}.{block}_norm"),) * 2
        return scope.norm(x, f"{at}.{block}_norm") if config.input_norms else x, x

    output = f"{at}.unscaled" if config.layer_scales else f"{at}.output"
    normed, hidden = enter(hidden, "attn")
    mixed = _MIXERS[config.layers[index].mixer](scope, normed, index)
    if scope.damps(index - 1):
        mixed = scope.damped(scope.graph.convert(mixed, RESIDUAL))
    hidden = _add_to_residual(scope, hidden, mixed, f"{at}.attn_out_norm", f"{at}.middle")
    normed, hidden = enter(hidden, "mlp")
    fed = mlp(scope, normed, index)
    hidden = scope.damped(hidden) if index == scope.damped_from else hidden
    quantity = f"{at}.fed" if config.per_layer_size else output
    hidden = _add_to_residual(scope, hidden, fed, f"{at}.mlp_out_norm", quantity)
    if config.per_layer_size:
        embedded = per_layer_embedding(scope, hidden, index)
        hidden = _add_to_residual(scope, hidden, embedded, f"{at}.ple_out_norm", output)
    return scope.graph.gain(hidden, f"{at}.scale", f"{at}.output") if config.layer_scales else hidden


def head(scope: Scope, hidden: Tensor, ids: range) -> Tensor:
    normed = scope.graph.convert(scope.norm(hidden, "final_norm"), "head")
    limit = scope.config.limit("head")
    logits = scope.graph.linear(scope.clipped(normed, limit.input_step), "head", ids, "logits")
    # The cap comes first, since the compiler silently gets it wrong after a clip.
    cap = scope.config.logit_softcap
    return scope.clipped(scope.soft_cap(logits, cap, "capped_logits"), limit.output_step, cap)


def _add_to_residual(scope: Scope, hidden: Tensor, update: Tensor, norm: str, quantity: str) -> Tensor:
    update = scope.graph.convert(update, RESIDUAL)
    normed = scope.norm(update, norm) if scope.config.output_norms else update
    return scope.graph.binary("add", hidden, normed, quantity)
