"""Tensors in safetensors and PyTorch files. A file is mapped only while it is being read."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from safetensors import safe_open

from qnn_llama.checkpoint.config.settings import FROM_MLX, reading
from qnn_llama.errors import CheckpointError

_FLOATS = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}
# Left in front of tensor names by torch.compile, DistributedDataParallel, PEFT and transformers' classes.
_WRAPPERS = re.compile(r"^((_orig_mod|module|base_model|language_model|text_model|model|bert|roberta)\.)+")
# Lists of positions, RoPE tables and causal masks, which follow from the settings.
_DERIVED = re.compile(
    r"embeddings\.(position|token_type)_ids$|"
    r"rotary_emb\.inv_freq$|^rope\.freqs$|^freqs_c(os|is)$|^freqs_sin$|attention\.mask$"
)


class LazyTensor(Protocol):
    """A tensor that is read on demand."""

    @property
    def label(self) -> str:
        """Its name and file, for messages."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def read(self) -> Callable[[int, int], torch.Tensor]:
        """A float32 copy of the rows from a start to a stop."""


@dataclass(frozen=True)
class Computed:
    """A tensor whose rows are made from those of others."""

    label: str
    shape: tuple[int, ...]
    read: Callable[[int, int], torch.Tensor]


@dataclass(frozen=True)
class Stored:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    from_mlx: bool = field(default=False, kw_only=True)

    @property
    def label(self) -> str:
        return f"{self.key} in {self.file.name}"

    def read(self, start: int, stop: int) -> torch.Tensor:
        return _copy(self.raw(start, stop))

    def raw(self, start: int, stop: int) -> torch.Tensor:
        """In its stored type, and perhaps still in the file's memory."""
        with reading(self.file), safe_open(self.file, "pt") as tensors:
            rows: torch.Tensor = tensors.get_slice(self.key)[start:stop]
            return rows

    def whole(self) -> torch.Tensor:
        with reading(self.file), safe_open(self.file, "pt") as tensors:
            return tensors.get_tensor(self.key)


@dataclass(frozen=True)
class _Pickled(Stored):
    """Read from its place in the file, so that the whole model isn't unpickled for every read."""

    outline: torch.Tensor  # on the meta device: its type, its strides, and its storage's place in the file

    def read(self, start: int, stop: int) -> torch.Tensor:
        storage = self.outline.untyped_storage()
        first = cast(int, storage._checkpoint_offset)
        end = first + storage.nbytes()
        with reading(self.file):
            data = torch.from_file(str(self.file), shared=False, size=end, dtype=torch.uint8)
            values = data[first:].view(self.outline.dtype)[self.outline.storage_offset() :]
            return _copy(values.as_strided(self.shape, self.outline.stride())[start:stop])


def joined(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """A matrix that was cut into equal parts."""
    rows, columns = parts[0].shape

    def read(start: int, stop: int) -> torch.Tensor:
        if axis == 1:
            return torch.cat([part.read(start, stop) for part in parts], dim=1)
        spans = [[min(max(row - i * rows, 0), rows) for row in (start, stop)] for i in range(len(parts))]
        return torch.cat([part.read(*span) for part, span in zip(parts, spans, strict=True)])

    shape = (rows, columns * len(parts)) if axis == 1 else (rows * len(parts), columns)
    return Computed(f"{parts[0].label} and its other parts", shape, read)


def less_one(norm: LazyTensor) -> LazyTensor:
    """For a family whose norms multiply by 1 + weight, from a format that stores that sum."""
    return Computed(norm.label, norm.shape, lambda start, stop: norm.read(start, stop) - 1)


def list_weights(files: Iterable[Path], *, quantized: bool = False) -> dict[str, Stored]:
    """The tensors of all `files`, from their headers, by name without wrappers' prefixes."""
    weights: dict[str, Stored] = {}
    for stored in (stored for file in files for stored in _headers(file)):
        name = bare_name(stored.key)
        if _DERIVED.search(name):
            continue
        if name in weights:
            raise CheckpointError(
                f"One tensor is stored twice: {weights[name].label} and {stored.label}. Remove the stale one."
            )
        weights[name] = stored
    if not quantized:
        check_floats(weights.values())
    return weights


def check_floats(tensors: Iterable[LazyTensor]) -> None:
    for stored in (each for each in tensors if isinstance(each, Stored) and each.dtype not in _FLOATS):
        if stored.from_mlx:
            raise CheckpointError(f"MLX has quantized {stored.label}. {FROM_MLX}")
        raise CheckpointError(
            f"{stored.label} is {stored.dtype}, and no quantization_config gives it scales. Use the unquantized "
            "model, in fp32, fp16 or bf16."
        )


def bare_name(key: str) -> str:
    """The same for a tensor as it was published and as transformers renames it."""
    return _WRAPPERS.sub("", key).replace("vision_tower.vision_model.", "vision_tower.")


def load_pytorch(file: Path) -> dict[str, Any]:
    """Plain data, and tensors without their values. Nothing in the file is run."""
    with reading(file):
        if not zipfile.is_zipfile(file):
            raise ValueError("it is cut short, or is neither safetensors nor a file of PyTorch 1.6 or later")
        try:
            return dict(torch.load(file, map_location="meta", weights_only=True, mmap=True))
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{file} holds Python objects besides tensors, and loading those could run code. "
                "Save only the model's state_dict(), or use save_pretrained()."
            ) from error


def _headers(file: Path) -> list[Stored]:
    with reading(file):
        if file.suffix != ".safetensors":
            return [_Pickled(file, k, tuple(t.shape), str(t.dtype), t) for k, t in _state_dict(file).items()]
        with safe_open(file, "pt") as tensors:
            keys, from_mlx = tensors.keys(), (tensors.metadata() or {}).get("format") == "mlx"
            slices = {key: tensors.get_slice(key) for key in keys}
            return [
                Stored(file, key, tuple(s.get_shape()), s.get_dtype(), from_mlx=from_mlx)
                for key, s in slices.items()
            ]


def _state_dict(file: Path) -> dict[str, torch.Tensor]:
    """Training scripts save the weights under one of a few keys, beside the optimizer's state."""
    saved = load_pytorch(file)
    nested = (saved[key] for key in ("model", "state_dict", "model_state_dict") if key in saved)
    return {key: value for key, value in next(nested, saved).items() if isinstance(value, torch.Tensor)}


def _copy(mapped: torch.Tensor) -> torch.Tensor:
    return mapped.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
