"""A PEFT LoRA adapter, merged into its base model's weights as they are read."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qnn_llama.checkpoint.config.settings import FROM_MLX, Settings, read_settings, refuse_settings
from qnn_llama.checkpoint.folding import STORED_EMBEDDING, STORED_HEAD
from qnn_llama.checkpoint.weights import LazyTensor, Stored
from qnn_llama.errors import CheckpointError

# Settings that are applied here, that the adapter's tensors show, or that only matter in training.
_UNDERSTOOD = re.compile(
    r"""peft_type | base_model_name_or_path | revision | r | lora_alpha | (rank|alpha)_pattern | use_rslora
    | use_dora | (target|exclude)_modules | modules_to_save | layers_(to_transform|pattern) | bias
    | ensure_weight_tying | task_type | inference_mode | lora_dropout | auto_mapping | peft_version
    | megatron_core | qalora_group_size | eva_config | runtime_config | unsloth_.*
    | trainable_token_indices | fan_in_fan_out""",
    re.VERBOSE,
)
# The others, such as PiSSA, subtract from the base model's weights before training.
_PLAIN_INITIALIZATIONS = (True, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# From a tensor's name to its module's. Older adapters have the names that multimodal models were published with.
_MODULE_NAME = {
    r"^(_orig_mod\.|module\.)*base_model\.model\.|\.lora_\w+(\.weight)?$": "",
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.model\.": "model.language_model.",
    r"^(?=vision_tower\.|multi_modal_projector\.)": "model.",
    r"(?<=vision_tower\.)vision_model\.": "",
}
_TRAINED_TOKENS = ".token_adapter.trainable_tokens_delta"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Merged:
    label: str
    shape: tuple[int, ...]
    base: LazyTensor
    a: LazyTensor  # [rank, in]
    b: LazyTensor  # [out, rank]
    scale: float
    transposed: bool  # an embedding is stored [in, out]
    magnitude: LazyTensor | None  # DoRA's length for each output channel

    def read(self, start: int, stop: int) -> torch.Tensor:
        rows = self._sum(start, stop)
        if self.magnitude and self.transposed:
            rows *= self.magnitude.read(0, self.shape[1]) / self._column_lengths
        elif self.magnitude:
            rows *= (self.magnitude.read(start, stop) / rows.norm(dim=1))[:, None]
        return rows

    @cached_property
    def _column_lengths(self) -> torch.Tensor:
        starts = range(0, self.shape[0], _ROWS_AT_ONCE)
        blocks = (self._sum(start, min(start + _ROWS_AT_ONCE, self.shape[0])) for start in starts)
        return torch.stack([block.square().sum(0) for block in blocks]).sum(0).sqrt()

    def _sum(self, start: int, stop: int) -> torch.Tensor:
        a, b = (factor.read(0, factor.shape[0]) for factor in (self.a, self.b))
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return self.base.read(start, stop).addmm_(left[start:stop], right, alpha=self.scale)


@dataclass(frozen=True)
class _TrainedTokens:
    """An embedding in which `trainable_token_indices` replaces some rows. Despite its name, the delta is the row."""

    label: str
    shape: tuple[int, ...]
    base: LazyTensor
    ids: tuple[int, ...]
    trained: LazyTensor  # [len(ids), hidden]

    def read(self, start: int, stop: int) -> torch.Tensor:
        rows, ids = self.base.read(start, stop), torch.tensor(self.ids, dtype=torch.long)
        inside = (ids >= start) & (ids < stop)
        rows[ids[inside] - start] = self.trained.read(0, len(ids))[inside]
        return rows


def read_adapter_settings(file: Path) -> Settings:
    settings = read_settings(file)
    if "lora_parameters" in settings and "peft_type" not in settings:
        raise CheckpointError(f"{file} is of an adapter of MLX's, and only PEFT's are read. {FROM_MLX}")
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(
            f"{file} has the peft_type {settings.get('peft_type')!r}, and only LORA is supported. "
            "Merge it with PEFT's merge_and_unload(), and give the saved model."
        )
    unknown = {key for key, value in settings.items() if value and not _UNDERSTOOD.fullmatch(key)}
    if settings.get("init_lora_weights") in _PLAIN_INITIALIZATIONS:
        unknown.discard("init_lora_weights")
    refuse_settings(settings, unknown, str(file), "Merge it with PEFT's merge_and_unload() first.")
    return settings


def merge(
    base: Mapping[str, LazyTensor],
    adapter: Mapping[str, Stored],
    settings: Settings,
    in_encoder: Callable[[str], bool],
) -> tuple[dict[str, LazyTensor], str | None]:
    """`base` lists a tied embedding under both its names. As in PEFT, adapting one leaves the other alone.

    Also returns what is wrong with the adapter's part for an encoder, which matters only if that is taken.
    """
    weights, encoder_fault = dict(base), None
    modules: dict[str, dict[str, Stored]] = {}
    trained_tokens: dict[str, LazyTensor] = {}
    for name, weight in adapter.items():
        if part := _PART.fullmatch(name):
            modules.setdefault(part[1], {})[part[2]] = weight
        elif _TRAINED_TOKENS in name:
            trained_tokens[name.partition(_TRAINED_TOKENS)[0]] = weight
        elif ".original_module." not in name and ".trainable_tokens_original" not in name:
            # Saved whole: trained modules, biases and resized embeddings.
            weights[re.sub(r"(\.token_adapter)?\.(base_layer|modules_to_save)\.", ".", name)] = weight
    for module, parts in modules.items():
        try:
            weights[f"{module}.weight"] = _merged(weights.get(f"{module}.weight"), parts, settings)
        except CheckpointError as error:
            if not in_encoder(module):
                raise
            encoder_fault = str(error)
    if settings.get("trainable_token_indices") and not trained_tokens:
        raise CheckpointError(
            "The adapter has trainable_token_indices, but no tensor with those tokens' rows. Save it again with PEFT."
        )
    for module, trained in trained_tokens.items():
        weights[f"{module}.weight"] = _with_tokens(module, weights.get(f"{module}.weight"), trained, settings)
    ends = (STORED_EMBEDDING, STORED_HEAD)
    adapted = [weights[name] for name in ends if weights.get(name) is not base.get(name)]
    # PEFT keeps a tied head tied to the embedding's trained tokens, unless the head has tokens of its own.
    shares_tokens = "embed_tokens" in trained_tokens and not _head_has_own_tokens(settings)
    tied = base.get(STORED_EMBEDDING) is base.get(STORED_HEAD)
    head_is_trained = "lm_head" in modules or "lm_head" in (settings.get("modules_to_save") or ())
    if tied and shares_tokens and head_is_trained:
        raise CheckpointError(
            "The adapter ties lm_head to the embedding's trainable_token_indices, and also trains lm_head apart "
            "from it. Merge it with PEFT's merge_and_unload() first."
        )
    both_have_lora = {"embed_tokens", "lm_head"} <= modules.keys()
    if tied and adapted and not both_have_lora and (settings.get("ensure_weight_tying") or shares_tokens):
        weights |= dict.fromkeys(ends, adapted[0])
    return weights, encoder_fault


def scales(weights: Mapping[str, LazyTensor]) -> tuple[float, ...]:
    """What the adapter's config adds to its tensors: each update's multiplier, then the trained tokens' ids."""
    ordered = [weight for _, weight in sorted(weights.items())]
    ids = (token for weight in ordered if isinstance(weight, _TrainedTokens) for token in weight.ids)
    return (*(weight.scale for weight in ordered if isinstance(weight, _Merged)), *ids)


