import numpy as np
import pytest

import qnn_llama
from qnn_llama import ContextOverflow, EngineError, UsageError
from qnn_llama.runner.session.model import HostModel
from support import tiny
from support.spy import UPDATERS, assert_close, assert_exact, assert_greedy, random_ids, spied

C, P = 64, 16


@pytest.fixture(params=UPDATERS)
def model(request, checkpoint):
    return spied(checkpoint, request.param, context=C, prefill=P)


def calls(model):
    return [(step.shape.width, step.shape.context, len(step.tokens)) for step in model.engine.steps]


@pytest.mark.parametrize("length", [1, P - 1, P, P + 1, 2 * P, C - P, C - P + 1, C - 1, C])
def test_prompts_of_every_awkward_length_equal_transformers(model, reference, length):
    ids = random_ids(length)
    expected = tiny.reference_logits(reference, ids)
    assert_close(model.logits(ids), expected)
    assert_close(model.session().feed(ids), expected[-1])
    assert_close(model.session(token_by_token=True).feed(np.array(ids)), expected[-1])


def test_every_chunk_reaches_the_last_logits(model):
    ids = random_ids(3 * P)
    original = model.session().feed(ids)
    for position in (3, P + 3, 2 * P + 3):
        changed = [*ids[:position], ids[position] ^ 1, *ids[position + 1 :]]
        assert np.abs(model.session().feed(changed) - original).max() > 1e-3


def test_sessions_and_logits_calls_leave_each_other_alone(model, reference):
    sessions = [model.session(), model.session()]
    for seed, length in enumerate([5, 17, 1, 16, 20, 3]):
        sessions[seed % 2].feed(random_ids(length, seed))
        model.logits(random_ids(9))
    for session in sessions:
        assert_exact(session, reference)


@pytest.mark.parametrize("updater", UPDATERS)
def test_each_piece_takes_the_cheapest_graph(checkpoint, reference, updater):
    model = spied(checkpoint, updater, context=(64, 256), prefill=32)
    session = model.session()
    for length in (10, 33, 21, 40):
        session.feed(random_ids(length))
    assert calls(model) == [(16, 64, 10), (32, 64, 32), (1, 64, 1), (32, 64, 21), (32, 256, 32), (16, 256, 8)]
    assert [step.rows for step in model.engine.steps] == [(9,), (), (0,), (20,), (), (7,)]
    assert_exact(session, reference)


def test_token_by_token_uses_only_the_decode_graph(model):
    model.session(token_by_token=True).feed(random_ids(5))
    assert calls(model) == [(1, C, 1)] * 5


@pytest.mark.parametrize("error", [EngineError("broke"), KeyboardInterrupt("broke")])
def test_a_failure_in_the_second_chunk_surfaces_and_a_retry_is_clean(model, reference, error):
    session, first, second = model.session(), random_ids(5), random_ids(2 * P + 3, seed=1)
    session.feed(first)
    model.engine.fail(error, after=1)
    with pytest.raises(type(error), match="broke"):
        session.feed(second)
    assert session.tokens == first
    assert_close(session.feed(second), tiny.reference_logits(reference, first + second)[-1])


def test_overflow_gives_the_counts_and_changes_nothing(model, reference):
    session = model.session()
    session.feed(random_ids(60))
    with pytest.raises(ContextOverflow, match=r"5 tokens after 60 make 65.* 64"):
        session.feed(random_ids(5))
    with pytest.raises(ContextOverflow, match=r"65 tokens.* 64"):
        model.logits(random_ids(65))
    assert session.tokens == random_ids(60)
    assert_exact(session, reference)


@pytest.mark.parametrize("ids", [[], [-1], [288], [1.5], [[1]], "text", None])
def test_bad_ids_are_refused(model, ids):
    with pytest.raises(UsageError):
        model.session().feed(ids)
    with pytest.raises(UsageError):
        model.logits(ids)


def test_a_model_without_a_tokenizer_takes_only_ids(model, reference):
    session = HostModel(model.engine, None).session()
    assert_exact(session, reference)
    with pytest.raises(UsageError, match="no tokenizer"):
        session.chat("hi")


def test_closing_the_model_closes_its_sessions(checkpoint):
    with qnn_llama.load(checkpoint, engine="float", context=C, prefill=P) as model:
        session = model.session()
    for use in (lambda: session.feed([1]), lambda: model.logits([1]), model.session):
        with pytest.raises(UsageError, match="closed"):
            use()


@pytest.mark.parametrize("updater", UPDATERS)
def test_long_rope_turns_the_whole_sequence_once_it_is_long(tmp_path, updater):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 1e4}
    reference = tiny.tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=24)
    session = spied(tiny.save_checkpoint(tmp_path, reference), updater, C, P).session()
    session.feed(random_ids(22))
    for _ in range(4):
        assert_exact(session, reference)
    ids = [1, 2, 3] * 5
    reply = session.complete(ids, max_new_tokens=20)
    assert len(reply.tokens) == 20
    for token in reply.tokens:
        assert_greedy(reference, ids, [token])
        ids.append(token)
