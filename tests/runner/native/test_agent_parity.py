"""The agent against the host's engine and sampler, bit for bit."""

import itertools
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qnn_llama.errors import EngineError
from qnn_llama.model.steps import Pick, Sampling, Step, StepShape
from qnn_llama.runner.engines.policies import POLICIES
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.protocol import HEADER
from qnn_llama.runner.sampling.sampler import pick_tokens
from support.stand_in import HashModel, sharing_config, small_config, stateful_config

SMART, SHIFT = POLICIES["smart_mask"], POLICIES["shift_pointer"]


def random_step(random, model, length, policy, slots_before):
    """Any width, context, tree, rows and moves that can follow `length` entries."""
    shapes = [shape for shape in model.layout.shapes if shape.context > length]
    same = [shape for shape in shapes if shape.context == slots_before]
    choices = same if same and random.random() < 0.8 else shapes
    shape = choices[random.integers(len(choices))]
    count = int(random.integers(1, min(shape.width, shape.context - length) + 1))
    drafts = model.plan.can_rewind
    tree = tuple(int(random.integers(-1, row)) for row in range(count))
    moves = (
        random.integers(0, slots_before, (random.integers(3), 2)).tolist() if slots_before and drafts else []
    )
    return Step(
        shape,
        policy.view(length, shape.context),
        tuple(random.integers(0, model.config.vocab_size, count).tolist()),
        rows=tuple(random.permutation(count)[: random.integers(count + 1)].tolist()),
        parents=tree if drafts and random.random() < 0.5 else None,
        moves=tuple(map(tuple, moves)),
        long_rope=bool(random.integers(2)),
        embeddings=random.normal(size=(count, model.config.embedding_size)).astype(np.float32)
        if random.random() < 0.2
        else None,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"activations": "uint16", "cache": "uint16", "embedding": "int8"},
        {
            "activations": "uint16",
            "cache": "uint8",
            "embedding": "blocks",
            "contexts": (41, 90),
            "prefill": 40,
        },
        {"activations": "uint8", "cache": "uint8", "embedding": "nibbles"},
        {"activations": "uint16", "cache": "uint16", "embedding": "int16", "chained": True},
        {"activations": "float16", "cache": "float16", "embedding": "float16"},
        {"config": stateful_config()},
        {"config": sharing_config(), "contexts": (20, 48, 90), "prefill": 19},
    ],
    ids=lambda settings: settings.get("embedding"),
)
def test_any_steps_on_several_caches_give_the_hosts_bits(stand_in, tmp_path, settings):
    model, random = HashModel(tmp_path, **{"config": small_config()} | settings), np.random.default_rng(1)
    host = model.host_engine()
    with closing(model.adb_engine(model.agent_command(stand_in))) as engine:
        pairs = [(engine.open_cache(), host.open_cache()) for _ in range(3)]
        states = [(0, 0, SMART), (0, 0, SHIFT), (0, 0, SHIFT)]
        for _ in range(300):
            index = random.integers(3)
            (ours, theirs), (length, slots, policy) = pairs[index], states[index]
            if random.random() < 0.05:
                policy = SMART if policy is SHIFT else SHIFT
            if length == max(model.contexts) or random.random() < 0.1:
                wanted = int(random.integers(max(length, 1)))
                length = theirs.resumable(wanted)
                assert ours.resumable(wanted) == length
            step = random_step(random, model, length, policy, slots)
            result, expected = ours.run(step), theirs.run(step)
            np.testing.assert_array_equal(result.logits, expected.logits, strict=True)
            assert result.ddr_bytes == expected.ddr_bytes > 0
            length += len(step.tokens)
            states[index] = (length, step.view.slots, policy)
            if random.random() < 0.1:
                entries, expected = ours.read(length), theirs.read(length)
                np.testing.assert_equal(entries, expected, strict=True)
                for cache in (ours, theirs):
                    cache.write(policy.view(length, step.view.slots), entries)


SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 1e-30, 0.1, 0.7, 1.0, 50.0]),
    top_k=st.sampled_from([0, 0, 1, 2, 40, 2999, 2**40]),
    top_p=st.sampled_from([1.0, 1e-9, 0.3, 0.9, 0.999]),
    min_p=st.sampled_from([0.0, 0.0, 0.05, 1.0]),
    repetition_penalty=st.sampled_from([1.0, 0.5, 1.3]),
    seed=st.integers(-(2**63), 2**70),
)


