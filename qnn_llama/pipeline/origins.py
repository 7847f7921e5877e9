"""Where an export's quantized weights come from: a checkpoint, or a bundle that already has them."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qnn_llama.bundle import CONTINUATIONS_FILE, TRANSFORMS_FILE, Bundle, is_bundle
from qnn_llama.bundle.manifest import MANIFEST, Quantization, Source
from qnn_llama.bundle.weights import weight_files
from qnn_llama.checkpoint import Checkpoint, open_checkpoint
from qnn_llama.checkpoint.outline import read_outline
from qnn_llama.data import sequences
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.data.records import Document
from qnn_llama.errors import BundleError, CheckpointError, UsageError
from qnn_llama.files import replacing, user_path
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.quantized import Range
from qnn_llama.pipeline.request import DEFAULT_EFFORT, DEFAULT_SCHEME, ExportRequest, QuantizationRequest
from qnn_llama.pipeline.staging import Staging
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.encodings import widen_noisy_regions
from qnn_llama.quantizers.calibration.image_samples import built_in_image_samples
from qnn_llama.quantizers.calibration.mixing import OwnData, interleaved, own_tokens, pooled_texts
from qnn_llama.quantizers.job import QuantizationJob
from qnn_llama.quantizers.recipes.budget import budget_bytes
from qnn_llama.quantizers.recipes.methods import Methods, choose_methods
from qnn_llama.quantizers.recipes.recipe import Recipe, resolve
from qnn_llama.text.spec import TokenizerSpec
from qnn_llama.text.tokenizer import Tokenizer

Weights = tuple[Quantization, dict[str, Range]]


class Described:
    """What is known of a model before its weights are read."""

    name: str
    config: ModelConfig
    tokenizer: TokenizerSpec | None
    ptq: str
    recipe: Recipe
    notes: Sequence[str] = ()
    methods: Methods | None = None  # None if the quantized weights exist already
    budget_bytes: int | None = None
    earlier: Bundle | None = None
    # Of --calib, what is held out to measure on: for a model that generates, and for one that pools.
    own_samples: tuple[Sample, ...] = ()
    own_documents: Sequence[Document] = ()


class FromSettings(Described):
    """For a dry run, which has no weights to write."""

    def __init__(self, request: ExportRequest) -> None:
        asked = request.quantization
        outline = read_outline(
            request.model,
            params=request.params,
            tokenizer=request.tokenizer,
            image_size=request.image_size,
            base=request.checkpoint,
        )
        self.name, self.config, self.tokenizer = outline.name, outline.config, outline.tokenizer
        request.check_suits(self.config)
        self.ptq = asked.ptq or DEFAULT_SCHEME
        self.recipe = resolve(self.config, asked.rules(), outline.quantized_bits)
        self.notes = [*outline.notes, *self.recipe.notes]
        self.methods = choose_methods(
            self.config, self.recipe, asked.effort or DEFAULT_EFFORT, request.cache_bits
        )
        self.config = replace(self.config, rotated_keys=self.methods.key_rotation)
        self.budget_bytes = budget_bytes(self.config, self.recipe, asked.size_budget_mb)


class FromCheckpoint(Described):
    tokenizer: TokenizerSpec
    notes: list[str]

    def __init__(self, request: ExportRequest) -> None:
        asked = request.quantization
        self.ptq, self._effort = asked.ptq or DEFAULT_SCHEME, asked.effort or DEFAULT_EFFORT
        rules, own_data = asked.rules(), OwnData.read(asked.calib)
        self.checkpoint = open_checkpoint(
            request.model,
            params=request.params,
            tokenizer=request.tokenizer,
            image_size=request.image_size,
            base=request.checkpoint,
        )
        if request.checkpoint and not self.checkpoint.base:
            raise UsageError(
                f"--checkpoint names an adapter's base or a bundle's checkpoint, and {request.model} is a whole "
                "model. Leave it out."
            )
        self._image_size = request.image_size
        self.name, self.config = self.checkpoint.name, self.checkpoint.config
        if self.checkpoint.tokenizer is None:
            raise CheckpointError(
                f"{self.name} has no tokenizer, which calibration needs. Name its file with --tokenizer."
            )
        self.tokenizer = self.checkpoint.tokenizer
        request.check_suits(self.config)
        self.recipe = resolve(self.config, rules, self.checkpoint.quantized_bits)
        methods = choose_methods(self.config, self.recipe, self._effort, request.cache_bits)
        tokenizer = Tokenizer(self.tokenizer)
        if self.config.pooling:
            self._plan_pooled(methods, own_data, tokenizer)
            return
        self.config = replace(self.config, rotated_keys=methods.key_rotation)
        documents = methods.built_in_documents()
        general = sequences.shuffled_passages(self.config, tokenizer, documents, methods.tokens)
        own, held_out = own_data.split(self.config, tokenizer, own_tokens(methods.tokens))
        image_samples, image_notes = own_data.image_samples(self.config, tokenizer)
        given = sum(map(len, own))
        methods = replace(methods, tokens=methods.tokens + given)
        self.methods = methods
        self.own_samples = tuple(map(Sample, held_out))
        self.notes = [*self.checkpoint.notes, *self.recipe.notes]
        if self.config.output_norms and not self.recipe.kept:
            self.notes += ["The residual stream isn't rotated, because this model norms each block's output."]
        if asked.calib:
            self.notes += [*own_data.notes, *image_notes]
            if not image_samples:
                self.notes += _data_notes(given, bool(held_out))
        if self.config.encoder:
            image_samples += built_in_image_samples(tokenizer, self.config.encoder.format)
        self.budget_bytes = budget_bytes(self.config, self.recipe, asked.size_budget_mb)
        self._job = QuantizationJob(
            checkpoint=self.checkpoint,
            tokenizer=tokenizer,
            recipe=self.recipe,
            methods=methods,
            passages=interleaved(general, own),
            budget_bytes=self.budget_bytes,
            image_samples=image_samples,
            private=own,
        )

    def _plan_pooled(self, methods: Methods, own_data: OwnData, tokenizer: Tokenizer) -> None:
        used, self.own_documents = own_data.held_apart(self.config, tokenizer)
        general = pooled_texts(self.config, self.tokenizer, built_in_calibration(), methods.tokens)
        texts = interleaved(
            general, pooled_texts(self.config, self.tokenizer, used, own_tokens(methods.tokens))
        )
        self.methods, self.notes = methods, [*self.checkpoint.notes, *self.recipe.notes, *own_data.notes]
        self._job = QuantizationJob(
            checkpoint=self.checkpoint,
            tokenizer=tokenizer,
            recipe=self.recipe,
            methods=methods,
            passages=[text.ids for text in texts],
            types=[text.types for text in texts],
        )

    @property
    def key(self) -> str:
        return self._job.key

    @property
    def source(self) -> Source:
        checkpoint = self.checkpoint
        return Source(
            name=self.name,
            fingerprint=checkpoint.fingerprint,
            params_file=str(checkpoint.params_file) if checkpoint.params_file else None,
            tokenizer_file=str(checkpoint.tokenizer_file) if checkpoint.tokenizer_file else None,
            multipliers=checkpoint.multipliers,
            image_size=self._image_size,
            base=checkpoint.base,
        )

    def write_weights(self, staging: Staging, output: Path, progress: Progress) -> Weights:
        for manifest in sorted(output.parent.glob(f"*/{MANIFEST}")):
            with suppress(BundleError, OSError):  # a damaged neighbour just isn't reused
                bundle = Bundle(manifest.parent) if is_bundle(manifest.parent) else None
                if bundle and bundle.manifest.quantization.key == self.key:
                    made, ranges = _copy_weights(bundle, staging, progress)
                    self.earlier = bundle
                    return replace(made, ptq=self.ptq, effort=self._effort), ranges
        done = self._job.run(staging.bundle, staging.scratch, progress)
        recipe = widen_noisy_regions(self.config, done.ranges, done.recipe)
        return Quantization(
            key=self.key,
            ptq=self.ptq,
            effort=self._effort,
            matrices=recipe.matrices,
            activations=recipe.activations,
            algorithms=self._job.methods.names(),
            notes=tuple(self.notes),
            calibration_tokens=done.calibration_tokens,
        ), done.ranges


class FromBundle(Described):
    tokenizer: TokenizerSpec
    earlier: Bundle
    checkpoint: Checkpoint | None = None

    def __init__(self, request: ExportRequest) -> None:
        bundle = Bundle(request.model)
        made, source, asked = bundle.manifest.quantization, bundle.manifest.source, request.quantization
        same = QuantizationRequest(ptq=asked.ptq and made.ptq, effort=asked.effort and made.effort)
        resized = request.image_size not in (None, source.image_size)
        if asked != same or request.params or request.tokenizer or resized:
            raise UsageError(
                f"{request.model} is a bundle, already quantized to {made.ptq}. From it, export can change the chip, "
                f"context, prefill, shards, cache bits and draft model. "
                f"For anything else, export {source.name} again."
            )
        request.check_suits(bundle.config)
        self.earlier, self.config, self.tokenizer = bundle, bundle.config, bundle.tokenizer
        self.source, self.name = source, source.name
        self.recipe, self.key, self.ptq = Recipe(made.matrices, made.activations), made.key, made.ptq

    def write_weights(self, staging: Staging, output: Path, progress: Progress) -> Weights:
        return _copy_weights(self.earlier, staging, progress)


Origin = FromCheckpoint | FromBundle


def open_origin(request: ExportRequest) -> Origin:
    return FromBundle(request) if is_bundle(user_path(request.model)) else FromCheckpoint(request)


def _copy_weights(bundle: Bundle, staging: Staging, progress: Progress) -> Weights:
    files = {name: bundle.file(name) for name in (*weight_files(bundle.config), TRANSFORMS_FILE)}
    if continuations := bundle.optional_file(CONTINUATIONS_FILE):
        files[CONTINUATIONS_FILE] = continuations
    ranges = bundle.ranges
    progress.note(f"Reusing the quantized weights of {bundle.path}.")
    (staging.bundle / "weights").mkdir(exist_ok=True)
    for name, path in files.items():
        with replacing(staging.bundle / name) as scratch:
            shutil.copyfile(path, scratch)
    return bundle.manifest.quantization, ranges


def _data_notes(given_tokens: int, has_held_out: bool) -> list[str]:
    notes = []
    if given_tokens < sequences.THIN_TOKENS:
        notes.append(
            f"Warning: the calibration data is thin, at {given_tokens} tokens, beside the built-in text. "
            f"Give {sequences.THIN_TOKENS} or more for it to count."
        )
    if not has_held_out:
        notes.append(
            "The calibration data has too few different rows to hold some out and measure quality on."
        )
    return notes
