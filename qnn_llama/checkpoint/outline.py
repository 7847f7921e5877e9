"""A model as its settings describe it, with no weight read or downloaded."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from qnn_llama.checkpoint import encoder_settings, model_name, open_checkpoint
from qnn_llama.checkpoint.config.architecture import Architecture, read_architecture
from qnn_llama.checkpoint.config.quantization import Declared
from qnn_llama.checkpoint.config.settings import Settings, read_settings, reading
from qnn_llama.checkpoint.config.wrappers import is_wrapper
from qnn_llama.checkpoint.folder import ADAPTER_CONFIG, is_gguf
from qnn_llama.checkpoint.folding import stored_matrices
from qnn_llama.checkpoint.formats import named_base
from qnn_llama.checkpoint.hub import locate
from qnn_llama.checkpoint.lora import read_adapter_settings
from qnn_llama.checkpoint.pooled.modules import read_pooled
from qnn_llama.checkpoint.tokenizer import read_tokenizer
from qnn_llama.errors import CheckpointError
from qnn_llama.files import user_path
from qnn_llama.model.config import ModelConfig
from qnn_llama.text.spec import TokenizerSpec


@dataclass(frozen=True)
class Outline:
    name: str
    config: ModelConfig
    tokenizer: TokenizerSpec | None
    notes: tuple[str, ...]
    quantized_bits: dict[str, int | None] = field(default_factory=dict)  # as `Checkpoint` has them


def read_outline(
    model: str, *, params: Path | None, tokenizer: Path | None, image_size: int | None, base: str | None
) -> Outline:
    """As `open_checkpoint`, but a folder needs only its config.json, and `model` may be that file itself."""
    path, source = locate(model, weights=False), model
    folders = [_folder(path)]
    if (adapter := folders[0] / ADAPTER_CONFIG).exists() and (path.is_dir() or path.stem == "adapter_model"):
        settings = read_adapter_settings(adapter)
        source = base or named_base(folders[0], settings)
        path = locate(source, None if base else settings.get("revision"), weights=False)
        folders.append(_folder(path))
    is_settings = path.suffix == ".json" and not path.name.endswith(".index.json")
    file = user_path(params) if params else path if is_settings else folders[-1] / "config.json"
    settings = read_settings(file) if (params or file.exists()) and not is_gguf(path) else {}
    if "model_type" not in settings:
        # Meta's, llama2.c's and GGUF's settings leave some sizes to the tensors' shapes, which their files list.
        if is_settings or not user_path(source).exists():
            raise CheckpointError(
                f"{source} has no config.json with a model_type, and other settings leave sizes open. "
                "Give a folder that has the weights too: only their shapes are read."
            )
        whole = open_checkpoint(source, params=params, tokenizer=tokenizer, image_size=image_size)
        return Outline(model_name(model), whole.config, whole.tokenizer, whole.notes, whole.quantized_bits)
    declared = Declared.read(settings, str(file))
    architecture = read_architecture(settings, str(file))
    config, bits = architecture.config, _declared_bits(declared, architecture, settings) if declared else {}
    bits = dict.fromkeys(bits) if len(folders) > 1 else bits  # an adapter may change any matrix
    given = user_path(tokenizer).absolute() if tokenizer else None
    if pooled := read_pooled(config, settings, folders, given):
        return Outline(
            model_name(model),
            pooled.config,
            pooled.tokenizer,
            (),
            {name: each for name, each in bits.items() if name != "head"},
        )
    spec = read_tokenizer(given, folders, settings, config.vocab_size, chats=False)
    encoder, notes = encoder_settings(settings, tuple(folders), spec, config.hidden_size, image_size)
    return Outline(
        model_name(model), replace(config, encoder=encoder[0] if encoder else None), spec, notes, bits
    )


def _declared_bits(
    declared: Declared, architecture: Architecture, settings: Settings
) -> dict[str, int | None]:
    prefix, bits = "model.language_model." if is_wrapper(settings) else "model.", dict[str, int | None]()
    for name, stored in stored_matrices(architecture).items():
        if storage := declared.storage(prefix * (name != "head") + stored.removesuffix(".weight")):
            config, kind = architecture.config, name.rpartition(".")[2]
            is_derived = {"embedding": config.per_layer_size, "q_proj": config.attention_gate}.get(kind)
            bits[name] = storage.bits if storage.fits_npu and not is_derived else None
    return bits


def adapter_rank(source: str) -> int:
    file = _folder(locate(source, weights=False)) / ADAPTER_CONFIG
    settings = read_adapter_settings(file)
    with reading(file):
        return int(max([settings["r"], *(settings.get("rank_pattern") or {}).values()]))


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent
