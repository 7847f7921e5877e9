"""Images to calibrate on when the user gives none, drawn from a seed. They only have to stretch the ranges."""

import numpy as np
from PIL import Image, ImageDraw

_WORDS = "Total 42.50 Invoice No. 7 OPEN Main Street 19:30 Exit the quick brown fox jumps over a lazy dog"


def synthetic_images(side: int) -> list[Image.Image]:
    """Textures, shapes on a texture and on a flat colour, a page of text, and plain black."""
    random = np.random.default_rng(0)
    flat = (Image.new("RGB", (side, side), colour) for colour in ("navy", "white", "black"))
    return [
        _texture(side, 1.0, random),
        _with_shapes(_texture(side, 1.4, random), 60, random),
        _with_shapes(_texture(side, 2.0, random), 8, random),
        _with_shapes(next(flat), 12, random),
        _with_text(next(flat), random),
        next(flat),
    ]


def _texture(side: int, slope: float, random: np.random.Generator) -> Image.Image:
    """Noise whose amplitude falls with its frequency, as that of photos does, mostly in brightness."""
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side))).clip(1 / side)
    noise = np.fft.ifft2(np.fft.fft2(random.normal(size=(4, side, side))) / frequency**slope).real
    colours = noise[0] + 0.5 * noise[1:]
    levels = (colours - colours.mean()) / colours.std() * 64 + 120
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def _with_shapes(image: Image.Image, count: int, random: np.random.Generator) -> Image.Image:
    draw = ImageDraw.Draw(image, "RGBA")
    for number in range(count):
        corner, size = random.uniform(-0.1, 0.9, 2) * image.width, random.uniform(0.02, 0.4, 2) * image.width
        colour = (*random.integers(0, 256, 3).tolist(), int(random.integers(160, 256)))
        (draw.ellipse if number % 2 else draw.rectangle)([*corner, *(corner + size)], colour, "black")
    return image


def _with_text(image: Image.Image, random: np.random.Generator) -> Image.Image:
    draw, top = ImageDraw.Draw(image), 0.0
    while top < image.height:
        size = max(6.0, image.height / random.uniform(8, 40))
        draw.text((size, top), " ".join(random.permutation(_WORDS.split())), "black", font_size=size)
        top += 1.4 * size
    return image
