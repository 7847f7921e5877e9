"""Downloads from the Hugging Face hub, of only the files that are needed."""

import re
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from qnn_llama.checkpoint.config.architecture import read_architecture
from qnn_llama.checkpoint.config.image_settings import PROCESSOR_FILES
from qnn_llama.checkpoint.config.quantization import Declared
from qnn_llama.checkpoint.config.settings import read_settings
from qnn_llama.checkpoint.folder import (
    ADAPTER_CONFIG,
    GGUF_SUFFIX,
    INDEX_SUFFIX,
    WEIGHT_SUFFIXES,
    part_names,
    shard_names,
    weight_names,
)
from qnn_llama.checkpoint.tokenizer import SIDE_FILES, VOCABULARY_FILES
from qnn_llama.checkpoint.vocabularies import MERGES_FILE
from qnn_llama.errors import CheckpointError
from qnn_llama.files import user_path

_LISTING_SECONDS = 15
# What an embedding model or a reranker needs too.
_POOLING_FILES = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json|vocab\.txt"
    r"|sentencepiece\.bpe\.model|\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)"
)


def locate(model: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The file or folder of that name, or else the hub's model of that id, in the hub's cache.

    Without `weights`, only its settings and its tokenizer are fetched.
    """
    if not model.strip():
        raise CheckpointError("The model's name is empty. Give a Hugging Face id, a folder or a file.")
    path = user_path(model)
    if path.exists():
        return path.absolute()
    if model.endswith(WEIGHT_SUFFIXES):
        raise CheckpointError(f"There is no file {path}. Check the path.")
    try:
        return _download(model, revision, weights)
    except CheckpointError:
        raise
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{model} is no file or folder, and no Hugging Face id such as owner/name. Check the path."
        ) from error
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        if cached := _cached(model, revision, weights):
            return cached
        raise CheckpointError(_advice(model, error)) from error


def _download(repo: str, revision: str | None, with_weights: bool) -> Path:
    files = HfApi().model_info(repo, revision=revision, timeout=_LISTING_SECONDS).siblings or []
    names = [file.rfilename for file in files]
    weights = weight_names([name for name in names if "/" not in name], repo) if with_weights else []

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repo, name, revision=revision))

    small = [fetch("config.json")] if "config.json" in names else []
    if small:  # refuse an unsupported model before downloading gigabytes
        settings, where = read_settings(small[0]), f"{repo}'s config.json"
        read_architecture(settings, where)
        Declared.read(settings, where)
    vocabulary = [name for name in VOCABULARY_FILES if name in names][:1]
    vocabulary += [MERGES_FILE] * (vocabulary == ["vocab.json"])
    wanted = (ADAPTER_CONFIG, "params.json", *SIDE_FILES, *PROCESSOR_FILES, *vocabulary)
    small += [fetch(name) for name in wanted if name in names]
    for name in filter(_POOLING_FILES.fullmatch, names):
        fetch(name)
    if not with_weights:
        if not small:
            raise CheckpointError(f"{repo} has no config.json. Give a model in transformers' format.")
        return small[0].parent
    if weights[0].endswith(INDEX_SUFFIX):
        weights = shard_names(fetch(weights[0]))
    elif weights[0].endswith(GGUF_SUFFIX):
        weights = part_names(weights[0])
    paths = [fetch(name) for name in weights]
    return paths[0].parent


def _cached(repo: str, revision: str | None, with_weights: bool) -> Path | None:
    try:
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    except errors.LocalEntryNotFoundError:
        return None
    suffixes = WEIGHT_SUFFIXES if with_weights else (".json",)
    return folder if any(file.suffix in suffixes for file in folder.iterdir()) else None


def _advice(repo: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its licence at {constants.ENDPOINT}/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{repo} is neither a path here nor a model on the Hugging Face hub. Check the spelling. "
            "If the model is private, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is neither a path here nor a cached model. Unset HF_HUB_OFFLINE to download it."
    return (
        f"{repo} is neither a path here nor a cached model, and downloading it failed: "
        f"{' '.join(str(error).split()).rstrip('.')}. Check the network and the free space in "
        f"{constants.HF_HUB_CACHE}, or download it elsewhere and give its folder."
    )
