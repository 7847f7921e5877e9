"""How well a quantized embedding model or reranker agrees with float."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from qnn_llama.bundle.manifest import Retrieval
from qnn_llama.bundle.weights import layer_file
from qnn_llama.data import passages
from qnn_llama.data.documents import held_out
from qnn_llama.data.records import Document
from qnn_llama.evaluation.quality.streaming import Simulation, float_layers
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.pooling import Pooling
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.model.steps import Floats
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from qnn_llama.runner.embedding.embedder import read_out
from qnn_llama.runner.embedding.framing import Framed, Framer
from qnn_llama.text.spec import TokenizerSpec

_TOKENS, _MOST_WORDS, _NEAREST = 3072, 64, 10


def held_out_texts(
    config: ModelConfig, spec: TokenizerSpec, documents: Sequence[Document] = ()
) -> list[Framed]:
    """Of the documents, or else of the built-in text that calibration never sees."""
    assert config.pooling
    framer = Framer(config.pooling, spec, config.pooling.max_tokens)
    texts = passages.passages(documents or held_out(), _MOST_WORDS)
    every = passages.framed(config.pooling, framer, texts, passages.CANDIDATES)
    return passages.up_to(_TOKENS, every, passages.CANDIDATES)


@torch.no_grad()
def measure_retrieval(
    model: TransformedModel, simulation: Simulation, texts: Sequence[Framed], advance: Callable[[], None]
) -> Retrieval:
    """Advances once a layer."""
    pooling, samples = model.config.pooling, [Sample(text.ids, types=text.types) for text in texts]
    assert pooling
    exact_layers = float_layers(model, samples)
    exact, ours = next(exact_layers), simulation.embed(samples)
    for index, following in enumerate(exact_layers):
        weights, exact = simulation.weights(layer_file(index)), following
        ours = [simulation.layer(index, weights, *pair) for pair in zip(samples, ours, strict=True)]
        advance()
    dense = model.dense_layers()
    return agreement(pooling, *(vectors_of(pooling, dense, texts, hidden) for hidden in (exact, ours)))


def vectors_of(
    pooling: Pooling, dense: Mapping[str, Floats], texts: Sequence[Framed], hidden: Sequence[torch.Tensor]
) -> Floats:
    pairs = zip(texts, hidden, strict=True)
    return np.stack([read_out(pooling, dense, rows[0, 0].numpy(), text.unpooled) for text, rows in pairs])


def agreement(pooling: Pooling, exact: Floats, ours: Floats) -> Retrieval:
    """Each embedding ranks all the others. A reranker's scores come in groups of one query's candidates."""
    if pooling.reranks:
        by_query = (each.reshape(-1, passages.CANDIDATES) for each in (exact, ours))
        return Retrieval(len(exact), _correlation(*map(_ranks, by_query)))
    exact, ours = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-12) for each in (exact, ours))
    others, cosines = ~np.eye(len(exact), dtype=bool), (exact * ours).sum(1)
    theirs, own = (_ranks((each @ each.T)[others].reshape(len(each), -1)) for each in (exact, ours))
    overlap = ((theirs < _NEAREST) & (own < _NEAREST)).sum() / (theirs < _NEAREST).sum()
    return Retrieval(
        len(exact), _correlation(theirs, own), *map(float, (cosines.mean(), cosines.min(), overlap))
    )


def _ranks(scores: Floats) -> Floats:
    """Within each row, from 0 for the highest."""
    return (-scores).argsort(1, kind="stable").argsort(1).astype(np.float32)


def _correlation(first: Floats, second: Floats) -> float:
    """Spearman's, as the mean over the rows."""
    count = first.shape[1]
    return float(1 - 6 * np.square(first - second).sum(1).mean() / (count**3 - count))
