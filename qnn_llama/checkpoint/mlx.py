"""Weights as mlx-lm saves them, translated back to transformers' layout."""

import re
from collections.abc import Mapping

from qnn_llama.checkpoint.config.families import Family
from qnn_llama.checkpoint.weights import Computed, LazyTensor, Stored, joined, less_one
from qnn_llama.errors import CheckpointError

_NORM = re.compile(r"(.*[._]|.*layer)?norm\.weight")


def saved(weights: Mapping[str, LazyTensor]) -> bool:
    return any(isinstance(weight, Stored) and weight.from_mlx for weight in weights.values())


def translate(weights: Mapping[str, LazyTensor], family: Family) -> dict[str, LazyTensor]:
    """Other checkpoints come back as they are."""
    kernels = {name: weight for name, weight in weights.items() if _is_module(name, family, "conv")}
    turned = {name: _taps_last(w) for name, w in kernels.items() if len(w.shape) == 3 and w.shape[2] == 1}
    result = {**weights, **turned}
    # mlx-lm adds the 1 to these norms in the step that turns the kernels, and itself tells by the kernels.
    if family.norms_from_one and turned:
        norms = (n for n in weights if _NORM.fullmatch(n) and not _is_module(n, family, "out_rms"))
        result |= {name: less_one(weights[name]) for name in norms}
    elif family.norms_from_one and kernels and saved(weights):
        raise CheckpointError(
            f"MLX saved {next(iter(kernels.values())).label} in another layout than mlx-lm's, so it is unknown "
            "whether its norms have had 1 added. Save it with mlx_lm.fuse or mlx_lm.convert, or use the original."
        )
    return _with_fused_mlps(result, family) if saved(weights) else result


def _is_module(name: str, family: Family, module: str) -> bool:
    return module in family.modules and name.endswith(f".{family.modules[module]}.weight")


def _taps_last(kernel: LazyTensor) -> LazyTensor:
    channels, taps, _ = kernel.shape
    return Computed(kernel.label, (channels, 1, taps), lambda start, stop: kernel.read(start, stop).mT)


def _with_fused_mlps(weights: dict[str, LazyTensor], family: Family) -> dict[str, LazyTensor]:
    """mlx-lm may give Llama's three matrices to a family that stores two of them as one."""
    fused = family.modules.get("gate_proj")
    if not fused or fused != family.modules.get("up_proj"):
        return weights
    for layer in [name.partition("mlp.")[0] for name in weights if name.endswith(".mlp.gate_proj.weight")]:
        names = [f"{layer}mlp.{part}_proj.weight" for part in ("gate", "up", "down")]
        if all(name in weights and len(weights[name].shape) == 2 for name in names):
            gate, up, down = map(weights.pop, names)
            weights[f"{layer}{fused}.weight"] = joined([gate, up], axis=0)
            weights[f"{layer}{family.modules.get('down_proj', 'mlp.down_proj')}.weight"] = down
    return weights
