"""A config's `quantization_config`: how each module's weights are stored."""

from dataclasses import dataclass
from typing import Any

import regex

from qnn_llama.checkpoint.config.settings import Settings
from qnn_llama.checkpoint.config.wrappers import text_settings
from qnn_llama.errors import CheckpointError

_COMPRESSED_FORMATS = ("int-quantized", "pack-quantized", "float-quantized", "naive-quantized", "dense")
_PATTERN_SECONDS = 1.0


@dataclass(frozen=True)
class Storage:
    bits: int
    fits_npu: (
        bool  # signed integers of 2, 4 or 8 bits, with no zero point, and at most one scale for each row
    )
    block: tuple[int, int] | None = None  # the rows and columns that share a scale, if the config says


@dataclass(frozen=True)
class Declared:
    settings: Settings

    @classmethod
    def read(cls, settings: Settings, where: str) -> "Declared | None":
        settings = text_settings(settings)
        # MLX writes both keys, and `read_architecture` has its remedy.
        if not (given := settings.get("quantization_config")) or given == settings.get("quantization"):
            return None
        method = given.get("quant_method") if isinstance(given, dict) else None
        if method not in ("gemma", "compressed-tensors", "fp8"):
            fault = f"the quantization method {method!r}"
        elif method == "compressed-tensors" and (unread := _unread_compression(given)):
            fault = unread
        else:
            return cls(given)
        raise CheckpointError(
            f"{where} has {fault}, which isn't read. Use the unquantized model, in fp32, fp16 or bf16, or one in "
            "FP8, in compressed-tensors' integers or in Gemma's mobile format."
        )

    @property
    def method(self) -> str:
        return str(self.settings["quant_method"])

    def storage(self, module: str) -> Storage | None:
        """Of a module by transformers' name. None if it is left in float."""
        try:
            return {"gemma": self._gemma, "fp8": self._fp8}.get(self.method, self._compressed)(module)
        except (regex.error, TimeoutError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise CheckpointError(
                f"The quantization_config can't be applied to {module}: {error!r}. Use the config as it was saved."
            ) from error

    def _gemma(self, module: str) -> Storage | None:
        skipped = self.settings.get("modules_to_not_convert")
        for pattern in ["lm_head"] if skipped is None else skipped:
            if module.endswith(pattern) or _found(rf"^(?:{pattern})(?:(?<=\.)|(?=\.|$))", module):
                return None
        if "embed_tokens" in module and not self.settings.get("quantize_embeddings"):
            return None
        # The pattern that matches furthest left wins, and then the first.
        overrides = (self.settings.get("module_quant_configs") or {}).items()
        matches = [(match.start(), own) for pattern, own in overrides if (match := _found(pattern, module))]
        own = min(matches, key=lambda match: match[0])[1] if matches else {}
        bits = (self.settings | own).get("num_bits", 4)
        return Storage(bits if bits in (2, 4) else 8, fits_npu=True)

    def _fp8(self, module: str) -> Storage | None:
        skipped = (
            self.settings.get("modules_to_not_convert") or self.settings.get("ignored_layers") or ["lm_head"]
        )
        if "embed_tokens" in module or module in skipped:
            return None
        return Storage(8, False, _pair(self.settings.get("weight_block_size")))

    def _compressed(self, module: str) -> Storage | None:
        def closeness(target: str) -> int:
            """A name goes before a pattern, and that before a class."""
            if target.startswith("re:"):
                return 2 * bool(_found(f"^(?:{target[3:]})", module))
            return (
                3 if target == module else target == ("Embedding" if "embed_tokens" in module else "Linear")
            )

        if any(map(closeness, self.settings.get("ignore") or ())):
            return None
        groups = (self.settings.get("config_groups") or {}).values()
        group = max(groups, key=lambda group: max(map(closeness, group["targets"])), default={"targets": ()})
        if not (any(map(closeness, group["targets"])) and (weights := group.get("weights"))):
            return None
        is_signed = weights.get("type", "int") == "int" and weights.get("symmetric", True)
        fits = is_signed and weights["strategy"] in ("channel", "tensor") and weights["num_bits"] in (2, 4, 8)
        block = (
            (1, weights["group_size"]) if weights["strategy"] == "group" else weights.get("block_structure")
        )
        return Storage(int(weights["num_bits"]), fits, _pair(block))


def _unread_compression(settings: Settings) -> str | None:
    if not isinstance(groups := settings.get("config_groups") or {}, dict):
        return "config_groups that are no mapping"
    own = [group.get("format") for group in groups.values() if isinstance(group, dict)]
    formats = {*filter(None, own)} or {settings.get("format", "dense")}
    if unknown := formats - set(_COMPRESSED_FORMATS):
        return f"the format {min(map(str, unknown))}"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse weights"
    return "transforms that must run with its layers" if settings.get("transform_config") else None


def _found(pattern: str, module: str) -> regex.Match[str] | None:
    return regex.search(pattern, module, timeout=_PATTERN_SECONDS)


def _pair(sizes: Any) -> tuple[int, int] | None:
    rows, columns = map(int, sizes.split("x") if isinstance(sizes, str) else sizes or (0, 0))
    return (rows, columns) if rows else None
