"""Any format, read into one form: transformers' settings and tensor names."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from qnn_llama.checkpoint import lora, meta, mlx
from qnn_llama.checkpoint.config.architecture import Architecture, read_architecture
from qnn_llama.checkpoint.config.quantization import Declared
from qnn_llama.checkpoint.config.settings import Settings, read_settings
from qnn_llama.checkpoint.config.wrappers import belongs_to_encoder
from qnn_llama.checkpoint.folder import ADAPTER_CONFIG, GGUF_SUFFIX, weight_files
from qnn_llama.checkpoint.folding import STORED_EMBEDDING, STORED_HEAD, with_tied_head
from qnn_llama.checkpoint.ggml.files import Contents, read_contents
from qnn_llama.checkpoint.ggml.settings import check_architecture, translate_metadata
from qnn_llama.checkpoint.ggml.tensors import translate_tensors
from qnn_llama.checkpoint.hub import locate
from qnn_llama.checkpoint.quantized import join_quantized
from qnn_llama.checkpoint.weights import LazyTensor, check_floats, list_weights, load_pytorch
from qnn_llama.errors import CheckpointError


@dataclass(frozen=True)
class RawCheckpoint:
    architecture: Architecture
    weights: dict[str, LazyTensor]
    settings: Settings
    settings_file: Path
    files: tuple[Path, ...]  # of weights
    folders: tuple[Path, ...]  # where a tokenizer may be: an adapter's before its base model's
    chats: bool  # in Meta's format. llama2.c's and Mistral's models have Meta's layout, but not that
    encoders: dict[str, LazyTensor]  # the tensors of a multimodal checkpoint that aren't in `weights`
    adapter_scales: tuple[float, ...] = ()
    encoder_fault: str | None = None  # why an adapter can't be merged into `encoders`
    quantized: frozenset[str] = frozenset()  # the matrices that were stored with scales
    steps: dict[str, tuple[float, float]] = field(default_factory=dict)  # as in `Quantized`
    gguf: Contents | None = None  # has the tokenizer that `folders` lack


class BaseUnavailable(CheckpointError):
    """The model that an adapter names is elsewhere, or is a quantized copy."""


def is_adapter(path: Path) -> bool:
    return weight_files(path)[0].stem == "adapter_model"


def read_raw(path: Path, params: Path | None, base: RawCheckpoint | None = None) -> RawCheckpoint:
    """`base` takes the place of the model that an adapter names."""
    files = weight_files(path)
    return _adapted(files[0], params, base) if is_adapter(path) else _whole(files, params)


def _whole(files: list[Path], params: Path | None) -> RawCheckpoint:
    if files[0].suffix == GGUF_SUFFIX:
        return _gguf(files, params)
    parallel = len(files) > 1 and files[0].name == "consolidated.00.pth"
    stored = {} if parallel else list_weights(files, quantized=True)
    weights = meta.list_parallel_weights(files) if parallel else dict[str, LazyTensor](stored)
    from_meta = meta.META_EMBEDDING in weights
    embedded = _llama2c_settings(files[0]) if from_meta else {}
    settings_file = params or (files[0] if embedded else _settings_beside(files[0], from_meta))
    settings = embedded | (read_settings(settings_file) if params or not embedded else {})
    chats = from_meta and not embedded and ("multiple_of" in settings or "hidden_dim" not in settings)
    declared = Declared.read(settings, str(settings_file))
    joined = join_quantized(stored, declared) if declared else None
    weights = joined.weights if joined else weights
    check_floats(
        tensor for name, tensor in weights.items() if not (joined and belongs_to_encoder(settings, name))
    )
    if from_meta:
        weights = meta.rename(weights)
    if "dim" in settings or (from_meta and "model_type" not in settings):
        settings = meta.translate_params(settings, weights, str(settings_file))
    architecture = read_architecture(settings, str(settings_file))
    if from_meta:
        weights = meta.reorder_rope_rows(weights, architecture.config.head_dim)
    encoders = {name: weight for name, weight in weights.items() if belongs_to_encoder(settings, name)}
    weights = mlx.translate({k: v for k, v in weights.items() if k not in encoders}, architecture.family)
    return RawCheckpoint(
        architecture=architecture,
        weights=with_tied_head(weights, architecture.tied),
        settings=settings,
        settings_file=settings_file,
        files=tuple(files),
        folders=(files[0].parent,),
        chats=chats,
        encoders=encoders,
        quantized=joined.matrices if joined else frozenset(),
        steps=joined.steps if joined else {},
    )


def _gguf(files: list[Path], params: Path | None) -> RawCheckpoint:
    """It is whole in itself, and files beside it may be another model's."""
    contents, settings_file = read_contents(files), params or files[0]
    check_architecture(contents)
    settings = read_settings(params) if params else translate_metadata(contents)
    architecture = read_architecture(settings, str(settings_file))
    stored = translate_tensors(contents, architecture)
    tied = architecture.tied and STORED_EMBEDDING in stored.matrices and STORED_HEAD not in stored.weights
    return RawCheckpoint(
        architecture=architecture,
        weights=with_tied_head(stored.weights, architecture.tied),
        settings=settings,
        settings_file=settings_file,
        files=tuple(files),
        folders=(),
        chats=False,
        encoders={},
        quantized=stored.matrices | {STORED_HEAD} if tied else stored.matrices,
        gguf=contents,
    )


