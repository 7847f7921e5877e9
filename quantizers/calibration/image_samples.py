"""Calibration samples that have images in them: the user's conversations, and built-in ones about synthetic images."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from qnn_llama.data.sequences import TEMPLATE_DATE
from qnn_llama.model.images import ImageFormat
from qnn_llama.quantizers.calibration.synthetic_images import synthetic_images
from qnn_llama.runner.images.tiles import Tile, cut_tiles
from qnn_llama.text.tokenizer import Message, Tokenizer

_EXCHANGES = (
    ("Describe this image.", "The image shows a cloudy pattern in muted colours, with no clear subject."),
    ("What can you see here?", "There are many overlapping circles and rectangles on a blurred background."),
    ("How many shapes are there?", "There are about eight shapes, each with a thin black outline."),
    ("What colour is the background? Answer briefly.", "Dark blue."),
    ("What does the text say?", "It is a page of unrelated words and numbers, such as Invoice and 42.50."),
    ("Is there a person in the photo?", "No, the image is completely black."),
)


@dataclass(frozen=True)
class ImageSample:
    ids: tuple[int, ...]  # with the image token once for each row of each tile
    tiles: tuple[Tile, ...]


def built_in_image_samples(tokenizer: Tokenizer, format: ImageFormat) -> list[ImageSample]:
    def conversation(question: str, answer: str) -> list[Message]:
        asked = [{"type": "image"}, {"type": "text", "text": question}]
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]

    pairs = zip(_EXCHANGES, synthetic_images(format.side), strict=True)
    return [image_sample(tokenizer, format, conversation(*exchange), [image]) for exchange, image in pairs]


def image_sample(
    tokenizer: Tokenizer, format: ImageFormat, messages: Sequence[Message], images: Sequence[Image.Image]
) -> ImageSample:
    """Of each image only the tile of the whole is kept: the others would take far longer, and show little more."""
    marked = tokenizer.encode_chat(messages, messages[-1]["role"] != "assistant", now=TEMPLATE_DATE)
    ids = tuple(format.expand(marked, ["0x0"] * len(images)))
    return ImageSample(ids, tuple(cut_tiles(image, format)[1][-1] for image in images))
