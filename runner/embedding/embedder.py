"""Texts to their vectors, or a query and its documents to their scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn_llama.errors import UsageError
from qnn_llama.model.pooling import Pooling, dense_names
from qnn_llama.model.steps import Floats
from qnn_llama.runner.embedding.batches import batches, run_batch
from qnn_llama.runner.embedding.framing import Framed, Framer
from qnn_llama.runner.engines.host import Engine
from qnn_llama.text.spec import TokenizerSpec

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}


@dataclass(frozen=True)
class Encoded:
    """What `Model.encode` returns."""

    vectors: Floats  # [texts, dimensions]. A reranker's one dimension is its score
    tokens: tuple[int, ...]  # that the model read of each text
    cut: tuple[int, ...]  # of each text's tokens, those that didn't fit
    rows: int  # that the graphs computed, with their padding


class Embedder:
    def __init__(self, engine: Engine, tokenizer: TokenizerSpec) -> None:
        assert engine.plan.pooling
        self._engine, self._pooling = engine, engine.plan.pooling
        self.framer = Framer(self._pooling, tokenizer, engine.plan.steps[0].context)

    def encode(self, texts: Iterable[str], query: str | None, prompt_name: str | None) -> Encoded:
        if self._pooling.reranks and query is None:
            raise UsageError(
                "This model is a reranker, and gives no embeddings. Give it a query to rerank for."
            )
        if not self._pooling.reranks and query is not None:
            raise UsageError(
                "This model embeds, and can't rerank. Compare embeddings, or use a cross-encoder."
            )
        if isinstance(texts, str):
            raise UsageError("Give a list of texts, even for one.")
        framer, prompt = self.framer, self.framer.prompt(prompt_name)
        if query is None:
            return self.run([framer.frame(framer.tokens(t, prompt.text), [], prompt.unpooled) for t in texts])
        first = framer.tokens(query, prompt.text)
        return self.run([framer.frame(first, framer.tokens(text)) for text in texts])

    def run(self, texts: Sequence[Framed]) -> Encoded:
        plan, lengths, rows = self._engine.plan, [len(text.ids) for text in texts], 0
        vectors = np.empty((len(texts), self._pooling.dimensions), np.float32)
        # A CPU pays for no padding, and for every pair of rows in a call.
        calls = (
            [[each] for each in range(len(texts))]
            if plan.dynamic
            else batches(lengths, max(plan.shapes).width)
        )
        for call in calls:
            outputs, width = run_batch(self._engine, [texts[index] for index in call])
            rows += width
            for index, hidden in zip(call, outputs, strict=True):
                vectors[index] = read_out(self._pooling, self._engine.tables, hidden, texts[index].unpooled)
        return Encoded(vectors, tuple(lengths), tuple(text.cut for text in texts), rows)


def read_out(pooling: Pooling, dense: Mapping[str, Floats], hidden: Floats, unpooled: int = 0) -> Floats:
    """The last layer's rows [T, hidden] to a vector."""
    rows = hidden[min(unpooled, len(hidden) - 1) :].astype(np.float64)
    rows = {"mean": rows, "cls": rows[:1], "lasttoken": rows[-1:]}[pooling.mode]
    rows = rows - rows.mean(1, keepdims=True) * pooling.centred
    vector = (rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + pooling.norm_eps)).mean(0)
    for index, activation in enumerate(pooling.dense):
        weight, bias = (dense[name] for name in dense_names(index))
        vector = _ACTIVATIONS[activation](weight @ vector.astype(np.float32) + bias)
    if pooling.normalize:
        vector = vector / max(np.linalg.norm(vector), 1e-12)
    return np.asarray(vector[: pooling.dimensions], np.float32)


def cut_note(result: Encoded) -> str | None:
    if not (cut := [index for index, count in enumerate(result.cut) if count]):
        return None
    return (
        f"{len(cut)} of {len(result.cut)} texts were cut to the model's {max(result.tokens)} tokens, the first at "
        f"index {cut[0]}. Split long texts, so that all of each counts."
    )
