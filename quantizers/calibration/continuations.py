"""Fills the table that drafts are guessed from. runner/speculation/continuations.py describes the file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.bundle.weights import save_arrays
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.data import sequences
from qnn_llama.data.documents import seeds
from qnn_llama.model.config import FINAL_NORM, HEAD, ModelConfig
from qnn_llama.model.pytorch.samples import vocabulary_blocks
from qnn_llama.model.quantized import Matrix, Weight
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration import generation
from qnn_llama.quantizers.products import factor
from qnn_llama.runner.speculation.continuations import LONGEST_KEY, ngram_key
from qnn_llama.text.tokenizer import Tokenizer

_PREDICTIONS = 8  # of each position. They tell more than the one token that the text goes on with
_SHARPNESS = 1.5  # times the logits: replies are greedy, or sampled below a temperature of 1
_MOST_KEPT = 31  # as many as a tree has guesses
_LIGHTEST = 0.03
_REPLY_TOKENS = 64
_WEIGHT_TOKENS = 2.2e12  # weights times tokens that may be spent on a table: about a minute on two cores
_FEWEST_REPLIES = 32  # fewer would cost nearly as much, as each step reads all weights
_MOST_REPLIES = 256  # for a tiny model, sampling costs more than its weights do
_READ_ROWS = 512


class ContinuationCounts:
    def __init__(self) -> None:
        self._weights: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def add(
        self, texts: Iterable[Sequence[int]], logits: torch.Tensor, ids: torch.Tensor | None = None
    ) -> None:
        """`logits` [texts, n] are the model's after each text, for those `ids` or else for the first n."""
        highest, places = _likeliest(logits)
        tokens = places if ids is None else ids.gather(1, places)
        chances = (_SHARPNESS * highest.float()).softmax(1)
        for text, likely, weights in zip(texts, tokens.tolist(), chances.tolist(), strict=True):
            predicted = dict(zip(likely, weights, strict=True))
            for length in range(min(LONGEST_KEY, len(text)) + 1):
                self._weights[ngram_key(text[len(text) - length :])].update(predicted)

    def save(self, path: Path) -> None:
        keys = sorted(self._weights)
        kept = [
            [each for each in self._weights[key].most_common(_MOST_KEPT) if each[1] >= _LIGHTEST]
            for key in keys
        ]
        arrays: dict[str, NDArray[Any]] = {
            "ngrams": np.array(keys, np.int64),
            "starts": np.cumsum([0, *map(len, kept)], dtype=np.int32),
            "totals": np.array([self._weights[key].total() for key in keys], np.float32),
            "tokens": np.array([token for each in kept for token, _ in each], np.int32),
            "weights": np.array([weight for each in kept for _, weight in each], np.float32),
        }
        save_arrays(path, arrays)


def _likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits.topk(min(_PREDICTIONS, logits.shape[1]))


def count_replies(
    counts: ContinuationCounts,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    device: torch.device,
    progress: Progress,
) -> None:
    """From the float model's own answers to the built-in requests, if it is small enough to give them quickly."""
    config = checkpoint.config
    count = int(min(_WEIGHT_TOKENS / config.multiplied_weights, config.vocab_size / 3)) // _REPLY_TOKENS
    count = min(count, _MOST_REPLIES)
    if count < _FEWEST_REPLIES or not generation.stays_in_memory(config, len(config.layers)):
        return
    fitting = (seed for seed in seeds() if isinstance(seed, str) != tokenizer.has_template)
    prompts = list(islice(cycle(sequences.encode_document(tokenizer, seed) for seed in fitting), count))
    length = min(generation.LENGTH, sum(map(len, prompts)) // count + _REPLY_TOKENS)
    batches, vocabulary = (
        -(-count // generation.batch_size(checkpoint)),
        min(tokenizer.size, config.vocab_size),
    )
    advance = progress.stage("Generating text to draft from", batches * (length - 1))
    for number in range(batches):
        batch = prompts[number::batches]
        generation.continue_prompts(
            checkpoint, batch, vocabulary, device, advance, length, counts.add, number
        )


def head_inputs(config: ModelConfig, head: Mapping[str, Weight], hidden: torch.Tensor) -> torch.Tensor:
    """The last layer's output [1, 1, T, E] as what the head's matrix multiplies, [T, E]."""
    return torch.rms_norm(
        hidden[0, 0].cpu(), hidden.shape[3:], torch.as_tensor(head[FINAL_NORM]), config.norm_eps
    )


def centred_blocks(config: ModelConfig, matrix: Weight) -> Iterator[torch.Tensor]:
    """A head's rows, less their mean. That shifts all logits alike, and would take up precision."""
    assert isinstance(matrix, Matrix)
    mean = torch.from_numpy(matrix.rows(slice(None, None, 16)).real()).mean(0)
    return (torch.from_numpy(matrix.rows(rows).real()).sub_(mean) for rows in vocabulary_blocks(config))


def count_passages(
    counts: ContinuationCounts,
    config: ModelConfig,
    head: Mapping[str, Weight],
    passages: Sequence[tuple[Sequence[int], torch.Tensor]],
    vocabulary: int,
) -> None:
    """From what the quantized model predicts all along calibration's passages, each given with its head_inputs."""
    inputs = factor(torch.cat([rows for _, rows in passages]))
    texts = [ids[max(0, end - LONGEST_KEY) : end] for ids, _ in passages for end in range(1, len(ids) + 1)]
    found, first = [], 0
    for block in map(factor, centred_blocks(config, head[HEAD])):
        if first >= vocabulary:  # the other rows only pad the embedding
            break
        best = [_likeliest(rows @ block[: vocabulary - first].T) for rows in inputs.split(_READ_ROWS)]
        logits, tokens = (torch.cat(parts) for parts in zip(*best, strict=True))
        found.append((logits, tokens + first))
        first += len(block)
    counts.add(texts, *(torch.cat(parts, 1) for parts in zip(*found, strict=True)))
