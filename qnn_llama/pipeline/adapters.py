"""Adds a LoRA to a bundle with no compiling: checks that it fits, quantizes it, and measures the result."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from qnn_llama.bundle import TRANSFORMS_FILE, Bundle
from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.manifest import Quality
from qnn_llama.checkpoint import Checkpoint, open_checkpoint
from qnn_llama.checkpoint.config.settings import listing
from qnn_llama.checkpoint.folder import ADAPTER_CONFIG, weight_files
from qnn_llama.checkpoint.hub import locate
from qnn_llama.checkpoint.lora import read_adapter_settings
from qnn_llama.checkpoint.weights import list_weights
from qnn_llama.data import sequences
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.errors import BundleError, CheckpointError, UsageError
from qnn_llama.evaluation.quality.streaming import Simulation, held_out_samples, measure
from qnn_llama.model.config import EMBEDDING, HEAD
from qnn_llama.model.pytorch.samples import Sample, vocabulary_blocks
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.mixing import OwnData
from qnn_llama.quantizers.rounding.adapting import AdapterQuantizer
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.text.tokenizer import Tokenizer

_CALIBRATION_TOKENS, _MEASURED_SAMPLES = 1024, 2
_SWAPPABLE = re.compile(r"layers\.\d+\..*\.lora_[AB]\.weight")


@dataclass(frozen=True)
class Adaptation:
    """What `adapt` returns."""

    name: str
    file: Path
    quality: Quality  # of sim with the adapter, against the float model with it, on held-out text
    warnings: tuple[str, ...]
    own_quality: Quality | None = None  # the same, on rows of `calib` that were held out


@dataclass(frozen=True)
class Lora:
    """A PEFT adapter that changes only the layers' matrices, and by plain LoRA."""

    merged: Checkpoint
    rank: int

    @classmethod
    def open(cls, source: str) -> "Lora":
        file = weight_files(locate(source))[0]
        if file.stem != "adapter_model":
            raise CheckpointError(
                f"{source} isn't a PEFT adapter. Give the folder that has {ADAPTER_CONFIG}."
            )
        read_adapter_settings(file.with_name(ADAPTER_CONFIG))
        tensors = list_weights([file])
        if others := [name for name in tensors if not _SWAPPABLE.fullmatch(name)]:
            raise CheckpointError(
                f"{source} can't be swapped at run time, which takes plain LoRA on the layers' matrices. It also "
                f"has {listing(others, 3)}. Export it as a model of its own: `qnn-llama export {source}`."
            )
        merged = open_checkpoint(source, image_size=0)
        return cls(merged, rank=max(min(tensor.shape) for tensor in tensors.values()))

    def check_fits(self, base: Checkpoint, rank: int, exported_from: str) -> None:
        name, ours = self.merged.name, self.merged
        if self.rank > rank:
            raise UsageError(
                f"{name} has rank {self.rank}, and the graphs take {rank or 'no adapters'}. Compile them for it: "
                f"`qnn-llama export {exported_from} --adapter-rank {self.rank}`, with --soc and -o."
            )
        same_settings = len({(replace(c.config, encoder=None), c.multipliers) for c in (ours, base)}) == 1
        if not (same_settings and _same_outside_matrices(base, ours)):
            raise CheckpointError(
                f"{name} was trained on another base than {base.name}. Export its own base."
            )
        if ours.tokenizer and base.tokenizer and ours.tokenizer.chat_template != base.tokenizer.chat_template:
            raise CheckpointError(
                f"{name} has a chat template of its own, and all adapters of a bundle share one. Export the base "
                f"with --tokenizer {name}, or export the adapter as a model of its own."
            )


@torch.no_grad()
def add_adapter(
    bundle: Bundle, name: str, lora: Lora, base: Checkpoint, calib: Sequence[Path], progress: Progress
) -> Adaptation:
    config, tokenizer, rank = bundle.config, Tokenizer(bundle.tokenizer), bundle.layout.adapter_rank
    own_data = OwnData.read(calib)
    own, held_out = own_data.split(config, tokenizer, _CALIBRATION_TOKENS)
    general = sequences.shuffled_passages(config, tokenizer, built_in_calibration(), _CALIBRATION_TOKENS)
    samples = sequences.as_samples(config, general + own)
    samples.append(sequences.first_tokens(tokenizer, samples))
    settings = load_settings(bundle.file(TRANSFORMS_FILE))
    adapted = TransformedModel(lora.merged, settings)
    quantizer = AdapterQuantizer(TransformedModel(base, settings), adapted, rank, bundle.encodings, samples)
    advance = progress.stage(f"Quantizing the adapter {name}", len(config.layers))
    for index in range(len(config.layers)):
        quantizer.add_layer(index)
        advance()
    simulation = Simulation(config, bundle.weights, bundle.encodings, quantizer.codes)

    def measured(title: str, texts: Sequence[Sample]) -> Quality:
        advance = progress.stage(title, len(config.layers) + 1)
        return measure(adapted, simulation, texts[:_MEASURED_SAMPLES], advance)[0]

    quality = measured(f"Measuring the adapter {name}", held_out_samples(config, tokenizer))
    own_quality = measured("Measuring it on your data", list(map(Sample, held_out))) if held_out else None
    facts = {"source": lora.merged.name, "source_fingerprint": lora.merged.fingerprint}
    bundle.adapters.save(name, quantizer.codes, facts | {"quality": json.dumps(asdict(quality))})
    warnings = _warnings(name, quantizer.excesses)
    for note in (*own_data.notes, *warnings):
        progress.note(note)
    return Adaptation(name, bundle.adapters.path(name), quality, warnings, own_quality)


def keep_adapters(earlier: Path, bundle: Bundle) -> list[str]:
    """Copies the adapters of an earlier bundle that still fit. Returns the names of those that don't."""
    adapters, unfit = Adapters(earlier, bundle.fingerprint), []
    for name in sorted(adapters.checksums().keys() - bundle.adapters.checksums().keys()):
        try:
            bundle.adapters.save(name, adapters.load(name), adapters.metadata(name))
        except BundleError:
            unfit.append(name)
    return unfit


def _same_outside_matrices(base: Checkpoint, other: Checkpoint) -> bool:
    vectors = [(name, None) for name, shape in base.config.weight_shapes().items() if len(shape) == 1]
    blocks = [(name, rows) for name in (EMBEDDING, HEAD) for rows in vocabulary_blocks(base.config)]
    return all(torch.equal(base.tensor(*part), other.tensor(*part)) for part in [*vectors, *blocks])


def _warnings(name: str, excesses: dict[str, float]) -> tuple[str, ...]:
    worst = [f"{tensor} ({excess:.1f} times)" for tensor, excess in Counter(excesses).most_common()]
    text = (
        f"Warning: {name} drives values beyond the ranges that the graphs were compiled for, where they are "
        f"clipped: {listing(worst, 3)}. Check it with `qnn-llama eval --task`, and if it suffers, export it as "
        "a model of its own."
    )
    return (text,) if excesses else ()
