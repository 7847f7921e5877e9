"""What the user asked an export for."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from qnn_llama.bundle import is_bundle
from qnn_llama.bundle.adapters import check_name
from qnn_llama.bundle.chips import CPU, Chip
from qnn_llama.bundle.manifest import read_manifest
from qnn_llama.errors import BundleError, UsageError
from qnn_llama.evaluation.report.report_file import check_report_path
from qnn_llama.htp.libraries import host_problem, library_folder
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import MAX_ADAPTER_RANK, default_shapes
from qnn_llama.pipeline.staging import check_destination
from qnn_llama.quantizers.recipes.methods import check_effort
from qnn_llama.quantizers.recipes.recipe_file import find_scheme, read_rules
from qnn_llama.quantizers.recipes.rules import Rules

DEFAULT_SCHEME = "16a8w"
DEFAULT_EFFORT = "fast"


@dataclass(frozen=True, kw_only=True)
class QuantizationRequest:
    """None leaves a choice to the scheme or, when the model is a bundle, as it was made."""

    ptq: str | None = None
    effort: str | None = None
    calib: tuple[Path, ...] = ()
    recipe: Path | None = None
    head_bits: int | str | None = None
    embedding_bits: int | None = None
    size_budget_mb: float | None = None

    def rules(self) -> list[Rules]:
        scheme = find_scheme(self.ptq or DEFAULT_SCHEME)
        formats = {"4": "int4_block32", "8": "int8", "16": "float16" if self.ptq == "fp16" else "int16"}
        widths = {
            "head": (self.head_bits, formats | {"mixed": "mixed"}),
            "embedding": (self.embedding_bits, formats),
        }
        for name, (bits, known) in widths.items():
            if bits is not None and str(bits) not in known:
                raise UsageError(
                    f"--{name}-bits can't be {bits}. Use 4, 8 or 16{', or mixed' * (name == 'head')}."
                )
        flags = Rules.model_validate(
            {"weights": {name: known[str(bits)] for name, (bits, known) in widths.items() if bits}}
        )
        return [scheme, *([read_rules(self.recipe)] if self.recipe else []), flags]


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    model: str
    chips: tuple[Chip, ...]  # the CPU comes last
    quantization: QuantizationRequest
    output: Path | None = None
    contexts: tuple[int, ...] | None = None
    prefill: int | None = None
    cache_bits: int | None = None
    shards: int | None = None
    params: Path | None = None
    tokenizer: Path | None = None
    report: Path | None = None
    adapters: dict[str, str] = field(default_factory=dict)  # each one's source, by name
    adapter_rank: int | None = None
    image_size: int | None = None
    checkpoint: str | None = None  # the base of a model that is an adapter, or a bundle's moved checkpoint
    draft: str | None = None  # "" for none, even if the model is a bundle that has one
    is_draft: bool = False  # of another model

    @property
    def npus(self) -> tuple[Chip, ...]:
        return tuple(chip for chip in self.chips if chip != CPU)

    def check(self) -> None:
        """Refuse what is wrong whatever the model is, before anything slow is imported or downloaded."""
        self.quantization.rules()
        check_effort(self.quantization.effort or DEFAULT_EFFORT)
        if not is_bundle(Path(self.model)):
            default_shapes(self.contexts, self.prefill)
        if self.adapter_rank is not None and not 0 <= self.adapter_rank <= MAX_ADAPTER_RANK:
            raise UsageError(
                f"--adapter-rank can't be {self.adapter_rank}. Use 1 to {MAX_ADAPTER_RANK}, or 0 for none."
            )
        for name in self.adapters:
            check_name(name)
        if self.output:
            check_destination(self.output.resolve())
        if self.report:
            check_report_path(self.report)
        if self.npus and not host_problem():
            library_folder()

    def check_suits(self, config: ModelConfig) -> None:
        options = {
            "--adapter": self.adapters,
            "--adapter-rank": self.adapter_rank,
            "--draft": self.draft or self.is_draft,
            "--report": self.report,
            "--head-bits": self.quantization.head_bits,
            "--size-budget": self.quantization.size_budget_mb is not None,
        }
        if config.pooling and (given := next(filter(options.get, options), None)):
            raise UsageError(f"{given} is for a model that generates text, and this one pools. Leave it out.")

    def destination(self, source: str, ptq: str) -> Path:
        """The default is named after the model, and never holds another model of the same name."""
        if self.output:
            return self.output.resolve()
        name, chips = re.sub(r"[^\w.-]+", "-", Path(source).name), "+".join(chip.name for chip in self.chips)
        mark = hashlib.sha256(os.fsencode(source)).hexdigest()[:6]
        plain = Path("bundles", f"{name}-{chips}-{ptq}").resolve()
        marked = Path("bundles", f"{name}-{mark}-{chips}-{ptq}").resolve()
        return marked if marked.exists() or _holds_another_model(plain, source) else plain


def _holds_another_model(folder: Path, source: str) -> bool:
    try:
        return is_bundle(folder) and read_manifest(folder).source.name != source
    except BundleError:  # too damaged to tell
        return True
