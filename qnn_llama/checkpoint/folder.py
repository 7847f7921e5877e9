"""Which files of a folder or hub repository hold the weights."""

import re
from collections.abc import Collection
from pathlib import Path

from qnn_llama.checkpoint.config.settings import FROM_MLX, listing, read_settings
from qnn_llama.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
INDEX_SUFFIX = ".index.json"
GGUF_SUFFIX = ".gguf"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", GGUF_SUFFIX)

# Repositories often hold the same weights in several formats. The first pattern that matches wins.
_USUAL_NAMES = (
    r"adapter_model\.safetensors",
    r"adapter_model\.bin",
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"pytorch_model\.bin",
    r"pytorch_model\.bin\.index\.json",
    r"model-\d+-of-\d+\.safetensors",
    r"consolidated\.\d+\.pth",
)
_NOT_WEIGHTS = re.compile(
    r"\.|optimizer|scheduler|scaler|rng_state|training_args|tokenizer|.*mmproj"
    r"|(?!.*q\d_).*imatrix",  # with a format such as Q4_K, the name is that of weights made with one
    re.IGNORECASE,
)


def weight_names(names: Collection[str], where: str) -> list[str]:
    """The weight files among `names`, or the index that lists them."""
    for pattern in _USUAL_NAMES:
        if found := sorted(name for name in names if re.fullmatch(pattern, name)):
            return found
    _refuse_mlx_adapter(names, where)
    others = sorted(n for n in names if n.endswith(WEIGHT_SUFFIXES) and not _NOT_WEIGHTS.match(n))
    # A GGUF beside other weights is a rounded copy of them. Its first part stands for the rest.
    originals = [name for name in others if not name.endswith(GGUF_SUFFIX)]
    others = originals or [name for name in others if not re.search(r"-(?!00001)\d{5}-of-\d{5}\.", name)]
    if len(others) > 1:
        raise CheckpointError(
            f"{where} has several checkpoints: {listing(others)}. Give the path of one file, "
            "which `hf download REPOSITORY FILE` prints for one on the hub."
        )
    if not others:
        raise CheckpointError(
            f"{where} has no weights in safetensors, PyTorch or GGUF files. Give the folder that "
            "save_pretrained() wrote, or the original of a model that was converted to ONNX."
        )
    return others


def _refuse_mlx_adapter(names: Collection[str], where: str) -> None:
    if any(re.fullmatch(r"(\d+_)?adapters\.(safetensors|npz)", name) for name in names):
        raise CheckpointError(f"{where} is an adapter of MLX's, and only PEFT's are read. {FROM_MLX}")


def shard_names(index: Path) -> list[str]:
    shards = read_settings(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(n, str) and n == Path(n).name for n in shards.values()
    ):
        raise CheckpointError(f"{index} needs a weight_map of files in its own folder. Save the model again.")
    return sorted(set(shards.values()))


def is_gguf(path: Path) -> bool:
    """Whether that is the format which a file or a folder stands for."""
    if not path.is_dir():
        return path.suffix == GGUF_SUFFIX
    return any(path.glob(f"*{GGUF_SUFFIX}")) and weight_files(path)[0].suffix == GGUF_SUFFIX


def part_names(name: str) -> list[str]:
    """Of all files of a numbered set, from that of any."""
    if not (part := re.fullmatch(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.\w+)", name)):
        return [name]
    return [f"{part[1]}{number:0{len(part[2])}}{part[3]}" for number in range(1, int(part[4]) + 1)]


def weight_files(path: Path) -> list[Path]:
    """`path` is a folder, an index, or a weight file, which stands for its whole set."""
    if path.is_dir():
        path = path / weight_names([file.name for file in path.iterdir()], str(path))[0]
    _refuse_mlx_adapter([path.name], str(path))
    if path.name.endswith(INDEX_SUFFIX):
        return [path.with_name(name) for name in shard_names(path)]
    if len(parts := part_names(path.name)) > 1:
        return [*map(path.with_name, parts)]
    if re.fullmatch(r"consolidated\.\d\d\.pth", path.name):
        count = len(list(path.parent.glob("consolidated.[0-9][0-9].pth")))
        return [path.with_name(f"consolidated.{number:02}.pth") for number in range(count)]
    if path.suffix not in WEIGHT_SUFFIXES:
        raise CheckpointError(
            f"{path} isn't a weight file ({', '.join(WEIGHT_SUFFIXES)}). Give one, or the model's folder."
        )
    return [path]