def _llama2c_settings(weights: Path) -> Settings:
    settings = None if weights.suffix == ".safetensors" else load_pytorch(weights).get("model_args")
    return settings if isinstance(settings, dict) else {}


def _settings_beside(weights: Path, from_meta: bool) -> Path:
    names = ("params.json", "config.json") if from_meta else ("config.json", "params.json")
    for name in names:
        if weights.with_name(name).exists():
            return weights.with_name(name)
    raise CheckpointError(f"There is no {names[0]} beside {weights}. Put it there, or give it with --params.")


def named_base(folder: Path, settings: Settings) -> str:
    """The model that the adapter in `folder` was trained on."""
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise CheckpointError("The adapter names no base model.")
    return str(folder / name) if (folder / name).exists() and not Path(name).exists() else name


def _read_base(folder: Path, settings: Settings, params: Path | None) -> RawCheckpoint:
    try:
        return _whole(weight_files(locate(named_base(folder, settings), settings.get("revision"))), params)
    except (CheckpointError, OSError) as error:
        raise BaseUnavailable(
            f"Can't open the base_model_name_or_path of {folder / ADAPTER_CONFIG}. {error} "
            "To add the adapter to an unquantized copy of that model, name the copy with --checkpoint."
        ) from error


def _adapted(file: Path, params: Path | None, base: RawCheckpoint | None) -> RawCheckpoint:
    folder = file.parent
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise CheckpointError(
            f"{folder} holds both a whole model and an adapter, which may already be merged into it. "
            "Give the model's weight file, or move the adapter to a folder of its own."
        )
    settings = lora.read_adapter_settings(folder / ADAPTER_CONFIG)
    base = base or _read_base(folder, settings, params)
    in_encoder = partial(belongs_to_encoder, base.settings)
    merged, fault = lora.merge(base.weights | base.encoders, list_weights([file]), settings, in_encoder)
    encoders = {name: weight for name, weight in merged.items() if in_encoder(name)}
    weights = {name: weight for name, weight in merged.items() if name not in encoders}
    config = base.architecture.config
    if STORED_EMBEDDING in weights:  # fine-tuning may have added tokens
        config = replace(config, vocab_size=weights[STORED_EMBEDDING].shape[0])
    return replace(
        base,
        architecture=replace(base.architecture, config=config),
        weights=weights,
        files=(*base.files, file),
        folders=(folder, *base.folders),
        encoders=encoders,
        adapter_scales=(*base.adapter_scales, *lora.scales(merged)),
        encoder_fault=fault,
    )
