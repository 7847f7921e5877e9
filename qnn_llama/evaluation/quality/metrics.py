"""Perplexity, KL divergence and top-1 agreement."""

import math
from collections.abc import Iterable, Sequence

import torch

from qnn_llama.bundle.manifest import Quality

_ROWS_AT_ONCE = 64


def kl_divergence(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """KL(expected || actual) in nats, for each row of two sets of logits."""
    expected, actual = expected.log_softmax(1), actual.log_softmax(1)
    return (expected.exp() * (expected - actual)).sum(1)


def compare(windows: Iterable[tuple[Sequence[int], torch.Tensor, torch.Tensor]]) -> Quality:
    """From each window's ids, its float logits and its quantized logits, both [T, vocab]."""
    kl = agreed = loss = float_loss = 0.0
    positions = predictions = 0
    for ids, expected, actual in windows:
        for start in range(0, len(ids), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            following = torch.tensor(ids[start + 1 : rows.stop + 1], dtype=torch.long)
            kl += float(kl_divergence(expected[rows], actual[rows]).sum())
            agreed += float((expected[rows].argmax(1) == actual[rows].argmax(1)).sum())
            loss += _loss(actual[rows], following)
            float_loss += _loss(expected[rows], following)
        positions, predictions = positions + len(ids), predictions + len(ids) - 1
    perplexity, float_perplexity = (math.exp(min(total / predictions, 700)) for total in (loss, float_loss))
    return Quality(perplexity, float_perplexity, kl / positions, agreed / positions, positions)


def _loss(logits: torch.Tensor, following: torch.Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits[: len(following)], following, reduction="sum"))
