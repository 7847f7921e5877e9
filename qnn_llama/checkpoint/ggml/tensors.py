"""A GGUF's tensors under transformers' names, with what llama.cpp's converter did to them undone."""

import re

from qnn_llama.checkpoint.config.architecture import Architecture
from qnn_llama.checkpoint.folding import stored_name
from qnn_llama.checkpoint.ggml.files import Contents
from qnn_llama.checkpoint.ggml.settings import ROPE_DIVISORS
from qnn_llama.checkpoint.meta import reorder_rope_rows
from qnn_llama.checkpoint.quantized import Quantized
from qnn_llama.checkpoint.weights import Computed, LazyTensor, joined, less_one

_MODULES = {
    "token_embd": "embedding",
    "output": "head",
    "output_norm": "final_norm",
    "token_embd_norm": "final_norm",
    "attn_norm": "attn_norm",
    **{f"attn_{name}": f"{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"{name}_norm" for name in "qk"},
    "attn_output": "o_proj",
    "post_attention_norm": "attn_out_norm",
    "ffn_norm": "mlp_norm",
    **{f"ffn_{name}": f"{name}_proj" for name in ("gate", "up", "down")},
    "post_ffw_norm": "mlp_out_norm",
    "shortconv.in_proj": "x_proj",
    "shortconv.conv": "conv",
    "shortconv.out_proj": "out_proj",
}
_NAME = re.compile(rf"(?:blk\.(\d+)\.)?({'|'.join(map(re.escape, _MODULES))})\.(weight|bias)")
_METAS_ROW_ORDER = ("llama", "smollm3", "granite")


def translate_tensors(contents: Contents, architecture: Architecture) -> Quantized:
    """A tensor that isn't known keeps its name, and is refused by that."""
    weights, quantized = dict[str, LazyTensor](), set[str]()
    for name, stored in contents.tensors.items():
        tensor: LazyTensor = stored
        if found := _NAME.fullmatch(name):
            layer, module, part = found[1], _MODULES[found[2]], found[3]
            name = stored_name(architecture, f"layers.{layer}." * bool(layer) + f"{module}.{part}")
            if module.endswith("_norm") and architecture.family.norms_from_one:
                tensor = less_one(stored)
            elif module == "conv" and part == "weight":
                tensor = _with_group_axis(stored)
            elif name in weights and module in ("gate_proj", "up_proj"):  # the family stores them as one
                tensor = joined([weights[name], stored][:: 1 if module == "up_proj" else -1], axis=0)
        weights[name] = tensor
        quantized |= {name} if stored.is_quantized else set()
    weights.pop(ROPE_DIVISORS, None)
    if contents.architecture in _METAS_ROW_ORDER:
        weights = reorder_rope_rows(weights, architecture.config.head_dim)
    return Quantized(weights, frozenset(quantized), {})


def _with_group_axis(kernel: LazyTensor) -> LazyTensor:
    shape = (kernel.shape[0], 1, *kernel.shape[1:])
    return Computed(kernel.label, shape, lambda start, stop: kernel.read(start, stop)[:, None])
