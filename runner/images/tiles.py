"""Reads an image, and cuts it into the tiles that an image encoder takes, as transformers' processors do."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from qnn_llama.errors import UsageError
from qnn_llama.files import user_path
from qnn_llama.model.images import ImageFormat
from qnn_llama.model.steps import Floats

MAX_PIXELS, MAX_ASPECT = 80_000_000, 200
ImageSource = str | Path | bytes | Image.Image | NDArray[np.uint8]  # a file, its contents, or pixels
Tile = NDArray[np.uint8]  # [side, side, 3]
_FORMATS = ("JPEG", "PNG", "WEBP")


def read_image(source: ImageSource) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    name = f"{source!s:.200}" if isinstance(source, str | Path) else "The image"
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:")):
        raise UsageError(
            "An image can't be a URL, since nothing is fetched. Give a file's path, or its bytes."
        )
    # Pillow would take floats from 0 to 1 as bytes, and so as black.
    if isinstance(source, np.ndarray) and (
        source.dtype != np.uint8 or source.shape[2:] not in ((), (3,), (4,))
    ):
        raise UsageError(
            f"An image can't be {source.dtype} {source.shape}. Give uint8, as [height, width, 3]."
        )
    try:
        if isinstance(source, Image.Image | np.ndarray):
            return _upright_rgb(Image.fromarray(source) if isinstance(source, np.ndarray) else source, name)
        if not isinstance(source, str | Path | bytes):
            raise UsageError("An image must be a path, a file's bytes, a Pillow image or an array of bytes.")
        with Image.open(
            io.BytesIO(source) if isinstance(source, bytes) else user_path(source), formats=_FORMATS
        ) as file:
            return _upright_rgb(file, name)
    except UsageError:  # it is a ValueError, and already says all
        raise
    except Image.DecompressionBombError:
        raise UsageError(_too_large(name)) from None
    except Image.UnidentifiedImageError:
        raise UsageError(
            f"{name} isn't a JPEG, PNG or WebP image. Convert it to one, as a HEIC photo needs."
        ) from None
    except (OSError, ValueError, TypeError, SyntaxError) as error:  # Pillow raises the last for a damaged PNG
        raise UsageError(f"{name} can't be read: {error}. Check the file, or save it again.") from error


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:  # known from the header, before anything is decoded
        raise UsageError(_too_large(name))
    if not 0 < max(image.size) <= MAX_ASPECT * min(image.size):
        raise UsageError(f"{name} is empty, or over {MAX_ASPECT} times as long as it is wide. Crop it.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to 255, not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _too_large(name: str) -> str:
    return f"{name} has more than {MAX_PIXELS // 1_000_000} megapixels. Scale it down first."


def cut_tiles(image: Image.Image, format: ImageFormat) -> tuple[str, list[Tile]]:
    """The key of the image's prompt in `format.prompts`, and its tiles in that prompt's order."""
    side, resample = format.side, Image.Resampling[format.resample.upper()]
    if format.padding:
        if max(image.size) ** 2 > 2 * MAX_PIXELS:
            raise UsageError(_too_large("Padded to a square, the image"))
        square = Image.new("RGB", (max(image.size),) * 2, format.padding)
        square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
        image = square
    if format.fit == "crop":
        width, height = (int(format.edge * length / min(image.size)) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        pixels = np.asarray(image.resize((width, height), resample))
        return "0x0", [pixels[top : top + side, left : left + side]]
    if format.edge:
        image = image.resize(_with_longer_side(image, format.edge, multiple=2), resample)
    if format.fit == "stretch" or format.edge <= side:
        return "0x0", [np.asarray(image.resize((side, side), resample))]
    edge = math.ceil(format.edge / side) * side
    image = image.resize(_with_longer_side(image, edge, multiple=side), resample)
    pixels, rows, columns = np.asarray(image), image.height // side, image.width // side
    tiles = [tile for band in np.split(pixels, rows) for tile in np.split(band, columns, axis=1)]
    return f"{rows}x{columns}", [*tiles, np.asarray(image.resize((side, side), resample))]


def _with_longer_side(image: Image.Image, longer: int, multiple: int) -> tuple[int, int]:
    """(width, height). The shorter side is truncated and then rounded up, in transformers' order of operations."""
    aspect, wide = image.width / image.height, image.width >= image.height
    shorter = max(1, math.ceil(int(longer / aspect if wide else longer * aspect) / multiple) * multiple)
    return (longer, shorter) if wide else (shorter, longer)


def patch_rows(tile: NDArray[Any], format: ImageFormat) -> Floats:
    """The encoder's input [1, 1, rows, 3 * patch**2]: bytes as -1 to 1, and a patch's in the order y, x, colour."""
    count, patch = format.side // format.patch, format.patch
    squares = tile[: count * patch, : count * patch].reshape(count, patch, count, patch * 3).swapaxes(1, 2)
    rows = squares.reshape(count * count, -1).astype(np.float32) / np.float32(127.5) - 1
    return np.pad(rows, ((format.blank_rows, 0), (0, 0)))[None, None]
