"""sentence-transformers' own files: the modules after the model, its prompts, and the length of a text."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qnn_llama.checkpoint.config.settings import Settings, read_settings, reading, refuse_settings
from qnn_llama.checkpoint.pooled.texts import read_texts
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.pooling import DenseActivation, Pooling
from qnn_llama.text.spec import TokenizerSpec

MODULES = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_ACTIVATIONS: dict[str, DenseActivation] = {"Identity": "none", "Tanh": "tanh", "Sigmoid": "sigmoid"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
_UNSUPPORTED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *(
        f"{part}_{kind}"
        for part in ("model", "tokenizer", "processor", "config")
        for kind in ("args", "kwargs")
    ),
)
_ANOTHER = "They change what the model computes, so use another."


@dataclass(frozen=True)
class Pooled:
    config: ModelConfig
    tokenizer: TokenizerSpec
    dense_folders: tuple[Path, ...]


def read_pooled(
    config: ModelConfig, settings: Settings, folders: Sequence[Path], tokenizer: Path | None
) -> Pooled | None:
    """None for a model that generates. Each file comes from the first folder that has it."""
    home = next((folder for folder in folders if (folder / MODULES).exists()), None)
    if home is None and not config.post_norms:
        if config.both_ways:
            raise CheckpointError(
                f"The model has use_bidirectional_attention, so it can't generate, and {folders[0]} has no "
                f"{MODULES} that says how it embeds. Give the folder that sentence-transformers saved."
            )
        return None
    home = home or folders[0]
    if any(layer.mixer != "attention" or layer.shares is not None for layer in config.layers) or (
        config.per_layer_size or config.attention_softcap or config.long_rope_after
    ):
        raise CheckpointError(
            f"{home} has a {config.family} model with pooling, and that isn't supported. Use a BERT, an "
            "XLM-RoBERTa, or a decoder such as Qwen3 or Gemma 3."
        )
    file = next(
        (home / name for name in _TRANSFORMER_FILES if (home / name).exists()), home / _TRANSFORMER_FILES[0]
    )
    model, transformer = (read_settings(each) if each.exists() else {} for each in (home / _MODEL_FILE, file))
    refuse_settings(transformer, filter(transformer.get, _UNSUPPORTED), str(file), _ANOTHER)
    if set(transformer.get("modality_config", ["text"])) != {"text"}:
        refuse_settings(transformer, ["modality_config"], str(file), _ANOTHER)
    modules = _modules(home)
    classifies = any(
        str(name).endswith("ForSequenceClassification") for name in settings.get("architectures") or ()
    )
    reranks = classifies and not modules and config.post_norms
    after = _ranker(settings, model, home) if reranks else _embedder(modules, config, home)
    folders_of_dense = tuple(folder for kind, folder in modules if kind == "Dense")
    texts = read_texts(tokenizer or folders, config, settings, model | transformer, reranks)
    fields = texts.fields(after.pop("pools_prompt")) | after
    pooling = Pooling(
        both_ways=config.both_ways, centred=config.post_norms, norm_eps=config.norm_eps, **fields
    )
    kept = model.get("truncate_dim")
    if kept is not None and not (isinstance(kept, int) and kept > 0):
        refuse_settings(model, ["truncate_dim"], str(home / _MODEL_FILE), "Give a count, or null.")
    pooling = replace(pooling, dimensions=min(pooling.dimensions, kept or pooling.dimensions))
    return Pooled(replace(config, pooling=pooling), texts.spec, folders_of_dense)


def _modules(home: Path) -> list[tuple[str, Path]]:
    """Those after the transformer. Their classes are only names here: none is imported."""
    if not (path := home / MODULES).exists():
        return []
    with reading(path):
        listed = [(str(each["type"]), str(each["path"])) for each in json.loads(path.read_bytes())]
        if not all(re.fullmatch(r"(\w[\w.-]*)?", folder) for _, folder in listed) or listed[0][1]:
            raise ValueError("its modules must lie in folders beside it, and the model in its own")
    kinds = [
        name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name for name, _ in listed
    ]
    if not re.fullmatch("Transformer( Pooling( Dense)*( Normalize)?)?", " ".join(kinds)):
        raise CheckpointError(
            f"{path} has the modules {', '.join(kinds)}. Use a model that has a Transformer, a Pooling, and then "
            "only Dense and Normalize."
        )
    return [(kind, home / folder) for kind, (_, folder) in zip(kinds[1:], listed[1:], strict=True)]


def _embedder(modules: list[tuple[str, Path]], config: ModelConfig, home: Path) -> dict[str, Any]:
    """With no modules it takes the mean, as sentence-transformers does."""
    if not modules and (home / MODULES).exists():
        raise CheckpointError(f"{home / MODULES} has no Pooling. Of rerankers, use a BERT or an XLM-RoBERTa.")
    pooling = read_settings(modules[0][1] / "config.json") if modules else {}
    flags = [
        key.removeprefix("pooling_mode_")
        for key, on in pooling.items()
        if key.startswith("pooling_mode_") and on
    ]
    mode = pooling.get("pooling_mode") or [_OLDER_MODES.get(flag, flag) for flag in flags] or "mean"
    mode = mode[0] if isinstance(mode, list) and len(mode) == 1 else mode
    if mode not in ("mean", "cls", "lasttoken"):
        raise CheckpointError(
            f"{home} pools by {mode}. Use a model that pools by mean, cls or lasttoken alone."
        )
    dense, size = ["none"], config.hidden_size
    for file in (folder / "config.json" for kind, folder in modules if kind == "Dense"):
        own = read_settings(file)
        names = [
            key for key in ("module_input_name", "module_output_name") if own.get(key) != "sentence_embedding"
        ]
        refuse_settings(own, filter(own.get, ["use_residual", *names]), str(file), _ANOTHER)
        with reading(file):
            size = int(own["out_features"])
        dense.append(_activation(own.get("activation_function", "torch.nn.Tanh"), file))
    return {
        "mode": mode,
        "pools_prompt": pooling.get("include_prompt", True),
        "dense": tuple(dense),
        "normalize": any(kind == "Normalize" for kind, _ in modules),
        "dimensions": size,
    }


def _ranker(settings: Settings, model: Settings, home: Path) -> dict[str, Any]:
    if (labels := len(settings.get("id2label") or range(settings.get("num_labels", 2)))) != 1:
        raise CheckpointError(
            f"{home} classifies into {labels} labels. Use a cross-encoder that gives one score."
        )
    named = (
        model.get("activation_fn")
        or (settings.get("sentence_transformers") or {}).get("activation_fn")
        or settings.get("sbert_ce_default_activation_function")
    )
    dense = ("none", "tanh", _activation(named or "torch.nn.Sigmoid", home))
    return {"mode": "cls", "pools_prompt": True, "dense": dense, "dimensions": 1}


def _activation(name: object, where: Path) -> DenseActivation:
    if not (str(name).startswith("torch.") and (found := _ACTIVATIONS.get(str(name).rpartition(".")[2]))):
        raise CheckpointError(
            f"{where} has the activation {name}. Use a model with {', '.join(_ACTIVATIONS)}."
        )
    return found
