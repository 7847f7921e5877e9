"""The float and the simulated model run side by side, a layer at a time, in memory that doesn't grow with depth."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from qnn_llama.bundle.adapters import AdapterCodes
from qnn_llama.bundle.manifest import Quality, StageError
from qnn_llama.bundle.weights import EMBEDDING_FILE, HEAD_FILE, layer_file
from qnn_llama.data.documents import held_out
from qnn_llama.data.sequences import shuffled_passages
from qnn_llama.evaluation.quality.metrics import compare
from qnn_llama.model.config import EMBEDDING, FINAL_NORM, HEAD, ModelConfig
from qnn_llama.model.decoder import head_graph
from qnn_llama.model.ports import HIDDEN_IN, LOGITS
from qnn_llama.model.positions import FIRST_TOKEN_GAIN
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import FloatWeights, Interpreter, Observer
from qnn_llama.model.pytorch.samples import Sample, embed_samples, run_layer, vocabulary_blocks
from qnn_llama.model.quantized import Encoding, Matrix, Weight, is_half
from qnn_llama.quantizers.transforms.damping import damping_of
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from qnn_llama.text.tokenizer import Tokenizer

_HELD_OUT_TOKENS = 2048


@dataclass(frozen=True)
class Simulation:
    """A quantized model, which need not be a finished bundle yet."""

    config: ModelConfig
    read: Callable[[str], dict[str, Weight]]
    encodings: Mapping[str, Encoding]
    adapter: AdapterCodes | None = None
    # The embedded samples' own columns, if the adapter changes per-layer embeddings.
    _tokens: dict[Sample, torch.Tensor] = field(default_factory=dict)

    @property
    def damped_from(self) -> int | None:
        return damping_of(self.encodings)

    def weights(self, file: str) -> QuantizedWeights:
        return QuantizedWeights(self.read(file).items(), is_half(self.encodings))

    def layer(
        self,
        index: int,
        weights: QuantizedWeights,
        sample: Sample,
        hidden: torch.Tensor,
        observer: Observer | None = None,
    ) -> torch.Tensor:
        config, encodings, damped_from = self.config, self.encodings, self.damped_from
        return run_layer(
            config,
            index,
            weights,
            sample,
            hidden,
            encodings,
            observer,
            self.adapter,
            damped_from,
            self._tokens.get(sample),
        )

    def embed(self, samples: Sequence[Sample]) -> list[torch.Tensor]:
        embedding = self.read(EMBEDDING_FILE)[EMBEDDING]
        assert isinstance(embedding, Matrix)
        streams = embed_samples(
            self.config, samples, lambda rows: torch.from_numpy(embedding.rows(rows).real())
        )
        if any(source.endswith(".lora_base") for source in self.adapter or ()):
            own = (stream[..., : self.config.hidden_size] for stream in streams)
            self._tokens.update(zip(samples, own, strict=True))
        return streams

    def logits(self, head: QuantizedWeights, hidden: torch.Tensor) -> torch.Tensor:
        def part(ids: slice) -> Interpreter:
            graph = head_graph("head", self.config, range(ids.start, ids.stop), hidden.shape[2])
            return Interpreter(graph, head, self.encodings)

        if self.damped_from is not None:
            hidden = torch.cat([hidden[:, :, :1] * FIRST_TOKEN_GAIN, hidden[:, :, 1:]], 2)
        return _logits_in_parts(self.config, part, hidden)


def held_out_samples(config: ModelConfig, tokenizer: Tokenizer) -> list[Sample]:
    return [Sample(ids) for ids in shuffled_passages(config, tokenizer, held_out(), _HELD_OUT_TOKENS)]


def float_layers(model: TransformedModel, samples: Sequence[Sample]) -> Iterator[list[torch.Tensor]]:
    """Each sample's stream, after the embedding and then after each layer."""
    config = model.config
    hidden = embed_samples(config, samples, model.embedding)
    yield hidden
    for index in range(len(config.layers)):
        weights = FloatWeights(model.layer(index))
        hidden = [run_layer(config, index, weights, *pair) for pair in zip(samples, hidden, strict=True)]
        del weights
        yield hidden


def float_head(model: TransformedModel, hidden: torch.Tensor) -> torch.Tensor:
    """[T, vocab]"""

    def part(ids: slice) -> Interpreter:
        graph = head_graph("head", model.config, range(ids.stop - ids.start), hidden.shape[2])
        return Interpreter(graph, FloatWeights({FINAL_NORM: model.final_norm(), HEAD: model.head(ids)}))

    return _logits_in_parts(model.config, part, hidden)


def _logits_in_parts(
    config: ModelConfig, part: Callable[[slice], Interpreter], hidden: torch.Tensor
) -> torch.Tensor:
    logits = torch.empty(hidden.shape[2], config.vocab_size)
    for ids in vocabulary_blocks(config):
        logits[:, ids] = part(ids)({HIDDEN_IN.name: hidden})[LOGITS.name].view(len(logits), -1)
    return logits


def relative_error(expected: torch.Tensor, actual: torch.Tensor, scale: torch.Tensor | None = None) -> float:
    """The mean over tokens of the error's length over the length of `scale`, by default the expected value."""
    lengths = (expected if scale is None else scale).norm(dim=-1).clamp(min=1e-20)
    return float(((actual - expected).norm(dim=-1) / lengths).mean())


@torch.no_grad()
def measure(
    model: TransformedModel,
    simulation: Simulation,
    samples: Sequence[Sample],
    advance: Callable[[], None],
    *,
    by_stage: bool = False,
) -> tuple[Quality, tuple[StageError, ...]]:
    """Quality on all the samples, and `by_stage` also each stage's error on the first.

    Advances once a layer, and once more.
    """
    exact_layers = float_layers(model, samples)
    exact, ours = next(exact_layers), simulation.embed(samples)
    errors = [StageError("embedding", *[relative_error(exact[0], ours[0])] * 2)]
    hidden_columns = (..., slice(model.config.hidden_size))
    for index, following in enumerate(exact_layers):
        weights = simulation.weights(layer_file(index))
        ours = [simulation.layer(index, weights, *pair) for pair in zip(samples, ours, strict=True)]
        if by_stage:
            alone = simulation.layer(index, weights, samples[0], exact[0])[hidden_columns]
            before, after = exact[0][hidden_columns], following[0][hidden_columns]
            own = relative_error(after, alone, scale=after - before)
            errors.append(StageError(f"layer {index}", own, relative_error(after, ours[0][hidden_columns])))
        exact = following
        del weights
        advance()
    head = simulation.weights(HEAD_FILE)

    def windows() -> Iterator[tuple[Sequence[int], torch.Tensor, torch.Tensor]]:
        for sample, exact_hidden, hidden in zip(samples, exact, ours, strict=True):
            expected, actual = float_head(model, exact_hidden), simulation.logits(head, hidden)
            if by_stage and sample is samples[0]:
                own = relative_error(expected[:64], simulation.logits(head, exact_hidden[:, :, :64]))
                errors.append(StageError("head", own, relative_error(expected[:64], actual[:64])))
            yield sample.ids, expected, actual

    quality = compare(windows())
    advance()
    return quality, tuple(errors)