@pytest.mark.parametrize("activations", ["uint8", "uint16"])  # 8-bit logits are full of ties
def test_it_picks_the_hosts_tokens(stand_in, tmp_path, activations):
    model = HashModel(tmp_path, small_config(3008), activations)
    with closing(model.adb_engine(model.agent_command(stand_in))) as engine:

        @settings(max_examples=150)
        @given(SAMPLINGS, st.integers(0, 2**32), st.sampled_from([None, 100, 375, 400]))
        def check(sampling, seed, mask_bytes):
            random = np.random.default_rng(seed)
            step = random_step(random, model, int(random.integers(10)), SMART, 0)
            step = replace(step, rows=tuple(range(len(step.tokens))))
            with closing(engine.open_cache()) as cache:
                logits = cache.run(step).logits
            # The penalty must meet the likeliest ids, some twice, on both sides of its window's edge.
            recent = random.choice(np.argsort(-logits[0])[:50], random.choice([0, 60, 90])).tolist()
            pick = Pick(sampling, 3000, tuple(recent), mask_bytes and random.bytes(mask_bytes))
            for branch_only in (False, True):
                step = replace(step, pick=replace(pick, branch_only=branch_only))
                with closing(engine.open_cache()) as cache:
                    assert cache.run(step).tokens == pick_tokens(logits, step)

        check()


def test_it_samples_along_the_branch_that_the_host_does(stand_in, model):
    pick = Pick(
        Sampling(temperature=50, seed=1), 2, branch_only=True
    )  # of two ids, so that guesses come true
    with closing(model.adb_engine(model.agent_command(stand_in))) as engine:
        for tokens in itertools.product((0, 1), repeat=5):
            step = Step(
                StepShape(5, 20), SMART.view(0, 20), tokens, (0, 1, 2, 3, 4), parents=(-1, 0, 0, 1, 3)
            )
            with closing(engine.open_cache()) as cache:
                logits = cache.run(step).logits
            step = replace(step, pick=pick)
            with closing(engine.open_cache()) as cache:
                assert cache.run(step).tokens == pick_tokens(logits, step)


def test_a_mask_that_allows_nothing_is_an_error_that_spares_the_cache(stand_in, model):
    step = Step(StepShape(5, 20), SMART.view(0, 20), (1, 2), rows=(1,))
    with closing(model.adb_engine(model.agent_command(stand_in))) as engine:
        cache = engine.open_cache()
        cache.run(step)
        before = cache.read(2)["keys_1"]
        failing = replace(step, view=SMART.view(2, 20), pick=Pick(Sampling(), 96, allowed=bytes(12)))
        with pytest.raises(EngineError, match="aren't finite"):
            cache.run(failing)
        np.testing.assert_array_equal(cache.read(2)["keys_1"], before)


def test_a_token_costs_one_round_trip_and_under_4_kb_whatever_the_vocabulary(stand_in, tmp_path, monkeypatch):
    model = HashModel(tmp_path, small_config(262_144), prefill=16)
    exchanges, request = [], Agent.request

    def counted(agent, sent):
        reply = request(agent, sent)
        exchanges.append(len(sent.frame(0)) + HEADER.size + len(reply))
        return reply

    pick = Pick(Sampling(0.8, 40, 0.9, 0.05, 1.1, 7), 262_144, tuple(range(5000)))
    with closing(model.adb_engine(model.agent_command(stand_in))) as engine:
        cache = engine.open_cache()
        cache.run(Step(StepShape(1, 48), SHIFT.view(0, 48), (9,)))  # the first step also opens the cache
        monkeypatch.setattr(Agent, "request", counted)
        cache.run(Step(StepShape(1, 48), SHIFT.view(0, 48), (9,), (0,), pick))
        rows, moves = tuple(range(16)), ((1, 0),) * 15
        cache.run(Step(StepShape(16, 48), SHIFT.view(1, 48), rows, rows, pick, (-1,) * 16, moves))
    assert len(exchanges) == 2
    assert max(exchanges) < 4096
