"""Counts the continuations that drafts are guessed from. runner/speculation/continuations.py describes the file.

It has the wording of built-in replies, which takes no model to count, and this model's own predictions along the
calibration text, which takes only its head.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.bundle.weights import save_arrays
from qnn_llama.data.documents import built_in_replies
from qnn_llama.model.config import FINAL_NORM, HEAD, ModelConfig
from qnn_llama.model.pytorch.samples import vocabulary_blocks
from qnn_llama.model.quantized import Matrix, Weight
from qnn_llama.quantizers.products import factor
from qnn_llama.runner.speculation.continuations import LONGEST_KEY, ngram_key
from qnn_llama.text.tokenizer import Tokenizer

_PREDICTIONS = 8  # of each position. They tell more than the one token that the text goes on with
_SHARPNESS = 1.5  # times the logits: replies are greedy, or sampled below a temperature of 1
_MOST_KEPT = 31  # for an n-gram: twice the guesses of a tree
_LIGHTEST = 0.03
# About, for SmolLM2 and the tests' tiny model: the replies' n-grams, and what each calibration token adds.
_REPLIES_BYTES, _PREDICTED_BYTES = 1_300_000, 75


@dataclass(frozen=True)
class Continued:
    """A text of T tokens, and n tokens that may follow each of them."""

    ids: NDArray[np.int64]  # [T]
    tokens: NDArray[np.int64]  # [T, n]
    chances: NDArray[np.floating]  # [T, n]


def replies(tokenizer: Tokenizer) -> list[Continued]:
    texts = (np.array(tokenizer.encode(reply), np.int64) for reply in built_in_replies())
    return [Continued(ids[:-1], ids[1:, None], np.ones((len(ids[1:]), 1))) for ids in texts]


def predictions(
    config: ModelConfig,
    head: Mapping[str, Weight],
    passages: Sequence[tuple[Sequence[int], torch.Tensor]],
    vocabulary: int,
) -> list[Continued]:
    """Each passage comes with the last layer's output, [1, 1, T, E]. Ids from `vocabulary` on only pad the head."""
    matrix, norm = head[HEAD], torch.as_tensor(head[FINAL_NORM])
    assert isinstance(matrix, Matrix)
    normed = (torch.rms_norm(hidden[0, 0], norm.shape, norm, config.norm_eps) for _, hidden in passages)
    inputs = list(map(factor, normed))
    # The rows' mean shifts all logits alike, and would take up bfloat16's precision.
    mean = matrix.rows(slice(None, None, 16)).real().mean(0)
    best = [(torch.empty(len(rows), 0), torch.empty(len(rows), 0, dtype=torch.int64)) for rows in inputs]
    for block in (block for block in vocabulary_blocks(config) if block.start < vocabulary):
        weight = factor(torch.from_numpy(matrix.rows(block).real() - mean))[: vocabulary - block.start]
        for number, (logits, tokens) in enumerate(best):
            found = (inputs[number] @ weight.T).topk(min(_PREDICTIONS, len(weight)))
            logits = torch.cat([logits, found.values.float()], 1)
            tokens = torch.cat([tokens, found.indices + block.start], 1)
            logits, places = logits.topk(min(_PREDICTIONS, logits.shape[1]))
            best[number] = logits, tokens.gather(1, places)
    return [
        Continued(np.array(ids, np.int64), tokens.numpy(), (_SHARPNESS * logits).softmax(1).numpy())
        for (ids, _), (logits, tokens) in zip(passages, best, strict=True)
    ]


def save_continuations(path: Path, texts: Sequence[Continued]) -> None:
    save_arrays(path, _counted(texts))


def estimated_bytes(tokenizer: Tokenizer | None, calibration_tokens: int) -> int:
    """Of the file, with no model to predict anything."""
    known = (
        sum(each.nbytes for each in _counted(replies(tokenizer)).values()) if tokenizer else _REPLIES_BYTES
    )
    return known + _PREDICTED_BYTES * calibration_tokens


def _counted(texts: Sequence[Continued]) -> dict[str, NDArray[Any]]:
    lengths = range(LONGEST_KEY + 1)
    rows = [_occurrences(text, length) for text in texts for length in lengths if length <= len(text.ids)]
    keys, tokens, chances = map(np.concatenate, zip(*rows, strict=True))
    ngrams, ngram_numbers = np.unique(keys, return_inverse=True)
    vocabulary = tokens.max() + 1
    pairs, pair_numbers = np.unique(ngram_numbers * vocabulary + tokens, return_inverse=True)
    (owners, followers), weights = np.divmod(pairs, vocabulary), np.bincount(pair_numbers, chances)
    # `owners` is sorted already, so this only ranks each n-gram's followers.
    order = np.lexsort((-weights, owners))
    ranks = np.arange(len(owners)) - owners.searchsorted(owners)
    kept = order[(ranks < _MOST_KEPT) & (weights[order] >= _LIGHTEST)]
    return {
        "ngrams": ngrams,
        "starts": owners[kept].searchsorted(np.arange(len(ngrams) + 1)).astype(np.int32),
        "totals": np.bincount(owners, weights).astype(np.float32),
        "tokens": followers[kept].astype(np.int32),
        "weights": weights[kept].astype(np.float32),
    }


def _occurrences(text: Continued, length: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For every n-gram of that length and each token after it: the n-gram's key, the token and its chance."""
    first = max(0, length - 1)  # the position at which the first n-gram ends
    count = len(text.ids) - first
    columns: list[Any] = [text.ids[start : start + count] for start in range(length)]  # all n-grams at once
    keys = np.full(count, ngram_key(columns), np.int64)
    return keys.repeat(text.tokens.shape[1]), text.tokens[first:].ravel(), text.chances[first:].ravel()
