"""The text that calibration runs: the built-in general text, and some of the user's own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from qnn_llama.data import passages
from qnn_llama.data.documents import DataFile, sample_documents
from qnn_llama.data.records import Document, without_tools
from qnn_llama.data.row_images import images_of
from qnn_llama.data.row_messages import Conversation
from qnn_llama.data.sequences import PASSAGE_TOKENS, encode_document, shuffled_passages
from qnn_llama.errors import UsageError
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.images import ImageFormat
from qnn_llama.quantizers.calibration.image_samples import ImageSample, image_sample
from qnn_llama.runner.embedding.framing import Framed, Framer
from qnn_llama.runner.images.store import image_source
from qnn_llama.runner.images.tiles import read_image
from qnn_llama.text.messages import is_image
from qnn_llama.text.spec import TokenizerSpec
from qnn_llama.text.tokenizer import Tokenizer

Passages = list[tuple[int, ...]]
Passage = TypeVar("Passage")

# The user's text is added to the general text and never replaces it: weights that are fitted to a narrow
# task alone are much worse at everything else. docs/figures.md has the measurements behind this share.
OWN_SHARE = 0.25
_LEAST_OWN_TOKENS = 4096  # where only ranges are calibrated, more of the user's text does no harm
_MOST_IMAGES, _TOKENS_AFTER_IMAGES = 16, 256
_HELD_OUT_TOKENS = 2048
_HELD_OUT_SHARE = 0.1  # of the user's rows, at most


@dataclass(frozen=True)
class OwnData:
    """A sample of the --calib files, in random order."""

    documents: list[Document]
    notes: list[str]

    @classmethod
    def read(cls, paths: Sequence[Path]) -> "OwnData":
        files = [DataFile(path, images=True) for path in paths]
        return cls(sample_documents(files), [note for file in files for note in file.notes])

    def split(self, config: ModelConfig, tokenizer: Tokenizer, tokens: int) -> tuple[Passages, Passages]:
        """Up to `tokens` tokens to calibrate on, and other rows to measure quality on.

        A model that sees gets its rows with images from `image_samples`. Any other gets their text here.
        """
        used, held = self.held_apart(config, tokenizer)
        return (
            shuffled_passages(config, tokenizer, used, tokens),
            shuffled_passages(config, tokenizer, held, _HELD_OUT_TOKENS),
        )

    def held_apart(self, config: ModelConfig, tokenizer: Tokenizer) -> tuple[list[Document], list[Document]]:
        documents = [each for each in self.documents if not (config.encoder and images_of(each))]
        copies = Counter(map(repr, documents))
        held: list[Document] = []
        used: list[Document] = []
        held_tokens, limit = 0, round(len(documents) * _HELD_OUT_SHARE)
        for document in documents:
            # Calibration would see a row that has a duplicate anyway.
            if held_tokens < _HELD_OUT_TOKENS and len(held) < limit and copies[repr(document)] == 1:
                held_tokens += len(encode_document(tokenizer, document))
                held.append(document)
            else:
                used.append(document)
        return used, held

    def image_samples(self, config: ModelConfig, tokenizer: Tokenizer) -> tuple[list[ImageSample], list[str]]:
        """The rows with images that calibration takes, and a note on the others."""
        rows = [each for each in self.documents if not isinstance(each, str) and images_of(each)]
        if not (rows and config.encoder):
            return [], ["The images in --calib aren't used, because this model reads only text."] * bool(rows)
        chosen, room = [], _MOST_IMAGES
        for row in rows:
            if len(parts := images_of(row)) <= room:
                room -= len(parts)
                chosen.append(_row_sample(config.encoder.format, tokenizer, row))
        note = (
            f"Calibration takes {_MOST_IMAGES - room} of your images, with their rows ({_MOST_IMAGES} at most). "
            "Quality on images isn't measured here: use `qnn-llama eval --task`."
        )
        return chosen, [note]


def _row_sample(format: ImageFormat, tokenizer: Tokenizer, row: Conversation) -> ImageSample:
    if {"type": "image"} in images_of(row):
        raise UsageError(
            "A row of --calib marks an image, but names no file. Give paths in an `images` column."
        )
    images = [read_image(image_source(part)) for part in images_of(row)]

    def marked(content: Any) -> Any:
        if isinstance(content, str):
            return content
        return [{"type": "image"} if is_image(part) else part for part in content]

    messages = [message | {"content": marked(message["content"])} for message in without_tools(row)[0]]
    whole = image_sample(tokenizer, format, messages, images)
    after_images = len(whole.ids) - whole.ids[::-1].index(format.token)
    return replace(whole, ids=whole.ids[: after_images + _TOKENS_AFTER_IMAGES])


def pooled_texts(
    config: ModelConfig, spec: TokenizerSpec, documents: Sequence[Document], tokens: int
) -> list[Framed]:
    """Whole texts for a model that pools. Half of a reranker's pairs match."""
    assert config.pooling
    framer = Framer(config.pooling, spec, min(config.pooling.max_tokens, PASSAGE_TOKENS))
    every = passages.framed(config.pooling, framer, passages.passages(documents, framer.max_tokens), 2)
    return passages.up_to(tokens, (text for text in every if len(text.ids) > 1))


def own_tokens(budget: int) -> int:
    """How many of the user's tokens go on top of the algorithms' `budget`."""
    return max(_LEAST_OWN_TOKENS, int(budget * OWN_SHARE))


def interleaved(*groups: Sequence[Passage]) -> list[Passage]:
    """Each group spread evenly, because some algorithms look at only the first few passages."""
    placed = (((n + 0.5) / len(group), passage) for group in groups for n, passage in enumerate(group))
    return [passage for _, passage in sorted(placed, key=lambda pair: pair[0])]
