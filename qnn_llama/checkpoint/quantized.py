"""The tensors of a checkpoint that is quantized already, joined into matrices that read as float ones do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from qnn_llama.checkpoint.config.quantization import Declared, Storage
from qnn_llama.checkpoint.weights import Computed, LazyTensor, Stored
from qnn_llama.errors import CheckpointError

_CODES = ("weight", "weight_packed", "embedding_quantized")
_SCALES = ("weight_scale", "weight_scale_inv", "embedding_scale")
# Scales of activations that calibration finds anew. Gemma's also clip, so `Quantized.steps` keeps those.
_CALIBRATED = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "k_cache_scale", "v_cache_scale"),
)
Rows = Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class Coded(Computed):
    """Its rows are its codes times a scale for each, as the NPU has them."""

    bits: int
    codes: Rows  # int8


@dataclass(frozen=True)
class Quantized:
    weights: dict[str, LazyTensor]
    matrices: frozenset[str]  # the names of those that were stored with scales
    steps: dict[
        str, tuple[float, float]
    ]  # of a matrix's 8-bit input and output, which clip there; 0 for none


def join_quantized(stored: Mapping[str, Stored], declared: Declared) -> Quantized:
    left = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in _CALIBRATED}
    matrices, steps = dict[str, LazyTensor](), {}
    for module in [name.rpartition(".")[0] for name in left if name.rpartition(".")[2] in _SCALES]:
        parts = {name[len(module) + 1 :]: name for name in left if name.rpartition(".")[0] == module}
        own = {part: left.pop(name) for part, name in parts.items() if part != "bias"}
        sides = [own.pop(f"{side}_activation_scale", None) for side in ("input", "output")]
        before, after = (float(side.whole().max()) if side else 0.0 for side in sides)
        if before or after:
            steps[f"{module}.weight"] = before, after
        matrices[f"{module}.weight"] = _matrix(own, declared)
    return Quantized({**left, **matrices}, frozenset(matrices), steps)


def _matrix(parts: dict[str, Stored], declared: Declared) -> LazyTensor:
    scales = next(parts.pop(name) for name in _SCALES if name in parts)
    stored = next((parts.pop(name) for name in _CODES if name in parts), None)
    storage = declared.storage(scales.key.rpartition(".")[0])
    zeros, groups, size = (parts.pop(f"weight_{name}", None) for name in ("zero_point", "g_idx", "shape"))
    if parts or not (stored and storage and len(stored.shape) == 2):
        raise _mismatch(scales)
    shape, codes = _unpacked(stored, storage, size)
    # [row groups, column groups]
    grid = scales.shape if len(scales.shape) == 2 else (scales.shape[0] if scales.shape else 1, 1)
    block = storage.block or (-(-shape[0] // grid[0]), -(-shape[1] // grid[1]))
    if grid != (-(-shape[0] // block[0]), -(-shape[1] // block[1])):
        raise _mismatch(scales)

    def spread(values: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        by_row = values.reshape(grid)[torch.arange(start, stop) // block[0]].float()
        order = groups.whole().long() if groups else None
        if order is None or (order < 0).any():
            order = torch.arange(shape[1]) // block[1]
        return by_row if grid[1] == 1 else by_row[:, order]

    def read(start: int, stop: int) -> torch.Tensor:
        values = codes(start, stop).float()
        if zeros:
            points = zeros.whole()
            values -= spread(
                _from_words(points, storage, grid, 0) if points.dtype == torch.int32 else points, start, stop
            )
        return values.mul_(spread(scales.whole(), start, stop))

    if storage.fits_npu and grid[1] == 1 and stored.dtype in ("I8", "U8", "I32"):
        return Coded(stored.label, shape, read, storage.bits, codes)
    return Computed(stored.label, shape, read)


def _unpacked(stored: Stored, storage: Storage, size: Stored | None) -> tuple[tuple[int, int], Rows]:
    rows, columns = stored.shape
    if stored.dtype == "I32" and size:
        columns = int(size.whole()[1])
        return (rows, columns), lambda a, b: _from_words(stored.raw(a, b), storage, (b - a, columns), 1)
    if stored.dtype == "U8" and storage.bits < 8:  # Gemma's: unsigned, the first in a byte's lowest bits
        shifts, middle = torch.arange(0, 8, storage.bits, dtype=torch.uint8), 1 << storage.bits - 1

        def codes(start: int, stop: int) -> torch.Tensor:
            return (stored.raw(start, stop)[..., None] >> shifts & 2 * middle - 1).flatten(1).char() - middle

        return (rows, columns * len(shifts)), codes
    if stored.dtype not in ("I8", "F8_E4M3", "F8_E5M2"):
        raise _mismatch(stored)
    return (rows, columns), stored.raw


def _from_words(words: torch.Tensor, storage: Storage, shape: tuple[int, ...], axis: int) -> torch.Tensor:
    from compressed_tensors.compressors import unpack_from_int32  # takes seconds

    codes: torch.Tensor = unpack_from_int32(words, storage.bits, torch.Size(shape), packed_dim=axis)
    return codes


def _mismatch(tensor: Stored) -> CheckpointError:
    return CheckpointError(
        f"{tensor.label} isn't stored as the quantization_config says. Save the model again, compressed, with "
        "safetensors, or use the unquantized model."
    )
