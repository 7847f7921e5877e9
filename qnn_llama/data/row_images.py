"""The images of a data set's row. Each becomes a content part that a session takes; none is opened here."""

import re
from pathlib import Path
from typing import Any

from qnn_llama.text.messages import is_image

Part = dict[str, Any]
IMAGE_COLUMNS = ("images", "image", "image_path")
_MARK = "<image>"  # where LLaVA's data sets place an image in the text


def image_part(source: Any, folder: Path) -> Part:
    """From a path relative to `folder`, a URL, or an object that holds one. Without any, it is a placeholder."""
    while isinstance(source, dict):
        keys = ("image_url", "image", "url", "path", "value")
        source = next((source[key] for key in keys if source.get(key)), None)
    if not isinstance(source, str):
        return {"type": "image"}
    if re.match(r"data:|https?://", source):
        return {"type": "image_url", "image_url": {"url": source}}
    return {"type": "image", "image": str(folder / source.removeprefix("file://"))}


def images_of(messages: Any) -> list[Part]:
    """Of a document, which may be plain text."""
    contents = [] if isinstance(messages, str) else [message["content"] for message in messages]
    return [part for content in contents if isinstance(content, list) for part in content if is_image(part)]


def with_images(messages: tuple[Part, ...], column: Any, folder: Path) -> tuple[Part, ...]:
    """A column's images go where the messages mark them, or else before the first request."""
    images = [image_part(each, folder) for each in (column if isinstance(column, list) else [column])]
    contents = [_marked_parts(message["content"]) for message in messages]
    places = [(parts, n) for parts in contents for n, part in enumerate(parts) if part == {"type": "image"}]
    if places and len(places) != len(images):
        raise ValueError(
            f"the messages mark {len(places)} images, and the row has {len(images)}. Mark each once"
        )
    for (parts, index), image in zip(places, images, strict=False):
        parts[index] = image
    if not places:
        contents[next((n for n, m in enumerate(messages) if m["role"] == "user"), 0)][:0] = images
    pairs = zip(messages, contents, strict=True)
    return tuple(m | {"content": parts} if any(map(is_image, parts)) else m for m, parts in pairs)


def _marked_parts(content: str | list[Part]) -> list[Part]:
    if isinstance(content, list):
        return list(content)
    pieces = re.split(rf"\n?({_MARK})\n?", content)
    return [{"type": "image"} if text == _MARK else {"type": "text", "text": text} for text in pieces if text]
