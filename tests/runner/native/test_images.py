"""Images in the native runtime, against Python's: Pillow's resizing, the encoder, and sessions."""

import json
import random
import subprocess
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image

import qnn_llama
from qnn_llama.model.images import ImageFormat
from qnn_llama.runner.images.tiles import cut_tiles, patch_rows, read_image
from support.native import need_programs
from support.vision import photo

SCORED = {"max_new_tokens": 3, "logprobs": 0}


@st.composite
def formats(draw):
    side, fit = draw(st.integers(6, 24)), draw(st.sampled_from(["tiles", "stretch", "crop"]))
    edges = st.integers(side, 3 * side) if fit == "crop" else st.just(0) | st.integers(2, 3 * side)
    resample = draw(st.sampled_from(["bilinear", "bicubic", "lanczos"]))
    padding = draw(st.none() | st.just((9, 120, 250)))
    patch, blank_rows = draw(st.sampled_from([1, 3, 6])), draw(st.integers(0, 1))
    return ImageFormat(side, patch, blank_rows, resample, fit, draw(edges), padding, 1, 0, {})


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(formats(), st.integers(1, 150), st.integers(1, 150), st.sampled_from([3, 4]))
@example(ImageFormat(32, 8, 0, "lanczos", "tiles", 128, None, 1, 0, {}), 1500, 2000, 3)
def test_tiles_are_pillows_to_the_byte(native, format, width, height, channels):
    """Noise makes the filters overshoot, and shows any difference in rounding."""
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, channels), np.uint8)
    grid, tiles = cut_tiles(read_image(pixels), format)
    ours, rows = native.call("cut_image", format=asdict(format), shape=pixels.shape, data=pixels.tobytes())
    assert ours == grid
    assert np.array_equal(np.float32(rows), [patch_rows(tile, format).ravel() for tile in tiles])


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((9000, 9000, 3), "80 megapixels"),
        ((2**40, 2**40, 3), "80 megapixels"),
        ((0, 0, 3), "empty"),
        ((2, 401, 3), "as long as"),
        ((100, 13000, 3), "Padded"),
        ((2, 2, 2), "channels"),
    ],
)
def test_a_size_that_no_photo_has_is_refused_before_a_pixel_is_read(native, shape, reason):
    format = ImageFormat(8, 4, 0, "bicubic", "crop", 8, (0, 0, 0), 1, 0, {})
    result = native.send("cut_image", format=asdict(format), shape=shape)
    assert result["error"] == "Usage" and reason in result["message"]


@pytest.mark.parametrize("seed", range(6))
def test_any_history_with_images_is_pythons(both, seeing_export, tmp_path, seed):
    """The first two images have the same ids, so a cache that went by ids alone would mix them up."""
    draw, sizes = random.Random(seed), [(70, 30), (70, 30), (33, 50)]
    photos = [photo(*size, n) for n, size in enumerate(sizes)]
    updater = draw.choice(["smart_mask", "shift_pointer"])
    both.call("load", pack=seeing_export.pack, options={"kv_updater": updater}, script={})
    both.call("open", session=0, options={"overflow": "slide"})
    both.call("save", session=0, path=tmp_path / "chat")
    encoded = 0
    for _ in range(30):
        action = draw.choice(["ask"] * 4 + ["undo", "save", "restore", "resend", "feed", "complete", "reset"])
        options = {"max_new_tokens": 4, "temperature": 1, "seed": seed}
        if action == "ask":
            options["images"] = draw.choices(photos, k=draw.choice([0, 1, 1, 2, 5]))
            result = both.send("generate", session=0, prompt="<image>?", options=options)
            encoded += result["value"]["reply"]["stats"]["encoded_tiles"] if "value" in result else 0
        elif action == "resend":
            both.send(
                "generate", session=0, prompt=both.call("state", session=0)["messages"][:-1], options=options
            )
        elif action == "complete":
            both.send("generate", session=0, prompt=[5, draw.choice([6, 259])], raw=True, options=options)
        elif action == "feed":
            both.send("feed", session=0, ids=[draw.choice([7, 259])])
        else:
            both.send(
                action, session=0, **({"path": tmp_path / "chat"} if action in ("save", "restore") else {})
            )
        both.call("state", session=0)
    assert encoded


@pytest.mark.parametrize(
    ("role", "part", "count", "reason"),
    [
        ("user", {"type": "image", "id": "0" * 64}, 1, "doesn't hold"),
        ("user", {"type": "image_url", "image_url": {"url": "photo.jpg"}}, 1, "as pixels"),
        ("user", {"type": "image_url", "image_url": {"url": "photo.jpg"}, "text": ""}, 1, "as pixels"),
        ("assistant", {}, 1, "a user's also images"),
        ("user", {}, 65, "can have 64 images"),
        ("user", {}, 20, "fewer images"),
    ],
)
def test_wrong_images_are_refused_before_the_npu_runs(native, seeing_export, role, part, count, reason):
    native.call("load", pack=seeing_export.pack, options={}, script={})
    native.call("open", session=0, options={})
    size = {"width": 9, "height": 9, "channels": 3}
    key = native.call("request", name="add_image", session=0, data=photo(9, 9).tobytes(), **size)["id"]
    message = {"role": role, "content": [part or {"type": "image", "id": key}] * count}
    refusal = native.send("request", name="generate", session=0, prompt={"messages": [message]}, options={})
    assert reason in refusal["message"]
    assert native.call("counts")["runs"] == 0


