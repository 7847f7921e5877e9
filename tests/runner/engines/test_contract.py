"""What every engine must do, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from qnn_llama import EngineError
from qnn_llama.model.steps import Step, StepShape
from qnn_llama.runner.engines.policies import POLICIES
from support.engines import ENGINES, open_model
from support.logits import some_ids, worst_error
from support.tiny import reference_logits

IDS = some_ids(100)


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with open_model(request.param, request) as model:
        assert model.engine.name == request.param
        yield model.engine


@pytest.fixture(params=POLICIES)
def policy(request):
    return POLICIES[request.param]


@pytest.fixture
def cache(engine):
    with closing(engine.open_cache()) as cache:
        yield cache


@pytest.fixture
def assert_matches(engine, reference):
    def check(logits, ids):
        """`logits` are those of the last rows of `ids`."""
        assert logits.dtype == np.float32
        expected = reference_logits(reference, ids)[-len(logits) :]
        assert worst_error(expected, logits) < (1e-4 if engine.name == "float" else 0.05)

    return check


def plan(policy, length, tokens, context=64, **fields):
    width = next(width for width in (1, 16, 32) if width >= len(tokens))
    fields.setdefault("rows", tuple(range(len(tokens))))
    return Step(StepShape(width, context), policy.view(length, context), tuple(tokens), **fields)


def rounding(engine):
    """Integer sums are the same in any order."""
    return 1e-5 if engine.name == "float" else 0


def test_uneven_steps_fill_the_whole_context(cache, policy, assert_matches):
    length, logits = 0, []
    for count in (5, 32, 1, 1, 16, 8, 1):
        logits.append(cache.run(plan(policy, length, IDS[length : length + count])))
        length += count
    assert length == 64
    assert_matches(np.concatenate(logits), IDS[:64])


def test_prefill_and_decode_agree(engine, policy):
    with closing(engine.open_cache()) as chunked, closing(engine.open_cache()) as single:
        at_once = chunked.run(plan(policy, 0, IDS[:20]))
        one_by_one = [single.run(plan(policy, n, IDS[n : n + 1])) for n in range(20)]
    assert worst_error(at_once, np.concatenate(one_by_one)) <= rounding(engine)


def test_the_context_length_doesnt_change_the_logits(engine, cache, policy):
    short, long = (cache.run(plan(policy, 0, IDS[:20], context)) for context in (64, 256))
    assert worst_error(short, long) <= rounding(engine)


def test_only_the_wanted_rows_come_back(engine, cache, policy, assert_matches):
    assert not len(cache.run(plan(policy, 0, IDS[:20], rows=())))
    logits = cache.run(plan(policy, 20, IDS[20:30], rows=(2, 9)))
    assert logits.shape == (2, engine.plan.vocabulary)
    assert_matches(logits[:1], IDS[:23])
    assert_matches(logits[1:], IDS[:30])


def test_a_shorter_length_forgets_entries_entirely(engine, cache, policy):
    cache.run(plan(policy, 0, IDS[:10]))
    clean = cache.run(plan(policy, 10, IDS[10:14]))
    cache.run(plan(policy, 10, some_ids(30, seed=1)))
    assert np.array_equal(clean, cache.run(plan(policy, 10, IDS[10:14])))


def test_a_later_token_never_changes_an_earlier_row(cache, policy):
    first = cache.run(plan(policy, 0, IDS[:30]))
    second = cache.run(plan(policy, 0, IDS[:15] + some_ids(15, seed=1)))
    assert np.array_equal(first[:15], second[:15])
    assert not np.array_equal(first[15], second[15])


def test_the_cache_moves_to_a_larger_context_and_back(cache, policy, assert_matches):
    cache.run(plan(policy, 0, IDS[:30]))
    cache.run(plan(policy, 30, IDS[30:60]))
    assert_matches(cache.run(plan(policy, 60, IDS[60:90], context=256)), IDS[:90])
    assert_matches(cache.run(plan(policy, 40, IDS[40:41])), IDS[:41])


def test_a_tree_of_drafts_and_gathering_one_branch(cache, policy, assert_matches):
    cache.run(plan(policy, 0, IDS[:10]))
    tree = cache.run(plan(policy, 10, (1, 2, 3, 4, 5), parents=(-1, 0, 0, 1, 2)))
    assert_matches(tree[[0, 1, 3]], [*IDS[:10], 1, 2, 4])
    assert_matches(tree[[0, 2, 4]], [*IDS[:10], 1, 3, 5])
    after = cache.run(plan(policy, 13, (6,), moves=((12, 11), (14, 12))))
    assert_matches(after, [*IDS[:10], 1, 3, 5, 6])


def test_entries_move_between_caches_and_updaters(engine, cache, policy):
    other_policy = next(other for other in POLICIES.values() if other is not policy)
    cache.run(plan(policy, 0, IDS[:25]))
    with closing(engine.open_cache()) as other:
        other.write(other_policy.view(25, 64), cache.read(25))
        np.testing.assert_equal(other.read(25), cache.read(25))
        moved = other.run(plan(other_policy, 25, IDS[25:27]))
    assert worst_error(cache.run(plan(policy, 25, IDS[25:27])), moved) <= rounding(engine)


def test_embeddings_stand_for_their_tokens(engine, cache, policy):
    expected = cache.run(plan(policy, 0, IDS[:5]))
    embedded = cache.run(plan(policy, 0, [0] * 5, embeddings=engine.embed(IDS[:5])))
    assert np.array_equal(embedded, expected)


def test_caches_are_independent(engine, cache, policy, assert_matches):
    cache.run(plan(policy, 0, IDS[:10]))
    with closing(engine.open_cache()) as other:
        other.run(plan(policy, 0, some_ids(20, seed=1)))
    assert_matches(cache.run(plan(policy, 10, IDS[10:11])), IDS[:11])


def test_threads_with_a_cache_each_get_what_they_would_alone(engine):
    def decode(seed):
        with closing(engine.open_cache()) as cache:
            steps = (plan(POLICIES["smart_mask"], n, [token]) for n, token in enumerate(some_ids(12, seed)))
            return [cache.run(step) for step in steps]

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(decode, range(4))), list(map(decode, range(4))))


def test_a_step_that_doesnt_fit_is_refused_and_harms_nothing(cache, policy, assert_matches):
    cache.run(plan(policy, 0, IDS[:30]))
    cache.run(plan(policy, 30, IDS[30:60]))
    with pytest.raises(EngineError):
        cache.run(plan(policy, 60, IDS[60:65]))
    assert_matches(cache.run(plan(policy, 60, IDS[60:64])), IDS[:64])
