"""The image encoder as a graph: a tile's patches [1, 1, rows, 3 * patch**2] to embeddings [1, 1, tokens, E].

Its norms have neither weight nor bias, because checkpoint/encoder.py folds those into the matrices after them.
"""

from qnn_llama.model.blocks import RESIDUAL
from qnn_llama.model.blocks.lora import with_lora
from qnn_llama.model.graph import Graph, GraphBuilder, Tensor
from qnn_llama.model.images import EncoderConfig
from qnn_llama.model.ports import HIDDEN_IN, HIDDEN_OUT, PIXELS

_QUICK_GELU = 1.702


def encoder_graph(name: str, config: EncoderConfig, blocks: range, adapter_rank: int = 0) -> Graph:
    """With a rank, every matrix after the stem takes a LoRA as inputs."""
    graph, format = GraphBuilder(), config.format
    if blocks.start:
        shape = (1, 1, format.rows, config.hidden_size)
        x = graph.input(HIDDEN_IN, shape, f"encoder.{blocks.start - 1}.output", RESIDUAL)
    else:
        x = graph.input(PIXELS, (1, 1, format.rows, 3 * format.patch**2), "encoder.pixels", RESIDUAL)
    for index in blocks:
        block = _Block(graph, config, f"encoder.{index}", adapter_rank if index else 0)
        x = (block.stem if index == 0 else block.layer if index <= config.num_layers else block.connector)(x)
    graph.output(HIDDEN_OUT, x)
    return graph.finish(name)


class _Block:
    def __init__(self, graph: GraphBuilder, config: EncoderConfig, at: str, adapter_rank: int) -> None:
        self._graph, self._config, self._at, self._rank = graph, config, at, adapter_rank

    def stem(self, pixels: Tensor) -> Tensor:
        """The patch matrix's bias has a row for each position, with its position embedding."""
        size = self._config.hidden_size
        if not self._config.first_norm:
            return self._project(pixels, "patches", size, "output")
        normed = self._norm(self._project(pixels, "patches", size, "patches"), "normed")
        return self._project(normed, "first_norm", size, "output")

    def layer(self, x: Tensor) -> Tensor:
        graph, config, at = self._graph, self._config, self._at
        x = graph.binary("add", x, self._attention(self._norm(x, "attn_norm")), f"{at}.middle")
        inner = self._project(self._norm(x, "mlp_norm"), "up_proj", config.intermediate_size, "up")
        active = self._activate(inner, config.activation)
        fed = self._project(active, "down_proj", config.hidden_size, "mlp_out")
        return graph.binary("add", x, fed, f"{at}.output")

    def connector(self, x: Tensor) -> Tensor:
        graph, config, merge = self._graph, self._config, self._config.merge
        if config.last_norm:
            x = self._norm(x, "normed")
        if config.dropped_rows:
            _, x = graph.split(x, [config.dropped_rows, x.shape[2] - config.dropped_rows], 2)
        if merge > 1:  # a pixel shuffle
            side, joined = config.format.side // config.format.patch // merge, merge * config.hidden_size
            squares = graph.transpose(graph.reshape(x, (side, merge, side, joined)), (0, 2, 1, 3))
            x = graph.reshape(squares, (1, 1, side * side, merge * joined))
        if config.connector_activation:
            inner = self._project(x, "up_proj", config.output_size, "up")
            x = self._activate(inner, config.connector_activation)
        return self._project(x, "down_proj", config.output_size, "output")

    def _attention(self, normed: Tensor) -> Tensor:
        """Every patch sees every other, so there is no mask. Heads are apart, as in the decoder on the HTP."""
        graph, at, size, count = self._graph, self._at, self._config.hidden_size, self._config.num_heads
        queries, keys, values = (
            graph.split(self._project(normed, f"{name[0]}_proj", size, name), [size // count] * count, 3)
            for name in ("query", "key", "value")
        )
        heads = []
        for query, key, value in zip(queries, keys, values, strict=True):
            scores = graph.matmul(query, graph.transpose(key, (0, 1, 3, 2)), f"{at}.similarities")
            weights = graph.unary("softmax", scores, f"{at}.softmax")
            heads.append(graph.matmul(weights, value, f"{at}.attended"))
        return self._project(graph.concat(heads, 3), "o_proj", size, "attn_out")

    def _project(self, x: Tensor, matrix: str, size: int, quantity: str) -> Tensor:
        name = f"{self._at}.{matrix}"
        x = self._graph.convert(
            x, RESIDUAL
        )  # costs nothing, and lets an observer see what was only rearranged
        product = self._graph.linear(x, name, range(size), f"{name}.unbiased")
        biased = self._graph.unary("bias", product, f"{self._at}.{quantity}", matrix=name)
        return (
            with_lora(self._graph, x, biased, name, self._rank, RESIDUAL, shifted=True)
            if self._rank
            else biased
        )

    def _norm(self, x: Tensor, quantity: str) -> Tensor:
        return self._graph.unary("layer_norm", x, f"{self._at}.{quantity}", epsilon=self._config.norm_eps)

    def _activate(self, x: Tensor, activation: str) -> Tensor:
        graph, at = self._graph, self._at
        if activation != "quick_gelu":
            return graph.unary("gelu", x, f"{at}.active", tanh=activation == "gelu_tanh")
        steep = graph.unary("scale", x, f"{at}.steep", factor=_QUICK_GELU)
        return graph.binary("multiply", x, graph.unary("sigmoid", steep, f"{at}.sigmoid"), f"{at}.active")
