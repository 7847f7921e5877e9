import pytest

from qnn_llama import ContextOverflow
from support.spy import UPDATERS, assert_exact, random_ids, spied


@pytest.fixture(params=UPDATERS)
def model(request, checkpoint):
    return spied(checkpoint, request.param)


def test_a_chat_drops_its_oldest_turns_rarely_and_keeps_the_system_prompt(model, reference):
    session, slides = model.session(system="Be brief.", overflow="slide"), 0
    model.engine.say(model.tokenizer.encode("z"))
    for turn in range(40):
        reply = session.chat(f"{turn:02}", max_new_tokens=4)
        assert (reply.text, reply.finish_reason) == ("zzzz", "length")
        slides += reply.dropped_tokens > 0
        system, *turns = session.messages
        assert system["content"] == "Be brief."
        assert [int(message["content"]) for message in turns[::2]] == list(range(turn + 1))
        window = [system, *turns[2 * session.dropped_tokens // 27 : -1]]
        assert session.tokens == model.tokenizer.encode_chat(window) + reply.tokens[:-1]
    # 27 tokens a turn, and half of the context is freed at a time.
    assert 6 <= slides <= 9
    assert session.dropped_tokens + len(session.tokens) == 19 + 40 * 27 - 3
    assert_exact(session, reference)


def test_a_reply_slides_in_its_middle_and_ends_when_no_turn_is_left(model, reference):
    session = model.session(overflow="slide")
    session.chat("a" * 180, max_new_tokens=1)
    model.engine.say([70])
    reply = session.chat("b")
    assert (reply.finish_reason, len(reply.tokens)) == ("context_full", 256 - 20 + 1)
    assert reply.dropped_tokens > 180
    assert [message["content"] for message in session.messages[2:]] == ["b", reply.text]
    assert session.messages[0]["content"] == "a" * 180
    assert_exact(session, reference)


def slid_chat(model, first=()):
    """Twelve turns, of which the model sees the last few."""
    session = model.session(overflow="slide")
    session.messages = list(first)
    model.engine.say(model.tokenizer.encode("z"))
    for turn in range(12):
        session.chat(f"{turn:02}", max_new_tokens=4)
    assert "00" not in seen(model, session)
    return session


def seen(model, session):
    return model.tokenizer.decode(session.tokens)


def test_a_saved_file_has_every_turn_and_goes_on_in_the_same_window(model, tmp_path):
    session, restored = slid_chat(model), model.session(overflow="slide")
    session.save(tmp_path / "chat")
    restored.restore(tmp_path / "chat")
    assert len(restored.messages) == 24
    assert (restored.messages, restored.dropped_tokens) == (session.messages, session.dropped_tokens)
    ours, theirs = (each.chat("12", max_new_tokens=4) for each in (restored, session))
    assert ours.stats.prefill_tokens == theirs.stats.prefill_tokens < 27
    assert restored.tokens == session.tokens


def test_the_transcript_given_back_keeps_the_window_and_its_cache(model):
    session = slid_chat(model)
    reply = session.chat([*session.messages, {"role": "user", "content": "12"}], max_new_tokens=4)
    assert (reply.dropped_tokens, len(session.messages)) == (0, 26)
    assert reply.stats.prefill_tokens < 27


def test_undo_goes_back_beyond_the_window(model, reference):
    session = slid_chat(model)
    assert [session.undo() for _ in range(10)] == [f"{turn:02}" for turn in range(11, 1, -1)]
    session.chat("again", max_new_tokens=1)
    assert "01" in seen(model, session)
    assert_exact(session, reference)


def test_a_developers_message_stays_as_the_systems_does(model):
    assert "Be brief." in seen(model, slid_chat(model, [{"role": "developer", "content": "Be brief."}]))


def test_the_limit_on_text_counts_only_the_window(model, monkeypatch):
    monkeypatch.setattr("qnn_llama.text.messages.MAX_TEXT_BYTES", 64)
    session = slid_chat(model)
    assert sum(len(message["content"]) for message in session.messages) > 64
    assert session.chat(session.messages[:-1], max_new_tokens=1).tokens


def test_a_message_that_can_never_fit_drops_nothing(model):
    session = model.session(overflow="slide")
    session.chat("a", max_new_tokens=1)
    before = session.tokens, session.messages, 0
    with pytest.raises(ContextOverflow, match=r"269 tokens.* 256"):
        session.chat("b" * 250)
    with pytest.raises(ContextOverflow):
        session.feed(random_ids(253))
    assert (session.tokens, session.messages, session.dropped_tokens) == before


def test_fed_ids_slide_behind_the_sink(model, reference):
    session, ids = model.session(overflow="slide"), random_ids(600)
    for end in range(30, 601, 30):
        session.feed(ids[end - 30 : end])
        assert session.tokens == ids[:4] + ids[4 + session.dropped_tokens : end]
    assert len(session.tokens) >= 192
    assert_exact(session, reference)


def test_a_completion_slides_up_to_its_limit(model, reference):
    session, prompt = model.session(overflow="slide"), random_ids(250)
    model.engine.say([70])
    reply = session.complete(prompt, max_new_tokens=100)
    assert (reply.finish_reason, len(reply.tokens)) == ("length", 100)
    assert session.tokens == prompt[:4] + (prompt + reply.tokens)[4 + reply.dropped_tokens : -1]
    assert_exact(session, reference)
