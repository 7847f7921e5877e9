"""How likely the model found a token. These are its own logits, before any penalty, filter or constraint."""

from dataclasses import dataclass

import numpy as np

from qnn_llama.model.steps import Floats
from qnn_llama.runner.sampling.distribution import likeliest
from qnn_llama.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    logprob: float


@dataclass(frozen=True)
class Logprob(TokenLogprob):
    top: tuple[TokenLogprob, ...]  # the likeliest tokens in its place, best first


def logprob_of(token: int, logits: Floats, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    """From logits [vocab]. Ids that only pad the embedding count in the sum, as in transformers, but aren't listed."""
    largest, real = float(logits.max()), logits[: vocabulary.size]
    total = largest + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    ranked = likeliest(real, alternatives) if alternatives else []
    top = tuple(TokenLogprob(each, vocabulary.token_text(each), float(real[each]) - total) for each in ranked)
    return Logprob(token, vocabulary.token_text(token), float(logits[token]) - total, top)
