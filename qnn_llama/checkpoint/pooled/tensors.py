"""An embedding model's or a reranker's tensors: those of its layers under a decoder's names, and its dense layers."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from qnn_llama.checkpoint.config.bert import first_position
from qnn_llama.checkpoint.config.settings import Settings
from qnn_llama.checkpoint.derived import STORED_EMBEDDING, check_shape
from qnn_llama.checkpoint.folder import weight_files
from qnn_llama.checkpoint.folding import STORED_HEAD
from qnn_llama.checkpoint.formats import RawCheckpoint
from qnn_llama.checkpoint.pooled.modules import Pooled
from qnn_llama.checkpoint.weights import Computed, LazyTensor, list_weights
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import ModelConfig

Dense = tuple[LazyTensor, LazyTensor | None]  # a weight [out, in] and its bias

_LAYER_MODULES = {
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.o_proj",
    "attention.output.LayerNorm": "post_attention_layernorm",
    "intermediate.dense": "mlp.up_proj",
    "output.dense": "mlp.down_proj",
}
# BERT's, and RoBERTa's.
_CLASSIFIERS = (("pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj"))
_OTHER_HEADS = ("pooler.", "cls.", "lm_head.", "classifier.")


def with_pooling(raw: RawCheckpoint, pooled: Pooled) -> tuple[RawCheckpoint, list[Dense]]:
    """The dense layers are those after the final norm."""
    config, where = pooled.config, str(raw.settings_file)
    assert config.pooling
    weights = {name: each for name, each in raw.weights.items() if name != STORED_HEAD}
    if not config.pooling.reranks and any(name.startswith("classifier.") for name in weights):
        raise CheckpointError(
            f"The weights have a classifier, and {where} is of a plain encoder. If this is a reranker's LoRA, "
            "merge it with PEFT's merge_and_unload(), and give what that saves."
        )
    files = [weight_files(folder)[0] for folder in pooled.dense_folders]
    dense = [_dense(list_weights([file]), "linear", str(file)) for file in files]
    if config.pooling.reranks:
        names = _CLASSIFIERS["classifier.dense.weight" in weights]
        dense = [_dense(weights, name, where) for name in names]
    size = config.hidden_size
    for weight, bias in dense:
        check_shape(weight, (max(weight.shape[0], config.pooling.dimensions), size), where)
        size = weight.shape[0]
        if bias:
            check_shape(bias, (size,), where)
    if config.post_norms:
        weights = _as_decoder(weights, config, raw.settings, where)
    architecture = replace(raw.architecture, config=config)
    return replace(raw, architecture=architecture, weights=weights, files=(*raw.files, *files)), dense


def _dense(weights: Mapping[str, LazyTensor], module: str, where: str) -> Dense:
    return _needed(weights, f"{module}.weight", where), weights.get(f"{module}.bias")


def _needed(weights: Mapping[str, LazyTensor], name: str, where: str) -> LazyTensor:
    if name not in weights:
        raise CheckpointError(
            f"The tensors don't match {where}. Missing: {name}. Save the whole model again."
        )
    return weights[name]


def _as_decoder(
    weights: Mapping[str, LazyTensor], config: ModelConfig, settings: Settings, where: str
) -> dict[str, LazyTensor]:
    """The norm after a layer is the next one's input norm, or the final norm."""
    count = len(config.layers)
    modules = {"embeddings.LayerNorm": "layers.0.input_layernorm"}
    for index in range(count):
        at = f"encoder.layer.{index}"
        modules |= {f"{at}.{theirs}": f"layers.{index}.{ours}" for theirs, ours in _LAYER_MODULES.items()}
        modules[f"{at}.output.LayerNorm"] = (
            f"layers.{index + 1}.input_layernorm" if index + 1 < count else "norm"
        )
    tables = [f"embeddings.{name}_embeddings.weight" for name in ("word", "position", "token_type")]
    renamed = {
        STORED_EMBEDDING: _stacked([_needed(weights, n, where) for n in tables], first_position(settings))
    }
    for name, tensor in weights.items():
        module, _, part = name.rpartition(".")
        if name not in tables and not name.startswith(_OTHER_HEADS):
            part = {"gamma": "weight", "beta": "bias"}.get(part, part)  # as the first BERTs name them
            renamed[f"{modules.get(module, module)}.{part}"] = tensor
    return renamed


def _stacked(tables: list[LazyTensor], unused_positions: int) -> LazyTensor:
    spans = [
        range(first, table.shape[0]) for table, first in zip(tables, (0, unused_positions, 0), strict=True)
    ]

    def read(start: int, stop: int) -> torch.Tensor:
        parts = []
        for table, span in zip(tables, spans, strict=True):
            if rows := span[max(start, 0) : max(stop, 0)]:
                parts.append(table.read(rows.start, rows.stop))
            start, stop = start - len(span), stop - len(span)
        return torch.cat(parts)

    return Computed(
        f"{tables[0].label}, with its positions and types,", (sum(map(len, spans)), tables[0].shape[1]), read
    )
