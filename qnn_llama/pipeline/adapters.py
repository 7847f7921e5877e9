"""Adds a LoRA to a bundle with no compiling: checks that it fits, quantizes it, and measures the result."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from qnn_llama.bundle import TRANSFORMS_FILE, Bundle
from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.manifest import Quality
from qnn_llama.checkpoint import Checkpoint, open_checkpoint
from qnn_llama.checkpoint.config.settings import listing
from qnn_llama.checkpoint.config.wrappers import ENCODERS
from qnn_llama.checkpoint.derived import TOKEN_PROJECTION
from qnn_llama.checkpoint.folder import ADAPTER_CONFIG, weight_files
from qnn_llama.checkpoint.formats import BaseUnavailable
from qnn_llama.checkpoint.hub import locate
from qnn_llama.checkpoint.lora import read_adapter_settings
from qnn_llama.checkpoint.weights import Stored, list_weights
from qnn_llama.data import sequences
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.errors import BundleError, CheckpointError, RuinedError, UsageError
from qnn_llama.evaluation.quality.streaming import Simulation, held_out_samples, measure
from qnn_llama.evaluation.quality.verdict import ruin, ruin_sentence
from qnn_llama.model.config import EMBEDDING, HEAD
from qnn_llama.model.layout import Layout
from qnn_llama.model.pytorch.samples import Sample, vocabulary_blocks
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.image_samples import built_in_image_samples
from qnn_llama.quantizers.calibration.mixing import OwnData
from qnn_llama.quantizers.rounding.adapting import AdapterQuantizer
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.runner.images.tiles import patch_rows
from qnn_llama.text.tokenizer import Tokenizer

_CALIBRATION_TOKENS, _MEASURED_SAMPLES = 1024, 2
_TOKEN_PROJECTION = TOKEN_PROJECTION.removesuffix("weight")
ADAPTER_REMEDY = "Export it as a model of its own, or give the bundle a wider --ptq."
_FACTOR = re.compile(r"(.*)\.lora_[AB]\.weight")
# How the user named the base: with --checkpoint, as the model to export, or not at all.
Told = Literal["checkpoint", "model", None]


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
    """A PEFT adapter that changes only matrices, and by plain LoRA."""

    merged: Checkpoint
    rank: int
    changes_encoder: bool
    changes_token_projection: bool

    @property
    def changes_embeddings(self) -> bool:
        return self.changes_encoder or self.changes_token_projection

    @classmethod
    def open(cls, source: str, base: Checkpoint, told: Told) -> "Lora":
        """It is merged into the model that it names, for `check_fits` to compare, unless `told` lets in `base`."""
        file = weight_files(locate(source))[0]
        if file.stem != "adapter_model":
            raise CheckpointError(
                f"{source} isn't a PEFT adapter. Give the folder that has {ADAPTER_CONFIG}."
            )
        named = str(read_adapter_settings(file.with_name(ADAPTER_CONFIG)).get("base_model_name_or_path"))
        tensors = list_weights([file])
        used = _swapped_tensors(source, tensors, sees=base.encoder is not None)
        in_encoder = any(name.startswith(ENCODERS) for name in used)
        opened = partial(open_checkpoint, source, image_size=None if in_encoder else 0)
        stands_in = told == "checkpoint" and not os.path.lexists(named)  # so nothing is downloaded
        try:
            merged = opened(base=base if stands_in else None)
        except BaseUnavailable:
            if not told:
                raise
            merged = opened(base=base)
        rank = max(min(tensors[name].shape) for name in used)
        return cls(merged, rank, in_encoder, any(name.startswith(_TOKEN_PROJECTION) for name in used))

    def check_fits(self, base: Checkpoint, layout: Layout, exported_from: str) -> None:
        name, ours, rank = self.merged.name, self.merged, layout.adapter_rank
        if self.rank > rank:
            raise UsageError(
                f"{name} has rank {self.rank}, and the graphs take {rank or 'no adapters'}. Compile them for it: "
                f"`qnn-llama export {exported_from} --adapter-rank {self.rank}`, with --soc and -o."
            )
        if self.changes_embeddings and not layout.adapts_embeddings:
            raise UsageError(
                f"{name} changes how images or tokens are embedded, and the graphs take adapters only in their "
                f"layers. Compile others: `qnn-llama export {exported_from} --adapter NAME={shlex.quote(name)}`, "
                "with --soc and -o. Today's adapters and saved sessions won't fit those."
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


def _swapped_tensors(source: str, tensors: Mapping[str, Stored], sees: bool) -> list[str]:
    """An encoder that was left out needs no adapter. Nor does a part that training never moved from zero."""
    in_layers = [name for name in tensors if name.startswith("layers.") and _FACTOR.fullmatch(name)]
    others = [
        name
        for name in sorted(tensors.keys() - in_layers)
        if (sees or not name.startswith(ENCODERS)) and not _is_idle(name, tensors)
    ]
    swapped = [
        name for name in others if name.startswith((*ENCODERS, _TOKEN_PROJECTION)) and _FACTOR.fullmatch(name)
    ]
    if changing := [name for name in others if name not in swapped]:
        only_images = all(name.startswith(ENCODERS) for name in changing)
        raise CheckpointError(
            f"{source} can't be swapped at run time, which takes plain LoRA on matrices. It has "
            f"{listing(changing, 3)}. Export it as a model of its own: `qnn-llama export {source}`."
            + only_images
            * " To swap it for text alone, export its base with --image-size 0."
        )
    if not in_layers + swapped:
        raise CheckpointError(
            f"{source} changes nothing that the bundle has, only {listing(tensors, 3)}. "
            f"Export it as a model of its own: `qnn-llama export {source}`."
        )
    return in_layers + swapped


def _is_idle(name: str, tensors: Mapping[str, Stored]) -> bool:
    second = tensors.get(name.replace(".lora_A.", ".lora_B."))
    return bool(second and ".lora_B." in second.key and not second.read(0, second.shape[0]).any())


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
        if lora.changes_token_projection:
            quantizer.add_token_projection(index)
        advance()
    if config.encoder and lora.changes_encoder:
        format = config.encoder.format
        with_images = built_in_image_samples(tokenizer, format) + own_data.image_samples(config, tokenizer)[0]
        tiles = [torch.from_numpy(patch_rows(tile, format)) for each in with_images for tile in each.tiles]
        advance = progress.stage("Quantizing its part of the image encoder", config.encoder.blocks)
        for index in range(config.encoder.blocks):
            quantizer.add_encoder_block(index, tiles)
            advance()
    simulation = Simulation(config, bundle.weights, bundle.encodings, quantizer.codes)

    def measured(title: str, texts: Sequence[Sample]) -> Quality:
        advance = progress.stage(title, len(config.layers) + 1)
        return measure(adapted, simulation, texts[:_MEASURED_SAMPLES], advance)[0]

    quality = measured(f"Measuring the adapter {name}", held_out_samples(config, tokenizer))
    own_quality = measured("Measuring it on your data", list(map(Sample, held_out))) if held_out else None
    warnings = _warnings(name, quantizer.excesses)
    for note in (*own_data.notes, *warnings):
        progress.note(note)
    earlier = bundle.adapters.qualities(name)
    if (finding := ruin(quality, own_quality)) and earlier[0] and not ruin(*earlier):
        raise RuinedError(
            f"{ruin_sentence(f'the adapter {name}', finding)} {ADAPTER_REMEDY} The earlier adapter of that name "
            "stays in its place: to keep this one too, give it another --name."
        )
    facts = {"source": lora.merged.name, "source_fingerprint": lora.merged.fingerprint}
    facts |= {"base": lora.merged.base} if lora.merged.base else {}
    figures = {"quality": quality, "own_quality": own_quality}
    facts |= {key: json.dumps(asdict(each)) for key, each in figures.items() if each}
    bundle.adapters.save(name, quantizer.codes, facts)
    return Adaptation(name, bundle.adapters.path(name), quality, warnings, own_quality)


def refuse_ruined(made: Adaptation) -> Adaptation:
    if finding := ruin(made.quality, made.own_quality):
        raise RuinedError(
            f"{ruin_sentence(f'the adapter {made.name}', finding)} {ADAPTER_REMEDY} It is kept as {made.file}, "
            "and `pack` refuses the bundle without --force until you delete that.",
            made.file,
        )
    return made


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
    # Per-layer embeddings, after the token's own columns, may hold a LoRA.
    blocks = [(name, rows) for name in (EMBEDDING, HEAD) for rows in vocabulary_blocks(base.config)]
    own = (..., slice(base.config.hidden_size))
    return all(torch.equal(base.tensor(*part), other.tensor(*part)) for part in vectors) and all(
        torch.equal(base.tensor(*part)[own], other.tensor(*part)[own]) for part in blocks
    )


def _warnings(name: str, excesses: dict[str, float]) -> tuple[str, ...]:
    worst = [f"{tensor} ({excess:.1f} times)" for tensor, excess in Counter(excesses).most_common()]
    text = (
        f"Warning: {name} drives values beyond the ranges that the graphs were compiled for, where they are "
        f"clipped: {listing(worst, 3)}. Check it with `qnn-llama eval --task`, and if it suffers, export it as "
        "a model of its own."
    )
    return (text,) if excesses else ()
