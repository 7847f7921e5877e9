"""Quantized weights on disk: a safetensors file for the embedding, for each layer, and for the head."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from qnn_llama.files import replacing
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import Stage
from qnn_llama.model.quantized import Matrix, Weight

EMBEDDING_FILE = "weights/embedding.safetensors"
HEAD_FILE = "weights/head.safetensors"  # with the final norm; or the dense layers of a model that pools
_PACKED = {4: "nibbles", 2: "crumbs"}  # by bits. A byte's first code is in its lowest ones


def layer_file(index: int) -> str:
    return f"weights/layer_{index}.safetensors"


def encoder_file(block: int) -> str:
    return f"weights/encoder_{block}.safetensors"


def decoder_files(config: ModelConfig) -> list[str]:
    return [EMBEDDING_FILE, *map(layer_file, range(len(config.layers))), HEAD_FILE]


def weight_files(config: ModelConfig) -> list[str]:
    return [*decoder_files(config), *map(encoder_file, range(config.encoder.blocks if config.encoder else 0))]


def stage_files(stage: Stage) -> list[str]:
    if stage.kind == "head":
        return [HEAD_FILE]
    return [*map(layer_file if stage.kind == "layers" else encoder_file, stage.span)]


def save_weights(path: Path, weights: Mapping[str, Weight]) -> None:
    arrays: dict[str, NDArray[Any]] = {}
    for name, weight in weights.items():
        if not isinstance(weight, Matrix):
            arrays[name] = weight
            continue
        arrays[f"{name}:scales"] = weight.scales
        if weight.block_scales is not None:
            arrays[f"{name}:block_scales"] = weight.block_scales
        if weight.bits < 8:
            each, codes = 8 // weight.bits, weight.codes.view(np.uint8) & (1 << weight.bits) - 1
            parts = (codes[:, place::each] << place * weight.bits for place in range(each))
            arrays[f"{name}:{_PACKED[weight.bits]}"] = reduce(np.bitwise_or, parts)
        else:
            arrays[f"{name}:codes"] = weight.codes
    save_arrays(path, arrays)


def save_arrays(
    path: Path, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None
) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as scratch:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        try:
            save_file(contiguous, scratch, metadata)
        except SafetensorError as error:  # how the library reports a full disk
            raise OSError(f"Can't write {path}: {error}") from error
        scratch.chmod(path.parent.stat().st_mode & 0o666)


def load_weights(path: Path) -> dict[str, Weight]:
    return weights_of(load_file(path))


def weights_of(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for key, array in arrays.items():
        name, _, part = key.partition(":")
        if not part:
            weights[name] = array
        elif part in ("codes", *_PACKED.values()):
            bits = next((bits for bits in _PACKED if _PACKED[bits] == part), 8 * array.itemsize)
            codes = _unpacked(array, bits) if bits < 8 else array
            weights[name] = Matrix(codes, arrays[f"{name}:scales"], bits, arrays.get(f"{name}:block_scales"))
    return weights


def _unpacked(packed: NDArray[np.uint8], bits: int) -> NDArray[np.int8]:
    each = 8 // bits
    codes = np.empty((len(packed), each * packed.shape[1]), np.int8)
    for place in range(each):
        codes[:, place::each] = (packed << 8 - bits * (place + 1)).view(np.int8) >> 8 - bits
    return codes
