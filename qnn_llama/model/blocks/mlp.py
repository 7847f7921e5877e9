"""The feed-forward block: down(activation(gate(x)) * up(x)), or with no gate down(activation(up(x)))."""

from qnn_llama.model.blocks import Scope
from qnn_llama.model.graph import Tensor


def mlp(scope: Scope, normed: Tensor, index: int) -> Tensor:
    graph, at = scope.graph, f"layers.{index}"
    normed = graph.convert(normed, f"{at}.gate_up")
    if not scope.config.gated_mlp:
        up = graph.convert(scope.project(normed, index, "up_proj", "up"), f"{at}.gating")
        active = graph.convert(scope.activated(up, scope.config.activation, at), f"{at}.down")
        return scope.project(active, index, "down_proj", "mlp_out")
    gate = graph.convert(scope.project(normed, index, "gate_proj", "gate"), f"{at}.gating")
    up = graph.convert(scope.project(normed, index, "up_proj", "up"), f"{at}.gating")
    up = scope.damped(up) if scope.damps(index) else up
    active = scope.activated(gate, scope.config.activation, at)
    gated = graph.convert(graph.binary("multiply", active, up, f"{at}.gated"), f"{at}.down")
    return scope.project(gated, index, "down_proj", "mlp_out")
