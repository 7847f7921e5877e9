"""One fixed sequence of everything that can happen to a session, on Qualcomm's emulator."""

import numpy as np
import pytest

import qnn_llama
from qnn_llama import ContextOverflow, EngineError
from qnn_llama.runner.session.model import HostModel
from support.spy import UPDATERS, Spy, random_ids

pytestmark = pytest.mark.htp


@pytest.fixture(scope="module")
def emulated(bundle):
    with qnn_llama.load(bundle, engine="htp") as model:
        yield model


def divergence(logits, expected):
    ours, theirs = (row - np.logaddexp.reduce(row.astype(np.float64)) for row in (logits, expected))
    return np.exp(theirs) @ (theirs - ours)


@pytest.mark.parametrize("updater", UPDATERS)
def test_a_session_equals_a_fresh_prefill_throughout(bundle, emulated, updater, tmp_path):
    model = HostModel(Spy(emulated.engine), emulated.tokenizer.spec, updater)
    session = model.session("Be brief.", overflow="slide")

    def check():
        logits = session.feed([5])
        with emulated.session() as fresh:
            assert divergence(logits, fresh.feed(session.tokens)) < 1e-4

    model.engine.say([token % 4 + 64 for token in random_ids(40)])  # few letters, so that drafts branch
    session.chat("abcd", max_new_tokens=40)
    assert {step.shape.context for step in model.engine.steps} == {64, 256}
    assert any(step.moves for step in model.engine.steps)
    model.engine.say([])
    check()

    for piece in session.stream("Go on"):
        session.cancel()
        reply = piece.reply
    assert reply.finish_reason == "cancelled"
    check()

    session.undo()
    with pytest.raises(ContextOverflow):
        session.chat("a" * 256)
    model.engine.fail(EngineError("broke"), after=1)
    with pytest.raises(EngineError):
        session.chat("b" * 50)
    check()

    assert session.chat("c" * 170, max_new_tokens=3).dropped_tokens
    session.save(tmp_path / "session")
    session.reset()
    session.feed([1, 2, 3])
    session.restore(tmp_path / "session")
    check()

    with qnn_llama.load(bundle, engine="sim") as simulated:
        other = simulated.session()
        other.restore(tmp_path / "session")
        assert divergence(other.feed([5, 6]), session.feed([6])) < 0.002
