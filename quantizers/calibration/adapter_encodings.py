"""The encodings of what adapters feed and compute, fixed before any adapter is known. `adapt` scales to fit."""

from collections.abc import Iterable, Mapping

from qnn_llama.model.graph import Graph, Tensor
from qnn_llama.model.quantized import Encoding

_PROJECTED = 4.0  # the range of a token's projection, over that of its embedding. `adapt` scales to fill it


def is_for_adapters(quantity: str) -> bool:
    return quantity.rpartition(".")[2].startswith("lora_")


def adapter_encodings(graphs: Iterable[Graph], known: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """From the ranges of the tensors beside them, which are `known`.

    The HTP floors sums of 16-bit products, and wider ranges than these would make that step show in the output.
    """
    encodings = dict(known)

    def size(tensor: Tensor) -> float:
        encoding = encodings[tensor.encoding_name]
        return 1.0 if encoding.dtype == "float16" else max(map(abs, encoding.bounds))

    def cover(beside: Tensor, at: str, **largest: float) -> None:
        dtype = encodings[beside.encoding_name].dtype
        for kind, bound in largest.items():
            encodings[f"{at}.{kind}@{beside.region}"] = Encoding.covering(
                -bound, bound, dtype, symmetric=True
            )

    readers: dict[str, Tensor] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        first, (at, _, kind) = node.inputs[0], node.inputs[-1].quantity.rpartition(".")
        if kind == "lora_base":
            normed = node.outputs[0].shape[3] ** 0.5  # the most that an RMS norm gives
            cover(first, at, lora_base=1.0, lora_product=_PROJECTED * size(first))
            cover(first, at, lora_normed=normed, lora_change=normed)
        elif kind == "lora_a":
            readers[at] = first
        elif kind == "lora_update":
            source, result = size(readers[at]), size(first)
            cover(first, at, lora_a=1.0, lora_hidden=2 * source, lora_b=result / source, lora_update=result)
            if at.startswith("encoder."):
                cover(first, at, lora_c=2 * source)
        elif kind == "lora_correction":
            cover(first, at, lora_gain=size(first), lora_correction=2 * size(first), lora_sum=2 * size(first))
    return {name: encoding for name, encoding in encodings.items() if name not in known}
