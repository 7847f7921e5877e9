"""Where each of the decoder's weights lies among transformers' tensors, and what is folded into it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from qnn_llama.checkpoint.config.architecture import Architecture
from qnn_llama.checkpoint.config.families import QKV
from qnn_llama.checkpoint.config.settings import listing
from qnn_llama.checkpoint.derived import STORED_EMBEDDING, Derivation, check_shape
from qnn_llama.checkpoint.weights import LazyTensor
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import Limit

STORED_HEAD = "lm_head.weight"

_MODULES = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in (*QKV, "o_proj", "q_norm", "k_norm")},
    **{name: f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}


@dataclass(frozen=True)
class Folded:
    """(stored + offset) * scale, over the rows of `stored` that begin at `first_row`."""

    stored: LazyTensor
    first_row: int
    shape: tuple[int, ...]
    offset: float
    scale: float

    def read(self, start: int, stop: int) -> torch.Tensor:
        values = self.stored.read(self.first_row + start, self.first_row + stop)
        if self.offset:
            values += self.offset
        if self.scale != 1:
            values *= self.scale
        # The extremes carry any NaN, and finding them needs no second tensor.
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise CheckpointError(
                f"{self.stored.label} has NaN or infinite values. Training may have diverged, or "
                "overflowed fp16: use an earlier checkpoint, or one saved in bf16 or fp32."
            )
        return values


def with_tied_head(weights: Mapping[str, LazyTensor], tied: bool) -> dict[str, LazyTensor]:
    """A tied embedding may be stored under either name. If both are stored, both count, as in transformers."""
    matrix = weights.get(STORED_EMBEDDING) or weights.get(STORED_HEAD)
    shared = dict.fromkeys((STORED_EMBEDDING, STORED_HEAD), matrix) if tied and matrix else {}
    return {**shared, **weights}


def lay_out(architecture: Architecture, weights: Mapping[str, LazyTensor], where: str) -> dict[str, Folded]:
    """Every weight of the decoder. Each stored tensor must be used, whole."""
    shapes, derivation = architecture.config.weight_shapes(), Derivation(architecture, weights, where)
    sources = {name: stored_name(architecture, name) for name in shapes if name not in derivation.derived}
    _check_names(set(sources.values()), derivation.stored, where)
    rows = dict.fromkeys(weights, 0)
    folded = {}
    for name, shape in shapes.items():
        module = name.split(".")[-2]
        offset = float(architecture.family.norms_from_one and module.endswith("_norm"))
        scale = _scale(architecture, module)
        if source := sources.get(name):
            folded[name] = Folded(weights[source], rows[source], shape, offset, scale)
            rows[source] += shape[0]
        else:
            folded[name] = Folded(derivation.derived[name], 0, shape, offset, scale)
    for name, source in sources.items():
        check_shape(weights[source], (rows[source], *shapes[name][1:]), where)
    return folded


def matrix_limits(architecture: Architecture, steps: Mapping[str, tuple[float, float]]) -> tuple[Limit, ...]:
    """From the steps of stored matrices' 8-bit inputs and outputs."""
    limits = []
    for name, stored in stored_matrices(architecture).items():
        if stored in steps:
            before, after = steps[stored]
            limits.append(Limit(name, before, after * _scale(architecture, name.rpartition(".")[2])))
    return tuple(limits)


def stored_matrices(architecture: Architecture) -> dict[str, str]:
    """The name of the tensor that holds each of the decoder's matrices, if one does."""
    modules, shapes = {**_MODULES, **architecture.family.modules}, architecture.config.weight_shapes()
    names = (name for name, shape in shapes.items() if len(shape) == 2 and name.split(".")[-2] in modules)
    return {name.removesuffix(".weight"): stored_name(architecture, name) for name in names}


def stored_name(architecture: Architecture, name: str) -> str:
    modules = {**_MODULES, **architecture.family.modules}
    *layer, module, part = name.split(".")
    return ".".join([*layer, modules[module], part])


def _scale(architecture: Architecture, module: str) -> float:
    return {
        "embedding": architecture.embedding_scale,
        # A norm would undo a scale applied before it.
        "q_norm" if architecture.config.qk_norm else "q_proj": architecture.attention_scale,
        "o_proj": architecture.residual_scale,
        "down_proj": architecture.residual_scale,
        "head": architecture.logit_scale,
    }.get(module, 1.0)


def _check_names(needed: set[str], weights: Mapping[str, LazyTensor], where: str) -> None:
    faults = []
    if missing := needed - weights.keys():
        names = (name if name == STORED_HEAD else f"model.{name}" for name in sorted(missing))
        faults.append(f"Missing: {listing(names)}.")
    if spare := weights.keys() - needed:
        faults.append(f"Not understood: {listing(weights[name].label for name in sorted(spare))}.")
    if faults:
        raise CheckpointError(
            f"The tensors don't match {where}. {' '.join(faults)} "
            "Save the whole language model again, with nothing added, beside its own settings."
        )
