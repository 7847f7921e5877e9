"""The metadata and tensors of a GGUF file, or of its parts, as the gguf package reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch

from qnn_llama.checkpoint.config.settings import Settings, reading
from qnn_llama.errors import CheckpointError


@dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    offset: int
    row_bytes: int

    @property
    def label(self) -> str:
        return f"{self.name} in {self.file.name}"

    @property
    def is_quantized(self) -> bool:
        return gguf.GGML_QUANT_SIZES[self.kind][0] > 1

    def read(self, start: int, stop: int) -> torch.Tensor:
        if start == stop:
            return torch.empty(0, *self.shape[1:])
        with reading(self.file):
            size, first = (stop - start) * self.row_bytes, self.offset + start * self.row_bytes
            data = np.fromfile(self.file, np.uint8, size, offset=first).reshape(stop - start, self.row_bytes)
            return torch.from_numpy(gguf.dequantize(data, self.kind)).view(-1, *self.shape[1:])


@dataclass(frozen=True)
class Contents:
    file: Path  # the first part, which has the metadata
    metadata: Settings
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def read_contents(files: Sequence[Path]) -> Contents:
    metadata: Settings = {}
    tensors: dict[str, Tensor] = {}
    for file in files:
        with reading(file):
            reader = gguf.GGUFReader(file)
            if reader.byte_order != "I":
                raise ValueError("it is big-endian")
            metadata = {name: field.contents() for name, field in reader.fields.items()} | metadata
            for each in reader.tensors:
                shape = tuple(map(int, reversed(each.shape)))  # ggml lists the columns first
                place = int(each.data_offset), int(each.n_bytes) // shape[0]
                tensors[each.name] = Tensor(file, each.name, shape, each.tensor_type, *place)
    if (kind := metadata.get("general.type", "model")) != "model":
        raise CheckpointError(
            f"{files[0]} is a GGUF of the type {kind}. Give the language model's, or a LoRA in PEFT's format."
        )
    return Contents(files[0], metadata, tensors)
