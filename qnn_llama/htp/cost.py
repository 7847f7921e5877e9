"""What the compiler needs for a stage, estimated from measurements of it."""

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import Layout, Stage

_IDLE_BYTES = 0.2e9
_BYTES_PER_WEIGHT = 6.0
_BYTES_PER_WEIGHT_PER_GRAPH = 1.5
_BYTES_PER_HEAD_PER_GRAPH = 0.5e6  # each attention head is a dozen ops of its own
_BYTES_PER_SCORE = 6.0


def stage_weights(config: ModelConfig, stage: Stage) -> int:
    if config.encoder and stage.kind == "encoder":
        return sum(map(config.encoder.matrix_weights, stage.span))
    if stage.kind == "head":
        return config.hidden_size * len(stage.span)
    return sum(map(config.layer_weights, stage.span))


def compiler_bytes(config: ModelConfig, layout: Layout, stage: Stage) -> float:
    """The worker's peak memory."""
    if config.encoder and stage.kind == "encoder":
        scores = len(stage.span) * config.encoder.num_heads * config.encoder.format.rows**2
        return _IDLE_BYTES + stage_weights(config, stage) * _BYTES_PER_WEIGHT + scores * _BYTES_PER_SCORE
    graphs = len(layout.shapes if stage.kind == "layers" else layout.head_widths)
    weights = stage_weights(config, stage) * (_BYTES_PER_WEIGHT + graphs * _BYTES_PER_WEIGHT_PER_GRAPH)
    heads = len(stage.span) * config.num_heads if stage.kind == "layers" else 0
    scores = sum(max(shape.width, 32) * shape.context for shape in layout.shapes)
    return _IDLE_BYTES + weights + heads * (graphs * _BYTES_PER_HEAD_PER_GRAPH + scores * _BYTES_PER_SCORE)
