"""A LoRA whose matrices are inputs of the graph, so that a session can choose one."""

from qnn_llama.model.graph import GraphBuilder, Tensor
from qnn_llama.model.ports import adapter_port


def adapter_input(graph: GraphBuilder, source: str, shape: tuple[int, int], region: str) -> Tensor:
    return graph.input(adapter_port(source), (1, 1, *shape), source, region)


def with_lora(
    graph: GraphBuilder,
    x: Tensor,
    product: Tensor,
    matrix: str,
    rank: int,
    region: str,
    shifted: bool = False,
) -> Tensor:
    """product + x @ A @ B, in `region` whatever the matrix's own width.

    `shifted` adds a row C to x @ A. That is the LoRA's share of a norm's bias that was folded into the matrix.
    """
    a = adapter_input(graph, f"{matrix}.lora_a", (x.shape[3], rank), region)
    b = adapter_input(graph, f"{matrix}.lora_b", (rank, product.shape[3]), region)
    hidden = graph.matmul(graph.convert(x, region), a, f"{matrix}.lora_hidden")
    if shifted:
        c = adapter_input(graph, f"{matrix}.lora_c", (1, rank), region)
        hidden = graph.binary("add", hidden, c, hidden.quantity)
    update = graph.matmul(hidden, b, f"{matrix}.lora_update")
    return graph.binary("add", graph.convert(product, region), update, product.quantity)
