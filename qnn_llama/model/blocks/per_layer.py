"""Gemma 4's per-layer embedding: a few more columns of a token's row for each layer, gated by the hidden state."""

from qnn_llama.model.blocks import RESIDUAL, Scope
from qnn_llama.model.blocks.lora import adapter_input, with_lora
from qnn_llama.model.graph import Tensor
from qnn_llama.model.ports import embedding_port, token_port


def per_layer_embedding(scope: Scope, hidden: Tensor, index: int) -> Tensor:
    graph, config, at = scope.graph, scope.config, f"layers.{index}"
    port = embedding_port(index, config.per_layer_columns(index))
    embedded = graph.input(port, (1, 1, scope.width, config.per_layer_size), f"{at}.embedding", RESIDUAL)
    if scope.adapter_rank and scope.adapts_embeddings:
        embedded = _adapted(scope, embedded, f"{at}.token_proj")
    gate = scope.project(graph.convert(hidden, f"{at}.ple_gate"), index, "ple_gate_proj", "ple_gate")
    active = scope.activated(graph.convert(gate, RESIDUAL), config.activation, f"{at}.ple")
    gated = graph.convert(graph.binary("multiply", active, embedded, f"{at}.ple_gated"), f"{at}.ple")
    return scope.project(gated, index, "ple_proj", "ple_out")


def _adapted(scope: Scope, embedded: Tensor, at: str) -> Tensor:
    """The columns hold gain * norm(token @ W), and a LoRA on W can't be added after the norm.

    So the graph computes that term with and without the LoRA, and adds the difference. An adapter that needs this
    brings W and the gain along. Any other leaves them at zero.
    """
    graph, config, size = scope.graph, scope.config, scope.config.hidden_size
    token = graph.input(token_port(size), (1, 1, scope.width, size), "embedding", RESIDUAL)
    matrix = adapter_input(graph, f"{at}.lora_base", (size, config.per_layer_size), RESIDUAL)
    plain = graph.matmul(token, matrix, f"{at}.lora_product")
    adapted = with_lora(graph, token, plain, at, scope.adapter_rank, RESIDUAL)
    after, before = (graph.rms_norm(x, None, config.norm_eps, f"{at}.lora_normed") for x in (adapted, plain))
    change = graph.binary("subtract", after, before, f"{at}.lora_change")
    gain = adapter_input(graph, f"{at}.lora_gain", (1, config.per_layer_size), RESIDUAL)
    correction = graph.binary("multiply", change, gain, f"{at}.lora_correction")
    return graph.binary("add", embedded, correction, f"{at}.lora_sum")