@pytest.fixture(scope="module")
def htp(seeing_export):
    with qnn_llama.load(seeing_export.bundle, "htp") as model:
        yield model


def assert_same(reply, expected, tolerance=1e-5):
    """A tiny model's tokens alone hardly depend on the image."""
    logprobs = [each["logprob"] for each in reply["logprobs"]]
    assert logprobs == pytest.approx([each.logprob for each in expected.logprobs], abs=tolerance)
    assert reply["tokens"] == expected.tokens


def qnn_chat(runtime, *arguments, stdin=""):
    command = [runtime / "bin/qnn-chat", *arguments, "--json", "--logprobs=0", "--max-new-tokens=3"]
    return subprocess.run(command, input=stdin, env={}, capture_output=True, encoding="utf-8")


def test_qnn_chat_reads_photos_as_python_does(runtime, seeing_export, htp, tmp_path):
    colours, exif = photo(70, 45), Image.Exif()
    exif[0x0112] = 6  # on its side
    veiled = colours.copy()
    veiled.putalpha(photo(70, 45, 1).convert("L"))
    photos = {
        "turned.png": (colours, {"exif": exif}),
        "alpha.png": (veiled, {}),
        "grey.png": (colours.convert("L"), {}),
        "16 bits.png": (Image.fromarray(np.asarray(colours.convert("L")).astype(np.uint16) * 257), {}),
        "palette.png": (colours.convert("P"), {"transparency": 0}),
        "a webp named.jpg": (veiled, {"format": "WEBP", "lossless": True}),
        "turned.jpg": (colours, {"exif": exif}),
    }
    for name, (image, options) in photos.items():
        image.save(tmp_path / name, **options)
    lines = "".join(f"/image {tmp_path / name}\nWhat?\n/reset\n" for name in list(photos)[1:])
    first = ["--image", tmp_path / "turned.png", "--chat"]
    done = qnn_chat(runtime, seeing_export.pack, *first, stdin=f"What?\n/reset\n{lines}")
    for name, line in zip(photos, done.stdout.split("\n")[:-1], strict=True):
        expected = htp.session().chat("What?", images=tmp_path / name, **SCORED)
        # JPEG decoders may round differently.
        assert_same(json.loads(line), expected, 0.02 if name == "turned.jpg" else 1e-5)


def test_qnn_chat_keeps_an_image_across_adapters_and_runs(runtime, seeing_export, htp, tmp_path):
    photo(70, 45).save(file := tmp_path / "photo.png")
    kept = ["--session", tmp_path / "chat"]
    qnn_chat(runtime, seeing_export.pack, "What?", "--image", file, *kept)
    reply = json.loads(
        qnn_chat(runtime, seeing_export.pack, "--chat", *kept, stdin="/adapter mine\n/retry").stdout
    )
    assert_same(reply, htp.session(adapter="mine").chat("What?", images=file, **SCORED))
    assert reply["stats"]["encoded_tiles"] == 0


def test_qnn_chat_refuses_what_is_no_usable_photo(runtime, seeing_export, emulator_pack, tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    for name in ("photo.png", "photo.tiff", "cut.png"):
        photo(40, 40).save(tmp_path / name)
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:700])
    for pack, name, reason in [
        ("never opened", "huge.png", "more than 80 megapixels"),
        ("never opened", "photo.tiff", "JPEG, PNG or WebP"),
        ("never opened", "absent.jpg", "absent.jpg can't be read"),
        (seeing_export.pack, "cut.png", "cut.png can't be read"),
        (emulator_pack, "photo.png", "only text"),
    ]:
        done = qnn_chat(runtime, pack, "What?", "--image", tmp_path / name)
        assert done.returncode == 1 and reason in done.stderr


def test_a_c_program_gives_pixels_with_a_stride(runtime, seeing_export, htp, tmp_path):
    need_programs("gcc")
    rows, program = np.random.default_rng(0).integers(0, 256, (30, 75, 4), np.uint8), tmp_path / "image"
    linking = [f"-I{runtime}/include", f"-L{runtime}/lib", "-lqnn_llama", f"-Wl,-rpath,{runtime}/lib"]
    subprocess.run(
        ["gcc", Path(__file__).with_name("image.c"), "-Werror", "-o", program, *linking], check=True
    )
    printed = subprocess.check_output([program, seeing_export.pack], input=rows.tobytes(), env={})
    reply = json.loads(printed.split(b"\nreply: ")[1].split(b"\n")[0])
    assert_same(reply, htp.session().chat("What?", images=rows[:, :70].copy(), **SCORED))


def test_a_cancel_waits_for_one_tile_and_the_next_reply_encodes_the_rest(both, seeing_export):
    both.call("load", pack=seeing_export.pack, options={}, script={})
    for runner in (both.reference, both.native):
        options = {"images": photo(70, 30, 0), "max_new_tokens": 3}
        whole, chat = runner.model.session().chat("?", **options), runner.model.session()
        stream = chat.stream("?", **options)
        chat.cancel()
        cut = list(stream)[-1].reply
        again = chat.chat(chat.messages[:-1], max_new_tokens=3)
        assert (cut.finish_reason, cut.stats.encoded_tiles, cut.stats.prefill_calls) == ("cancelled", 1, 0)
        assert again.tokens == whole.tokens
        assert again.stats.encoded_tiles == whole.stats.encoded_tiles - 1 > 0
