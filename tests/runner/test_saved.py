import shutil

import pytest

from qnn_llama import ContextOverflow, UsageError
from qnn_llama.runner.session import saved
from support import tiny
from support.checkpoints import edit_json
from support.spy import UPDATERS, assert_exact, spied


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my chat.session"


@pytest.fixture
def session(checkpoint, path):
    session = spied(checkpoint).session(system="Sé brève.")
    session.chat("abc" * 10, max_new_tokens=30)
    session.save(path)
    return session


@pytest.mark.parametrize("updater", UPDATERS)
def test_a_restored_session_goes_on_with_no_prefill(checkpoint, reference, session, path, updater):
    model = spied(checkpoint, updater, context=200, prefill=8)
    restored = model.session()
    restored.restore(path)
    assert (restored.tokens, restored.messages) == (session.tokens, session.messages)
    assert_exact(restored, reference)
    assert [step.tokens for step in model.engine.steps] == [(5,)]
    assert restored.chat("d", max_new_tokens=5).tokens == session.chat("d", max_new_tokens=5).tokens


def test_an_empty_session_replaces_an_earlier_file(checkpoint, reference, session, path):
    spied(checkpoint).session().save(path)
    session.restore(path)
    assert (session.tokens, session.messages) == ([], [])
    assert_exact(session, reference)


def test_another_model_takes_the_conversation_and_none_of_the_cache(session, path, tmp_path):
    other = tiny.tiny_model(seed=1)
    restored = spied(tiny.save_checkpoint(tmp_path / "other", other)).session()
    restored.restore(path)
    assert (restored.messages, restored.tokens) == (session.messages, [])
    restored.chat("d", max_new_tokens=2)
    assert_exact(restored, other)


def test_a_file_longer_than_the_context_is_refused(checkpoint, session, path):
    with pytest.raises(ContextOverflow, match="holds 64"):
        spied(checkpoint, context=64).session().restore(path)


def test_a_newer_file_is_refused(session, path, monkeypatch):
    monkeypatch.setattr(saved, "VERSION", "0")
    with pytest.raises(UsageError, match="version 3"):
        session.restore(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'dropped_tokens\\": 0', b'dropped_tokens\\": 1', 1),
        lambda data: data.replace(b"abcabc", b"abcabd", 1),
    ],
)
def test_a_damaged_file_is_refused_and_the_session_goes_on(reference, session, path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=path.name):
        session.restore(path)
    assert_exact(session, reference)


def test_saving_never_overwrites_another_kind_of_file(session, path):
    path.write_text("notes")
    with pytest.raises(UsageError, match="isn't a saved session"):
        session.save(path)
    assert path.read_text() == "notes"


def test_so_does_one_whose_config_was_edited(checkpoint, session, path, tmp_path):
    edited = shutil.copytree(checkpoint, tmp_path / "edited")
    for theta, tokens in ((10000.0, session.tokens), (500.0, [])):
        edit_json(edited / "config.json", rope_parameters={"rope_type": "default", "rope_theta": theta})
        (restored := spied(edited).session()).restore(path)
        assert (restored.messages, restored.tokens) == (session.messages, tokens)
