"""Opens a checkpoint of any supported family and format as weights that the one decoder can run."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from qnn_llama.checkpoint import mlx
from qnn_llama.checkpoint.config.image_settings import NoEncoder, Normalization, read_encoder
from qnn_llama.checkpoint.config.quantization import Declared
from qnn_llama.checkpoint.config.settings import Settings
from qnn_llama.checkpoint.config.wrappers import is_wrapper
from qnn_llama.checkpoint.derived import TOKEN_PROJECTION, token_projection
from qnn_llama.checkpoint.encoder import EncoderWeights
from qnn_llama.checkpoint.folding import Folded, lay_out, matrix_limits, stored_matrices
from qnn_llama.checkpoint.formats import RawCheckpoint, is_adapter, read_raw
from qnn_llama.checkpoint.ggml.vocabulary import tokenizer_folder
from qnn_llama.checkpoint.hub import locate
from qnn_llama.checkpoint.pooled.modules import read_pooled
from qnn_llama.checkpoint.pooled.tensors import Dense, with_pooling
from qnn_llama.checkpoint.quantized import Coded
from qnn_llama.checkpoint.tokenizer import read_tokenizer
from qnn_llama.checkpoint.weights import LazyTensor
from qnn_llama.errors import CheckpointError, UsageError
from qnn_llama.files import sha256, user_path
from qnn_llama.model.config import FINAL_BIAS, FINAL_NORM, ModelConfig
from qnn_llama.model.images import EncoderConfig
from qnn_llama.model.pooling import dense_names
from qnn_llama.model.steps import Floats
from qnn_llama.text.spec import TokenizerSpec

__all__ = ["Checkpoint", "open_checkpoint"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model whose names and shapes have been checked, and whose weights are still on disk."""

    name: str  # the hub's id, or the absolute path
    params_file: Path | None
    tokenizer_file: Path | None
    config: ModelConfig
    tokenizer: TokenizerSpec | None = field(repr=False)
    _weights: dict[str, Folded] = field(repr=False)
    _raw: RawCheckpoint = field(repr=False)
    encoder: EncoderWeights | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()  # what the user should know was left out
    base: str | None = None  # the model that an adapter was added to, in place of the one that it names
    _dense: tuple[Dense, ...] = field(default=(), repr=False)

    def tensor(self, name: str, rows: slice | None = None) -> torch.Tensor:
        """A fresh float32 copy of one of `config.weight_shapes()`, with its multipliers folded in."""
        weight = self._weights[name]
        start, stop, step = (rows or slice(None)).indices(weight.shape[0])
        return weight.read(start, max(start, stop))[::step]

    @property
    def quantized_bits(self) -> dict[str, int | None]:
        """By matrix that was stored quantized: the bits of its codes if the NPU can take them as they are."""
        names = (
            name for name, at in stored_matrices(self._raw.architecture).items() if at in self._raw.quantized
        )
        stored = {name: self._weights[f"{name}.weight"].stored for name in names}
        return {name: tensor.bits if isinstance(tensor, Coded) else None for name, tensor in stored.items()}

    def codes(self, name: str, rows: slice | None = None) -> torch.Tensor:
        """Those of which `tensor`'s rows are multiples, for a matrix that has `quantized_bits`."""
        weight = self._weights[name]
        assert isinstance(weight.stored, Coded)
        start, stop, _ = (rows or slice(None)).indices(weight.shape[0])
        return weight.stored.codes(weight.first_row + start, weight.first_row + stop)

    def dense_layers(self) -> dict[str, Floats]:
        """What follows pooling. The first is the final norm's weight and bias, which commute with it."""

        def whole(stored: LazyTensor) -> torch.Tensor:
            return Folded(stored, 0, stored.shape, 0, 1).read(0, stored.shape[0])

        norm = self.tensor(FINAL_NORM).diag(), self.tensor(FINAL_BIAS) if self.config.post_norms else None
        stored = [(whole(weight), whole(bias) if bias else None) for weight, bias in self._dense]
        layers: dict[str, Floats] = {}
        for index, (weight, added) in enumerate([norm, *stored]):
            added = torch.zeros(len(weight)) if added is None else added
            layers.update(zip(dense_names(index), (weight.numpy(), added.numpy()), strict=True))
        return layers

    def token_projection(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The matrix and the gain that were folded into a layer's columns of the embedding."""
        size = self.config.per_layer_size
        return token_projection(self._raw.weights, range(layer * size, (layer + 1) * size))

    @property
    def multipliers(self) -> tuple[float, ...]:
        """What is folded into the weights, and shows in neither `config` nor `fingerprint`. Llama has none."""
        own = self._raw.architecture
        scales = (own.attention_scale, own.embedding_scale, own.residual_scale, own.logit_scale)
        return () if scales == (self.config.head_dim**-0.5, 1, 1, 1) else scales

    @property
    def quantization_method(self) -> str | None:
        declared = Declared.read(self._raw.settings, self.name)
        return declared.method if declared else None

    @property
    def from_mlx(self) -> bool:
        return mlx.saved(self._raw.weights)

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of the weight files and an adapter's scales. Bundles store it, so it must never change."""
        lines = [*map(sha256, self._raw.files), *(f"{scale:.9g}" for scale in self._raw.adapter_scales)]
        return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def open_checkpoint(
    model: str | Path,
    *,
    params: Path | None = None,
    tokenizer: Path | None = None,
    image_size: int | None = None,
    base: str | Path | Checkpoint | None = None,
) -> Checkpoint:
    """`model` is a Hugging Face id, a folder or a weight file. `params` and `tokenizer` replace its own.

    If it is an adapter, `base` replaces the model that it names.
    """
    params, tokenizer = (user_path(file).absolute() if file else None for file in (params, tokenizer))
    path = locate(str(model))
    if isinstance(base, Checkpoint):
        raw, base = read_raw(path, params, base._raw), base.name
    elif base and is_adapter(path):
        raw, base = read_raw(path, params, read_raw(locate(str(base)), params)), model_name(base)
    else:
        raw, base = read_raw(path, params), None
    pooled = read_pooled(raw.architecture.config, raw.settings, raw.folders, tokenizer)
    raw, dense = with_pooling(raw, pooled) if pooled else (raw, [])
    weights = lay_out(raw.architecture, raw.weights, str(raw.settings_file))
    spec = pooled.tokenizer if pooled else _open_tokenizer(raw, tokenizer)
    image_size = 0 if pooled and not image_size else image_size
    encoder, notes = _open_encoder(raw, spec, image_size)
    if TOKEN_PROJECTION in raw.steps or (raw.steps and raw.architecture.config.attention_gate):
        raise CheckpointError(
            f"{model} clips the activations of a matrix that the decoder has in another form. "
            "Use the unquantized model."
        )
    if raw.steps and len(raw.folders) > 1:
        raise CheckpointError(
            f"The base of {model} clips its matrices' outputs, so an adapter can't be merged into it. "
            "Name the unquantized base with --checkpoint."
        )
    limits = matrix_limits(raw.architecture, raw.steps)
    return Checkpoint(
        name=model_name(model),
        params_file=params,
        tokenizer_file=tokenizer,
        config=replace(raw.architecture.config, encoder=encoder.config if encoder else None, limits=limits),
        tokenizer=spec,
        _weights=weights,
        _raw=raw,
        encoder=encoder,
        notes=notes,
        base=base,
        _dense=tuple(dense),
    )


def model_name(model: str | Path) -> str:
    return str(user_path(model).absolute() if user_path(model).exists() else model)


def encoder_settings(
    settings: Settings,
    folders: tuple[Path, ...],
    spec: TokenizerSpec | None,
    width: int,
    image_size: int | None,
) -> tuple[tuple[EncoderConfig, Normalization] | None, tuple[str, ...]]:
    """With a note if the image encoder is left out, unless an `image_size` of 0 asked for that."""
    if image_size == 0 or not (image_size or is_wrapper(settings)):
        return None, ()
    try:
        return read_encoder(settings, folders, spec, width, image_size), ()
    except NoEncoder as reason:
        if image_size:
            raise UsageError(
                f"--image-size is for a model that sees images here, and {reason}. Leave it out."
            ) from None
        return None, (f"Only the text model of this {settings['model_type']} checkpoint is taken: {reason}.",)


def _open_tokenizer(raw: RawCheckpoint, given: Path | None) -> TokenizerSpec | None:
    size = raw.architecture.config.vocab_size
    if raw.gguf is None:
        return read_tokenizer(given, raw.folders, raw.settings, size, raw.chats)
    with tokenizer_folder(raw.gguf, with_vocabulary=given is None) as own:
        return read_tokenizer(given, (*raw.folders, own), raw.settings, size, raw.chats)


def _open_encoder(
    raw: RawCheckpoint, spec: TokenizerSpec | None, image_size: int | None
) -> tuple[EncoderWeights | None, tuple[str, ...]]:
    own = raw.architecture
    found, notes = encoder_settings(raw.settings, raw.folders, spec, own.config.hidden_size, image_size)
    if found is None:
        return None, notes
    config, pixels = found
    if raw.encoder_fault:
        raise CheckpointError(f"{raw.encoder_fault} Or take the text model alone, with --image-size 0.")
    # Gemma scales its embedding, and Granite whatever enters its first layer.
    scale = 1.0 if own.family.scaled_embedding else own.embedding_scale
    return EncoderWeights(config, raw.encoders, pixels, scale), ()
