"""Reading photos and cutting them into tiles, against transformers' processors."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from qnn_llama import UsageError
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.runner.images.tiles import cut_tiles, read_image
from support.vision import asking, photo, reference_inputs, save_seeing_model

PROCESSORS = {
    "tiles": ("smolvlm", {}),
    "uneven tiles": ("smolvlm", {"size": {"longest_edge": 75}}),
    "one tile": ("smolvlm", {"size": {"longest_edge": 32}}),
    "no splitting": ("smolvlm", {"do_image_splitting": False}),
    "crop": ("llava", {"size": {"shortest_edge": 37}}),
    "pad": ("llava", {"do_pad": True, "resample": 2}),
    "stretch": ("llava_siglip", {}),
}


@pytest.fixture(scope="module", params=PROCESSORS)
def preparing(request, tmp_path_factory):
    (kind, options), folder = PROCESSORS[request.param], tmp_path_factory.mktemp("seeing")
    _, processor = save_seeing_model(folder, kind, **options)
    return processor, open_checkpoint(folder).config.encoder.format


@settings(max_examples=25)
@given(width=st.integers(4, 300), height=st.integers(4, 300))
def test_tiles_and_prompt_are_the_processors(preparing, width, height):
    (processor, format), image = preparing, photo(width, height)
    expected, (grid, tiles) = reference_inputs(processor, asking("Hi"), [image]), cut_tiles(image, format)
    pixels, theirs = (
        expected["pixel_values"].reshape(-1, 3, 32, 32).permute(0, 2, 3, 1),
        processor.image_processor,
    )
    assert np.array_equal(np.rint((pixels.numpy() * theirs.image_std + theirs.image_mean) * 255), tiles)
    prompt = [
        each
        for token in format.prompts[grid]
        for each in [token] * (format.tile_tokens if token == 259 else 1)
    ]
    assert expected["input_ids"][0, 6 : -len("Hi_\n_assistant\n")].tolist() == prompt


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(orientation, turns):
    upright, exif = photo(40, 24), Image.Exif()
    exif[0x0112] = orientation
    on_its_side = Image.fromarray(np.rot90(upright, turns))
    ours = read_image(saved(on_its_side, "JPEG", exif=exif, quality=100, subsampling=0))
    assert np.abs(np.asarray(ours, int) - upright).max() <= 4


def test_every_kind_of_png_gives_the_same_pixels(tmp_path):
    grey = photo(9, 7).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    (tmp_path / "no suffix").write_bytes(saved(grey))
    kinds = [saved(grey.convert(mode)) for mode in ("LA", "P", "RGB", "RGBA")]
    for source in (*kinds, saved(deep), tmp_path / "no suffix", np.asarray(grey), grey):
        assert np.array_equal(read_image(source), grey.convert("RGB"))


def test_what_is_transparent_is_white():
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (255, 0, 0, 128))
    assert np.asarray(read_image(saved(image))).tolist() == [[[255, 255, 255], [255, 127, 127]]]


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = saved(photo(4, 4))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (claiming(9000, 9000), "more than 80 megapixels"),
        (claiming(60_000, 60_000), "more than 80 megapixels"),
        (claiming(4000, 2), "as long as"),
        (saved(photo(40, 40), "JPEG")[:700], "can't be read"),
        (saved(photo(4, 4), "TIFF"), "JPEG, PNG or WebP"),
        (b"", "JPEG, PNG or WebP"),
        ("no such photo.jpg", "no such photo.jpg can't be read"),
        (7, "must be a path"),
    ],
    ids=range(8),
)
def test_what_is_no_usable_photo_is_refused(source, message):
    with pytest.raises(UsageError, match=message):
        read_image(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full((9, 9), 0.5), r"^An image can't be float64"),
        (np.zeros((3, 9, 9), np.uint8), r"^An image can't be uint8 \(3, 9, 9\)"),
        (np.zeros((1, 999), np.uint8), r"^The image is empty, or .* Crop it\.$"),
        ("data:image/png;base64,AAAA", r"^An image can't be a URL"),
    ],
)
def test_what_isnt_a_picture_gets_one_clear_message(source, message):
    with pytest.raises(UsageError, match=message):
        read_image(source)
