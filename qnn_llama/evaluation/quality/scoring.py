"""Scores an engine against the float checkpoint."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Quality
from qnn_llama.data.documents import DataFile
from qnn_llama.data.sequences import encode_document
from qnn_llama.errors import UsageError
from qnn_llama.evaluation.quality.metrics import compare
from qnn_llama.evaluation.quality.streaming import float_head, float_layers, held_out_samples
from qnn_llama.evaluation.quality.subject import Subject
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.progress import Progress
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from qnn_llama.runner.session.interface import Model
from qnn_llama.text.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 32  # at most: no more of a long text is tokenized than the windows can need
_WINDOWS_AT_ONCE = 32


def evaluation_samples(bundle: Bundle, text: DataFile | None, windows: int, window: int) -> list[Sample]:
    """The first windows of a file, or else of the held-out text. Each starts with BOS if the tokenizer adds one."""
    if windows < 1 or window < 2:
        raise UsageError("Evaluation needs at least 1 window of at least 2 tokens.")
    tokenizer = Tokenizer(bundle.tokenizer)
    window, start = min(window, bundle.layout.shapes[-1].context), tokenizer.encode("")
    stride = max(1, window - len(start))
    if text is None:
        texts = [list(sample.ids[len(start) :]) for sample in held_out_samples(bundle.config, tokenizer)]
    else:
        texts = [_first_ids(tokenizer, text, windows * window)]
    pieces = [(*start, *ids[first : first + stride]) for ids in texts for first in range(0, len(ids), stride)]
    if text and not (pieces and len(pieces[0]) > 1):
        raise UsageError(f"{text.path} is too short to score. Give at least a few sentences.")
    return [Sample(ids) for ids in pieces if len(ids) > 1][:windows]


def _first_ids(tokenizer: Tokenizer, text: DataFile, wanted: int) -> list[int]:
    """The documents end to end, without their BOS."""
    start, ids = tokenizer.encode(""), list[int]()
    for document in text:
        cut = document[: wanted * _CHARACTERS_PER_TOKEN] if isinstance(document, str) else document
        encoded = encode_document(tokenizer, cut)
        ids += encoded[len(start) :] if encoded[: len(start)] == start else encoded
        if len(ids) >= wanted:
            break
    return ids


@torch.no_grad()
def score(subject: Subject, samples: Sequence[Sample], progress: Progress) -> Quality:
    reference, adapter = TransformedModel(subject.reference, {}), subject.adapter_on(subject.engine)

    def windows(model: Model) -> Iterator[tuple[Sequence[int], torch.Tensor, torch.Tensor]]:
        advance = progress.stage(f"Scoring {subject.engine} against float", len(samples))
        for first in range(0, len(samples), _WINDOWS_AT_ONCE):
            batch = samples[first : first + _WINDOWS_AT_ONCE]
            (last_layer,) = deque(float_layers(reference, batch), maxlen=1)
            for sample, hidden in zip(batch, last_layer, strict=True):
                logits = torch.from_numpy(model.logits(sample.ids, adapter))
                yield sample.ids, float_head(reference, hidden), logits
                advance()

    with subject.load(subject.engine) as model:
        return compare(windows(model))
