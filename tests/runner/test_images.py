"""Conversations about images, against transformers."""

import base64
import io
import random

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama import ContextOverflow, UsageError
from support.spy import UPDATERS
from support.vision import asking, photo, reference_inputs, save_seeing_model

CAT, DOG, TALL = photo(70, 30, 1), photo(70, 30, 2), photo(30, 50, 3)
SHORT = {"max_new_tokens": 3}


@pytest.fixture(scope="module", params=["smolvlm", "llava"])
def seeing(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return folder, *save_seeing_model(folder, request.param)


@pytest.fixture(scope="module")
def model(seeing):
    with qnn_llama.load(seeing[0], "float", context=(64, 256), prefill=20) as model:
        yield model


def assert_as_transformers(seeing, session, images):
    """The session's next logits are those of transformers after the same ids, whose images are `images`."""
    _, reference, processor = seeing
    pixels = reference_inputs(processor, asking("", len(images)), images)["pixel_values"] if images else None
    with torch.no_grad():
        expected = reference(input_ids=torch.tensor([[*session.tokens, 5]]), pixel_values=pixels).logits[
            0, -1
        ]
    np.testing.assert_allclose(session.feed([5]), expected, atol=1e-4)


@pytest.mark.parametrize(("updater", "prefill"), [*zip(UPDATERS, (3, 20), strict=True), (UPDATERS[0], 127)])
def test_ids_and_logits_are_those_of_transformers(seeing, updater, prefill):
    with qnn_llama.load(seeing[0], "float", updater, context=128, prefill=prefill) as model:
        session = model.session()
        session.chat("Which?", images=[CAT, TALL], max_new_tokens=1)
        assert (
            session.tokens
            == reference_inputs(seeing[2], asking("Which?", 2), [CAT, TALL])["input_ids"][0].tolist()
        )
        assert_as_transformers(seeing, session, [CAT, TALL])


def test_an_image_is_encoded_once(model):
    session, file = model.session(), io.BytesIO()
    first = session.chat("What is it?", images=CAT, **SHORT)
    assert first.stats.encoded_tiles in (1, 3)
    later = session.chat("Sure?", **SHORT).stats
    assert (later.encoded_tiles, later.prefill_tokens < 40) == (0, True)
    CAT.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    again = session.chat([{"role": "user", "content": parts}], **SHORT)
    assert (again.tokens, again.stats.encoded_tiles, again.stats.prefill_tokens) == (first.tokens, 0, 1)


@pytest.mark.parametrize("seed", range(3))
def test_any_history_leaves_the_cache_of_a_fresh_prefill(seeing, model, seed, tmp_path):
    """Images of one size have the same ids, so a cache that went by ids alone would mix them up."""
    draw, session, turns = random.Random(seed), model.session(overflow="slide"), []
    for _ in range(12):
        action = draw.choice(["ask", "ask", "ask", "undo", "restore", "resend"]) if turns else "ask"
        if action == "undo":
            assert session.undo() == "Hm?"
            turns.pop()
        elif action == "restore":
            session.save(tmp_path / "chat")
            (session := model.session(overflow="slide")).restore(tmp_path / "chat")
        elif action == "resend":
            assert session.chat(session.messages[:-1], **SHORT).stats.encoded_tiles == 0
        else:
            turns.append(draw.choice([[], [CAT], [DOG], [DOG, CAT]]))
            session.chat("Hm?", images=turns[-1], logit_bias={259: -100}, **SHORT)
        window = turns[session._state.dropped_turns :]
        assert_as_transformers(seeing, session, [image for turn in window for image in turn])


def test_what_a_user_types_is_never_an_image(model):
    session = model.session()
    session.chat("<image>", **SHORT)
    assert 259 not in session.tokens
    assert "<image>" in model.tokenizer.decode(session.tokens)
    with pytest.raises(UsageError, match="stands for an image"):
        session.complete("<image>")


@pytest.mark.parametrize(
    ("part", "role", "message"),
    [
        ({"type": "image_url", "image_url": {"url": "photo.jpg"}}, "user", "Nothing is fetched"),
        ({"type": "image_url", "image_url": "data:image/png;base64,A"}, "user", "valid base64"),
        ({"type": "image", "id": "0" * 64}, "user", "doesn't hold"),
        ({"type": "image"}, "user", "must be a path"),
        ({"type": "image", "image": CAT}, "assistant", "a user's also images"),
        ({"type": "input_audio"}, "user", "only text parts"),
    ],
)
def test_a_wrong_part_is_refused_and_nothing_changes(model, part, role, message):
    session = model.session()
    session.chat("Hi", images=[CAT], **SHORT)
    before = session.messages, session.tokens
    with pytest.raises(UsageError, match=message):
        session.chat([{"role": role, "content": [part]}])
    assert (session.messages, session.tokens) == before


def test_too_many_images_are_refused_before_any_is_encoded(model, monkeypatch):
    monkeypatch.setattr(model.engine, "encode_tile", None)
    with pytest.raises(ContextOverflow, match="fewer images"):
        model.session().chat("Hi", images=[CAT] * 20)
    with pytest.raises(UsageError, match="can have 64 images"):
        model.session().chat("Hi", images=[CAT] * 65)


def test_a_text_model_refuses_images(checkpoint):
    with (
        qnn_llama.load(checkpoint, "float", context=64) as model,
        pytest.raises(UsageError, match="only text"),
    ):
        model.session().chat("Hi", images=[CAT])
