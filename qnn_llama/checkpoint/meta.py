"""Meta's own layout, which llama2.c shares, translated to transformers' names and settings."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from qnn_llama.checkpoint.config.settings import Settings, refuse_settings
from qnn_llama.checkpoint.folding import STORED_EMBEDDING, STORED_HEAD
from qnn_llama.checkpoint.weights import Computed, LazyTensor, joined, list_weights
from qnn_llama.errors import CheckpointError

META_EMBEDDING = "tok_embeddings.weight"

_MODULES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "max_seq_len": "max_position_embeddings",
    "sliding_window": "sliding_window",
}
# multiple_of and ffn_dim_multiplier only derive the MLP's width, which the tensors show.
_OTHER_SETTINGS = {"multiple_of", "ffn_dim_multiplier", "use_scaled_rope", "rope_scale_factor"}
_BOOKKEEPING = {"dropout", "max_batch_size"}
# params.json omits the factor. These are those of Meta's configs for transformers, by the widths that they released.
_ROPE_FACTORS = {2048: 32.0, 3072: 32.0, 4096: 8.0, 8192: 8.0, 16384: 8.0}


def _halved(stored: LazyTensor, head_dim: int) -> LazyTensor:
    """Meta's RoPE turns neighbouring channels together; transformers' pairs the two halves of a head."""

    def read(start: int, stop: int) -> torch.Tensor:
        first, last = start - start % head_dim, stop + -stop % head_dim
        pairs = stored.read(first, last).unflatten(0, ((last - first) // head_dim, head_dim // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)[start - first : stop - first]

    return Computed(stored.label, stored.shape, read)


def list_parallel_weights(files: Sequence[Path]) -> dict[str, LazyTensor]:
    """The tensors of consolidated.00.pth, consolidated.01.pth and so on, made whole."""
    shards = [list_weights([file]) for file in files]
    shapes = [{name: weight.shape for name, weight in shard.items()} for shard in shards]
    for file, found in zip(files, shapes, strict=True):
        if odd := min(found.items() ^ shapes[0].items(), default=None):
            raise CheckpointError(f"{file} and {files[0].name} disagree on {odd[0]}. Use one model's files.")
    weights: dict[str, LazyTensor] = {}
    for name, weight in shards[0].items():
        # Llama 2 cuts its embedding by channel, and Llama 3 by token.
        by_channel = name == META_EMBEDDING and weight.shape[1:] != shapes[0].get("norm.weight")
        axis = int(by_channel or name.endswith((".wo.weight", ".w2.weight")))
        weights[name] = joined([shard[name] for shard in shards], axis) if len(weight.shape) == 2 else weight
    return weights


def rename(weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    def translate(match: re.Match[str]) -> str:
        return f"{match[1] or ''}{_MODULES.get(match[2], match[2])}.weight"

    return {re.sub(r"^(layers\.\d+\.)?(.*)\.weight$", translate, name): w for name, w in weights.items()}


def reorder_rope_rows(weights: Mapping[str, LazyTensor], head_dim: int) -> dict[str, LazyTensor]:
    turned = ("q_proj.weight", "k_proj.weight", "q_proj.bias", "k_proj.bias")
    return {name: _halved(w, head_dim) if name.endswith(turned) else w for name, w in weights.items()}


def translate_params(params: Settings, weights: Mapping[str, LazyTensor], where: str) -> Settings:
    """A params.json as a config.json. Sizes that it leaves open come from `weights`."""
    refuse_settings(params, params.keys() - _SETTINGS.keys() - _OTHER_SETTINGS - _BOOKKEEPING, where)
    for key in ("dim", "n_layers", "n_heads"):
        if not isinstance(params.get(key), int):
            raise CheckpointError(f"{where} needs a whole number for {key}. Use the model's own params.json.")
    given = {theirs: params[key] for key, theirs in _SETTINGS.items() if params.get(key) not in (None, -1)}
    sized = {"vocab_size": STORED_EMBEDDING, "intermediate_size": "layers.0.mlp.gate_proj.weight"}
    settings: Settings = {key: weights[name].shape[0] for key, name in sized.items() if name in weights}
    settings |= {
        "model_type": "mistral" if params.get("sliding_window") else "llama",
        "num_key_value_heads": params["n_heads"],
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": STORED_HEAD not in weights,
        "max_position_embeddings": 4096 if params.get("rope_theta") in (None, 10_000) else 8192,
    }
    if not isinstance(params.get("use_scaled_rope") or False, bool):
        raise CheckpointError(f"{where} needs true or false for use_scaled_rope. Correct it.")
    if params.get("use_scaled_rope"):
        if not (factor := params.get("rope_scale_factor") or _ROPE_FACTORS.get(params["dim"])):
            raise CheckpointError(
                f"{where} has use_scaled_rope, and no model of Meta's has the dim {params['dim']} to tell by how "
                "much. Add the rope_scale_factor that it was trained with: Llama 3.1's is 8, and 3.2's is 32."
            )
        settings["max_position_embeddings"] = 131_072
        settings["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return settings | given
