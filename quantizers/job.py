"""Quantizes a checkpoint into a folder. Each finished step is kept, so a killed job goes on where it stopped."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from qnn_llama.bundle import CONTINUATIONS_FILE, RANGES, TRANSFORMS_FILE
from qnn_llama.bundle.weights import HEAD_FILE, decoder_files, encoder_file, load_weights, save_weights
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.data import sequences
from qnn_llama.errors import CheckpointError
from qnn_llama.files import write_text
from qnn_llama.memory import release_freed_memory
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import model_states
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.quantized import Range
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration import continuations
from qnn_llama.quantizers.calibration.image_samples import ImageSample
from qnn_llama.quantizers.products import precision
from qnn_llama.quantizers.recipes.budget import promote
from qnn_llama.quantizers.recipes.methods import Methods
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.rounding.encoder import encoder_format, quantize_encoder
from qnn_llama.quantizers.rounding.layerwise import LayerwiseQuantizer, StageResult, Streams
from qnn_llama.quantizers.rounding.resuming import kept, load_streams, save_streams, save_tensors
from qnn_llama.quantizers.rounding.sensitivity import measure_sensitivity
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings, measure_transforms
from qnn_llama.runner.images.tiles import patch_rows
from qnn_llama.runner.speculation.continuations import MAX_VOCABULARY
from qnn_llama.text.tokenizer import Tokenizer

_REVISION = 10  # raise it when the same job would give other weights, so that old ones aren't reused


def stores_continuations(config: ModelConfig) -> bool:
    return not (config.pooling or model_states(config)) and config.vocab_size <= MAX_VOCABULARY


@dataclass(frozen=True)
class Quantized:
    recipe: Recipe  # with the matrices that a size budget promoted
    ranges: dict[str, Range]
    calibration_tokens: int


@dataclass(frozen=True, kw_only=True)
class QuantizationJob:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    recipe: Recipe
    methods: Methods
    passages: Sequence[tuple[int, ...]]
    budget_bytes: int | None = None
    image_samples: Sequence[ImageSample] = ()
    # The user's own among the passages, which the continuations must not quote.
    private: Sequence[tuple[int, ...]] = ()
    types: Sequence[tuple[int, ...]] = ()  # of the passages' tokens, if the model pools

    @cached_property
    def key(self) -> str:
        """Equal for jobs that give the same weights and ranges. The chip and contexts don't count, nor the cache's
        width unless it decides on the methods."""
        recipe, checkpoint, methods = self.recipe, self.checkpoint, asdict(self.methods)
        activations = {region: dtype for region, dtype in recipe.activations.items() if region != "cache"}
        settings = [recipe.matrices, activations, recipe.widen_above_kl, methods, self.budget_bytes]
        inputs: list[object] = [
            checkpoint.fingerprint,
            asdict(checkpoint.config),
            asdict(self.tokenizer.spec),
        ]
        inputs += [self.passages, *checkpoint.multipliers]
        for each in self.image_samples:
            inputs.append((each.ids, hashlib.sha256(np.stack(each.tiles).data).hexdigest()))
        inputs += [asdict(checkpoint.encoder.pixels)] if checkpoint.encoder else []
        return hashlib.sha256(json.dumps([_REVISION, settings, inputs]).encode()).hexdigest()

    @torch.no_grad()
    def run(self, folder: Path, scratch: Path, progress: Progress) -> Quantized:
        """Write the weights into `folder`. `scratch` holds what a later run of this same job can go on from."""
        with precision(quick=self.methods.quick_products):
            return kept(scratch / "quantized.json", Quantized, _Run(self, folder, scratch, progress).quantize)


@dataclass(frozen=True)
class _Run:
    job: QuantizationJob
    folder: Path
    scratch: Path
    progress: Progress

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def quantize(self) -> Quantized:
        job, config = self.job, self.job.checkpoint.config
        passages = job.passages
        samples = sequences.as_samples(config, passages)
        if config.pooling:
            samples = [Sample(ids, types=types) for ids, types in zip(passages, job.types, strict=True)]
        # Activations of 8 bits are balanced by their peaks, which take more text to find.
        model = self._transform(
            samples[: 64 if config.pooling else 16 if job.recipe.narrow else job.methods.backward_samples]
        )
        recipe = job.recipe
        costs: dict[str, float] = {}
        if job.methods.output_curvature or job.budget_bytes or recipe.narrow:
            some = self._for_sensitivity(samples)
            costs = kept(self.scratch / "costs.json", dict[str, float], lambda: self._costs(model, some))
        if job.budget_bytes:
            recipe = promote(config, recipe, costs, job.budget_bytes)
        with_images, encoder_ranges = self._encoder(model)
        samples += [] if config.both_ways else [*with_images, sequences.first_tokens(job.tokenizer, samples)]
        ranges = self._round(LayerwiseQuantizer(model, recipe, job.methods, samples, self.device))
        if config.encoder:  # images' embeddings enter the decoder too, and are far larger than tokens'
            images = encoder_ranges[f"encoder.{config.encoder.blocks - 1}.output"]
            ranges |= encoder_ranges | {"embedding": replace(ranges["embedding"], later=images.later)}
        ranges = {name: replace(seen, sensitivity=costs.get(name, 0.0)) for name, seen in ranges.items()}
        if stores_continuations(config):
            self._continuations(passages)
        return Quantized(recipe, ranges, sum(map(len, passages)))

    def _continuations(self, passages: Sequence[tuple[int, ...]]) -> None:
        job, config = self.job, self.job.checkpoint.config
        head, last = load_weights(self.folder / HEAD_FILE), len(decoder_files(config)) - 1
        outputs = load_streams(self.scratch / f"streams_{last}").quantized
        pairs = zip(passages, outputs, strict=False)
        public = [(ids, hidden) for ids, hidden in pairs if ids not in job.private]
        with precision(quick=True):
            own = continuations.predictions(config, head, public, job.tokenizer.size)
        replies = continuations.replies(job.tokenizer)
        continuations.save_continuations(self.folder / CONTINUATIONS_FILE, own + replies)

    def _encoder(self, model: TransformedModel) -> tuple[list[Sample], dict[str, Range]]:
        """Writes the image encoder's weights. Returns the samples that have images, and the encoder's ranges."""
        job, encoder = self.job, self.job.checkpoint.encoder
        ranges: dict[str, Range] = {}
        if encoder is None:
            return [], {}
        format, samples = encoder.config.format, job.image_samples
        tiles = [torch.from_numpy(patch_rows(tile, format)) for each in samples for tile in each.tiles]
        advance = self.progress.stage("Quantizing the image encoder", encoder.config.blocks)
        blocks = quantize_encoder(encoder, model.rotation, encoder_format(job.recipe), tiles)
        for index, (weights, seen) in enumerate(blocks):
            self._check_finite(seen)
            save_weights(self.folder / encoder_file(index), weights)
            ranges |= seen
            advance()
        rows = torch.cat(tiles, 2)[0, 0].split([len(each.tiles) * format.tile_tokens for each in samples])
        return [Sample(each.ids, image_rows=part) for each, part in zip(samples, rows, strict=True)], ranges

    def _transform(self, samples: Sequence[Sample]) -> TransformedModel:
        job, path = self.job, self.folder / TRANSFORMS_FILE
        if not path.exists():
            advance = self.progress.stage("Measuring outliers", len(job.checkpoint.config.layers))
            save_tensors(path, measure_transforms(job.checkpoint, samples, job.methods, job.recipe, advance))
        return TransformedModel(job.checkpoint, load_settings(path))

    def _for_sensitivity(self, samples: Sequence[Sample]) -> list[Sample]:
        """From all over the general text and, apart from that, the user's: a stride could miss all of theirs."""
        own = [each for each in samples if each.ids in self.job.private]
        general = [each for each in samples if each.ids not in self.job.private]
        count = self.job.methods.backward_samples
        shares = ((general, count), (own, count // 2))
        return [each for group, share in shares for each in group[:: -(-len(group) // share) or 1]]

    def _costs(self, model: TransformedModel, samples: Sequence[Sample]) -> dict[str, float]:
        job = self.job
        costs: dict[str, float] = {}
        advance = self.progress.stage("Measuring sensitivity", 2 * len(model.config.layers))
        rounding = job.recipe if job.budget_bytes else None
        for layer in measure_sensitivity(model, samples, self.scratch, self.device, job.methods, rounding):
            if layer:
                save_tensors(self.scratch / f"moments_{layer.index}", layer.output_moments)
                # Rounding then names the activation that overflowed.
                costs |= {
                    k: v if math.isfinite(v) else 0.0
                    for k, v in (layer.rounding_costs | layer.noise_costs).items()
                }
            advance()
        return costs

    def _round(self, quantizer: LayerwiseQuantizer) -> dict[str, Range]:
        """Stage 0 is the embedding, then come the layers, then the head."""
        files = decoder_files(quantizer.model.config)
        advance = self.progress.stage("Quantizing", len(files))
        ranges: dict[str, Range] = {}
        streams = None
        for stage, file in enumerate(files):
            done = self.scratch / f"ranges_{stage}.json"
            if not done.exists():
                if stage == 0:
                    (weights, seen), streams = quantizer.embedding()
                else:
                    streams = streams or load_streams(self.scratch / f"streams_{stage - 1}")
                    weights, seen = self._layer_or_head(quantizer, stage - 1, streams)
                self._check_finite(seen)
                save_weights(self.folder / file, weights)
                del weights
                save_streams(self.scratch / f"streams_{stage}", streams)
                write_text(done, RANGES.dump_json(seen).decode())
            (self.scratch / f"streams_{stage - 1}").unlink(missing_ok=True)
            # A layer with no input norm sees the stage before it again, but only on the samples.
            ranges = RANGES.validate_json(done.read_bytes()) | ranges
            release_freed_memory()
            advance()
        return ranges

    def _layer_or_head(self, quantizer: LayerwiseQuantizer, index: int, streams: Streams) -> StageResult:
        if index == len(quantizer.model.config.layers):
            model = quantizer.model
            return (dict(model.dense_layers()), {}) if model.config.pooling else quantizer.head(streams)
        moments = self.scratch / f"moments_{index}"
        return quantizer.layer(index, streams, load_file(moments) if moments.exists() else {})

    def _check_finite(self, ranges: dict[str, Range]) -> None:
        for quantity, seen in ranges.items():
            if not all(map(math.isfinite, seen.first + seen.later)):
                raise CheckpointError(
                    f"{quantity} overflows on the calibration text, in float. The weights of "
                    f"{self.job.checkpoint.name} are probably damaged; check them with transformers."
                )