def _token_ids(settings: Settings, module: str) -> Any:
    """`trainable_token_indices` is a list for the embedding, or a list for each module that it names."""
    given = settings.get("trainable_token_indices")
    by_module = given if isinstance(given, dict) else {"embed_tokens": given}
    return next((ids for name, ids in by_module.items() if name.rpartition(".")[2] == module), None)


def _head_has_own_tokens(settings: Settings) -> bool:
    return _token_ids(settings, "lm_head") not in (None, _token_ids(settings, "embed_tokens"))


def _with_tokens(module: str, base: LazyTensor | None, trained: LazyTensor, settings: Settings) -> LazyTensor:
    ids = _token_ids(settings, module) or _token_ids(settings, "embed_tokens")
    if (
        not base
        or not isinstance(ids, list)
        or trained.shape != (len(ids), *base.shape[1:])
        or not all(isinstance(token, int) and 0 <= token < base.shape[0] for token in ids)
    ):
        raise CheckpointError(
            f"{trained.label} doesn't fit the base model and the adapter's trainable_token_indices. "
            "If tokens were added, save the adapter with save_embedding_layers=True."
        )
    label = f"{base.label}, merged with {trained.label},"
    return _TrainedTokens(label, base.shape, base, tuple(ids), trained)


def _merged(base: LazyTensor | None, parts: dict[str, Stored], settings: Settings) -> LazyTensor:
    transposed = "embedding_A" in parts
    a, b = (parts.get(f"embedding_{factor}" if transposed else factor) for factor in "AB")
    label = next(iter(parts.values())).label
    if not a or not b or ("magnitude_vector" in parts) != bool(settings.get("use_dora")):
        raise CheckpointError(
            f"{label} lacks its other tensors, or isn't plain LoRA. Merge it with PEFT first."
        )
    try:
        rank = _setting(settings, "rank_pattern", "r", a)
        alpha = _setting(settings, "alpha_pattern", "lora_alpha", a)
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (re.error, ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The adapter's r, lora_alpha or patterns are invalid: {error}. Correct them."
        ) from error
    shape = base.shape[:: -1 if transposed else 1] if base else ()
    if not base or (b.shape, a.shape) != ((*shape[:1], rank), (rank, *shape[1:])):
        raise CheckpointError(
            f"{label} doesn't fit the base model at rank {rank}. "
            "Check base_model_name_or_path and r in adapter_config.json."
        )
    if (magnitude := parts.get("magnitude_vector")) and magnitude.shape != shape[:1]:
        raise CheckpointError(f"{magnitude.label} doesn't fit the base model. Check base_model_name_or_path.")
    label = f"{base.label}, merged with {b.label},"
    return _Merged(label, base.shape, base, a, b, scale, transposed, magnitude)


def _setting(settings: Settings, patterns: str, default: str, factor: Stored) -> Any:
    """PEFT matches each pattern against the end of the module's full name in today's transformers."""
    name = factor.key
    for saved, loaded in _MODULE_NAME.items():
        name = re.sub(saved, loaded, name)
    overrides = (settings.get(patterns) or {}).items()
    matching = (value for pattern, value in overrides if re.fullmatch(rf"(.*\.)?({pattern})", name))
    return next(matching, settings.get(default, 8))
