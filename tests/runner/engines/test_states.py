"""What a session can go back to, when layers keep a state or only a window."""

import numpy as np
import pytest

from qnn_llama import EngineError
from qnn_llama.model.ports import State
from qnn_llama.model.steps import Step, StepShape
from qnn_llama.runner.engines.policies import SmartMask
from qnn_llama.runner.engines.states import MAX_SNAPSHOTS, States
from support import tiny
from support.families import FAMILIES
from support.spy import assert_exact, random_ids, spied


def opened(name, folder):
    reference = FAMILIES[name]()
    return spied(tiny.save_checkpoint(folder, reference)), reference


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5"])
def test_an_undo_goes_on_from_the_snapshot_of_that_turn(name, tmp_path):
    model, reference = opened(name, tmp_path)
    session = model.session()
    session.chat("a" * 40, max_new_tokens=5)
    held = len(session.tokens)
    session.chat("b" * 10, max_new_tokens=5)
    session.undo()
    stats = session.chat("c" * 10, max_new_tokens=5).stats
    assert stats.prefill_tokens <= stats.prompt_tokens - held + 32  # at most one chunk is done again
    assert_exact(session, reference)


def test_a_window_takes_a_short_rewind_and_prefills_again_after_a_long_one(tmp_path):
    model, reference = opened("gemma3", tmp_path)
    assert [cache.slots for cache in model.engine.plan.caches] == [32, 32, None, None]
    session, ids = model.session(), random_ids(100)
    # The ring holds positions 68 to 99, and a window of 8 needs the 7 before a token.
    for kept, prefilled in ((75, 1), (74, 75)):
        session.complete(ids, max_new_tokens=1)
        assert session.complete([*ids[:kept], 287], max_new_tokens=1).stats.prefill_tokens == prefilled
        assert_exact(session, reference)
        session = model.session()


def test_a_step_from_a_length_that_is_lost_is_refused(tmp_path):
    cache = opened("lfm2", tmp_path)[0].engine.open_cache()
    cache.run(Step(StepShape(16, 64), SmartMask().view(0, 64), (1,) * 10))
    with pytest.raises(EngineError, match="again from 0"):
        cache.run(Step(StepShape(1, 64), SmartMask().view(5, 64), (1,)))
    with pytest.raises(EngineError, match="drafts"):
        cache.run(Step(StepShape(16, 64), SmartMask().view(10, 64), (1, 2), parents=(-1, -1)))


def test_snapshots_are_few_and_denser_towards_the_end():
    states = States([State("s", 0, (1, 1, 1, 1), "replace")], {})
    for length in range(0, 4000, 100):
        states.advance(length, 100, {"s": np.full((1, 1, 1, 1), length + 100, np.float32)})
    kept = sorted({states.resumable(length) for length in range(4000)})
    assert len(kept) == 1 + MAX_SNAPSHOTS
    assert kept[-2:] == [3800, 3900]
    assert all(states.at(length)["s"].item() == length for length in kept)
    assert all(4000 - states.resumable(length) <= 3 * (4000 - length) + 100 for length in range(4000))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_state_that_isnt_finite_is_an_error(dtype, value, tmp_path, monkeypatch):
    """Quantized logits are always finite, so they wouldn't show it."""
    model, reference = opened("qwen3.5", tmp_path)
    session, backend = model.session(), model.engine.backend
    session.feed(random_ids(5))
    run = backend.run

    def spoiled(call, feed):
        outputs = dict(run(call, feed))
        for port in (port for port in outputs if str(port.source).startswith("memory")):
            outputs[port] = outputs[port].astype(dtype)
            outputs[port].flat[-1] = value
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(backend, "run", spoiled)
        with pytest.raises(EngineError, match=r"memory_0 .*finite.*qnn-llama verify"):
            session.feed(random_ids(3))
    assert_exact(session, reference)
