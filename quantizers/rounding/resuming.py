"""Results that a quantization job keeps on disk, so that after a kill it goes on where it stopped."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter
from safetensors.torch import load_file

from qnn_llama.bundle.weights import save_arrays
from qnn_llama.files import write_text
from qnn_llama.model.pytorch.interpreter import Values
from qnn_llama.quantizers.rounding.layerwise import Streams

Kept = TypeVar("Kept")


def kept(path: Path, kind: type[Kept], make: Callable[[], Kept]) -> Kept:
    adapter = TypeAdapter(kind)
    if not path.exists():
        write_text(path, adapter.dump_json(make()).decode())
    return adapter.validate_json(path.read_bytes())


def save_tensors(path: Path, tensors: Values) -> None:
    save_arrays(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def save_streams(path: Path, streams: Streams) -> None:
    tensors = {f"{kind} {n}": t for kind, stream in vars(streams).items() for n, t in enumerate(stream)}
    save_tensors(path, tensors)


def load_streams(path: Path) -> Streams:
    tensors = load_file(path)
    names = [[f"{kind} {n}" for n in range(len(tensors))] for kind in ("quantized", "exact")]
    return Streams(*([tensors[name].clone() for name in stream if name in tensors] for stream in names))
