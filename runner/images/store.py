"""The images of a conversation. A message names each by a key, and each is encoded once, when first needed."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qnn_llama.errors import UsageError
from qnn_llama.model.images import ImageFormat
from qnn_llama.model.steps import Floats
from qnn_llama.runner.images.tiles import ImageSource, Tile, cut_tiles, read_image
from qnn_llama.text.messages import Message, image_keys, is_image

MAX_IMAGES = 64  # that the model sees at once, or that one call brings


@dataclass
class StoredImage:
    key: str
    grid: str  # the key of its prompt in ImageFormat.prompts
    tiles: list[Tile] = field(default_factory=list)  # those that are still to be encoded
    rows: list[Floats] = field(default_factory=list)  # the embeddings of the others

    def embeddings(self, encode: Callable[[Tile], Floats]) -> Floats:
        while self.tiles:
            self.encode_next(encode)
        return np.concatenate(self.rows)

    def encode_next(self, encode: Callable[[Tile], Floats]) -> None:
        self.rows.append(encode(self.tiles[0]))
        del self.tiles[0]


class ImageStore:
    def __init__(self, format: ImageFormat | None) -> None:
        self._format = format
        self._images: dict[str, StoredImage] = {}

    def attach(self, messages: Any) -> Any:
        """The messages with each image read, and replaced by its key. checked_messages refuses whatever is amiss."""
        if not isinstance(messages, Sequence):
            return messages
        _check_count(sum(is_image(part) and "id" not in part for each in messages for part in _parts(each)))

        def attached(message: Message) -> Message:
            parts = [self._keyed(part) if is_image(part) else part for part in _parts(message)]
            return {**message, "content": parts} if parts else message

        return [attached(message) for message in messages]

    def of(self, messages: Sequence[Message]) -> list[StoredImage]:
        return [self._images[key] for key in image_keys(messages)]

    def add(self, images: Iterable[StoredImage]) -> None:
        self._images |= {image.key: image for image in images}

    def keep_only(self, messages: Sequence[Message]) -> None:
        self._images = {image.key: image for image in self.of(messages)}

    def expand(self, ids: list[int], messages: Sequence[Message]) -> list[int]:
        """The template's ids, with each image's mark replaced as the model's processor does."""
        _check_count(len(image_keys(messages)))
        return self._format.expand(ids, [image.grid for image in self.of(messages)]) if self._format else ids

    def _keyed(self, part: Mapping[str, Any]) -> dict[str, str]:
        if self._format is None:
            raise UsageError("This model reads only text. Leave the images out, or export a model that sees.")
        if part["type"] == "image" and isinstance(key := part.get("id"), str):
            if key not in self._images:
                raise UsageError(
                    "A message names an image that this session doesn't hold. Give the image again."
                )
        else:
            grid, tiles = cut_tiles(read_image(image_source(part)), self._format)
            key = hashlib.sha256(grid.encode() + np.stack(tiles).tobytes()).hexdigest()
            self._images.setdefault(key, StoredImage(key, grid, tiles))
        return {"type": "image", "id": key}


def _check_count(images: int) -> None:
    if images > MAX_IMAGES:
        raise UsageError(f"A conversation can have {MAX_IMAGES} images. Leave out the earlier ones.")


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def image_source(part: Mapping[str, Any]) -> ImageSource:
    if part["type"] == "image":
        return part.get("image")  # type: ignore[return-value]  # read_image refuses other types
    url = part.get("image_url")
    header, _, data = str(url.get("url") if isinstance(url, Mapping) else url).partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise UsageError("An image_url must be data:image/jpeg;base64,... or the like. Nothing is fetched.")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise UsageError(f"An image_url isn't valid base64 ({error}). Encode the file again.") from None
