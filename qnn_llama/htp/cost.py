"""What the compiler needs for a stage, fitted to measurements of it (scripts/bench_compiler.py)."""

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import Layout, Stage

_IDLE_BYTES = 0.25e9
# The peak comes as QNN serializes the binary and ExecuTorch passes it on, in multiples of the binary's weights.
_SHARED_COPIES, _UNSHARED_COPIES = 7.0, 3.5
_BYTES_PER_HEAD_PER_GRAPH = 0.5e6  # each attention head is a dozen ops of its own
_BYTES_PER_SCORE, _BYTES_PER_ENCODER_SCORE = 3.0, 6.0


def stage_weights(config: ModelConfig, stage: Stage) -> int:
    if config.encoder and stage.kind == "encoder":
        return sum(map(config.encoder.matrix_weights, stage.span))
    if stage.kind == "head":
        return config.hidden_size * len(stage.span)
    return sum(map(config.layer_weights, stage.span))


def compiler_bytes(
    config: ModelConfig, layout: Layout, stage: Stage, weight_bytes: float, *, shared: bool
) -> float:
    """The worker's peak memory, for weights of that size which the graphs share, or else each have a copy of."""
    graphs = max(1, layout.graph_count(stage))
    # The compiler takes a 4-bit code in a whole byte, and keeps the codes once for each graph beside ours.
    codes = max(stage_weights(config, stage), weight_bytes) * (1 + graphs)
    binary = weight_bytes * (_SHARED_COPIES if shared and graphs > 1 else _UNSHARED_COPIES * graphs)
    if config.encoder and stage.kind == "encoder":
        heads, each = config.encoder.num_heads, config.encoder.format.rows**2 * _BYTES_PER_ENCODER_SCORE
    else:
        scores = sum(max(shape.width, 32) * shape.context for shape in layout.shapes)
        heads = config.num_heads if stage.kind == "layers" else 0
        each = graphs * _BYTES_PER_HEAD_PER_GRAPH + scores * _BYTES_PER_SCORE
    return _IDLE_BYTES + codes + binary + len(stage.span) * heads * each
