from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama import EngineError
from qnn_llama.model.steps import CacheView, Pick, Sampling, Step, StepShape
from qnn_llama.runner.sampling.sampler import PENALTY_TOKENS, draw, pick_tokens
from qnn_llama.runner.speculation.drafts import Tree


def pick(logits, sampling, length=0, token=0, **fields):
    request = Pick(sampling, **({"vocabulary": len(logits)} | fields))
    step = Step(StepShape(1, 10**6), CacheView(10**6, length, 0, 0), (token,), (0,), request)
    return pick_tokens(np.array([logits], np.float32), step)[0]


def test_draw_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [draw(0, position) for position in range(3)] == [(z >> 11) / 2**53 for z in published]


@given(
    sampling=st.builds(
        Sampling,
        temperature=st.floats(0.1, 3),
        top_k=st.sampled_from([0, 1, 7, 300, 10**6]),
        top_p=st.sampled_from([0.01, 0.5, 0.9, 0.999, 1.0]),
        min_p=st.sampled_from([0.0, 0.05, 0.5]),
        repetition_penalty=st.sampled_from([1.0, 1.25]),
        seed=st.integers(0, 2**64 - 1),
    ),
    size=st.sampled_from([5, 700, 9000]),
    spread=st.sampled_from([0.2, 4.0]),
)
def test_tokens_follow_the_distribution_that_transformers_gives(sampling, size, spread):
    random = np.random.default_rng(sampling.seed)
    logits = (random.permutation(size) / size * 4 - 2).astype(np.float32) * spread
    seen = random.integers(size, size=9).tolist()
    filters = [
        transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or size),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.tensor(logits[None]).double()
    for apply in filters:
        scores = apply(torch.tensor([seen]), scores)
    cdf = scores.softmax(-1)[0].cumsum(0).numpy()
    for length in range(8):
        expected = cdf.searchsorted(draw(sampling.seed, length + 1))
        assert pick(logits, sampling, length, seen[-1], recent=tuple(seen[:-1])) == expected


def test_ties():
    logits = [1, 5, 5, 5, 0]

    def picked(**options):
        return {pick(logits, Sampling(**options), length) for length in range(60)}

    assert picked() == {1}
    assert picked(temperature=1, top_k=2) == {1, 2}
    assert picked(temperature=1, top_p=0.0) == {1, 2, 3}
    assert picked(temperature=1e-320) == {1, 2, 3}


def test_spare_and_forbidden_ids_are_never_picked():
    logits = [0, 9, 0, 9, 99]
    options = {"vocabulary": 4, "allowed": bytes([0b10101])}
    assert {pick(logits, Sampling(temperature=2), length, **options) for length in range(40)} == {0, 2}


def test_the_penalty_forgets_old_tokens():
    sampling = Sampling(repetition_penalty=2)
    assert pick([0, 3, 2], sampling, recent=(1,) + (0,) * (PENALTY_TOKENS - 2)) == 2
    assert pick([0, 3, 2], sampling, recent=(1,) + (0,) * (PENALTY_TOKENS - 1)) == 1


def test_a_row_of_a_tree_is_picked_as_if_its_branch_were_decoded_alone():
    logits = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    tokens, parents = (1, 2, 3, 4), (-1, 0, 0, 2)
    for seed in range(20):
        sampling = Sampling(temperature=1, repetition_penalty=3, seed=seed)
        step = Step(
            StepShape(4, 64), CacheView(64, 7, 0, 0), tokens, (0, 1, 2, 3), Pick(sampling, 6), parents
        )
        alone = [
            pick(logits[row], sampling, 7 + len(before), tokens[row], recent=before)
            for row, before in enumerate([(), (1,), (1,), (1, 3)])
        ]
        assert list(pick_tokens(logits, step)) == alone


def test_only_the_branch_that_comes_true_is_sampled():
    logits = np.tile(np.float32([0, 0, 0.01]), (6, 1))
    parents, paths = (-1, 0, 0, 1, 2, 3), set()
    for seed in range(40):
        every_row = Pick(Sampling(temperature=1, seed=seed), 3)
        step = Step(
            StepShape(6, 64), CacheView(64, 7, 0, 0), (0, 0, 1, 0, 0, 1), (*range(6),), every_row, parents
        )
        sampled = pick_tokens(logits, step)
        branch = Tree(list(step.tokens), list(parents)).accepted(sampled)
        quick = pick_tokens(logits, replace(step, pick=replace(every_row, branch_only=True)))
        assert list(quick) == [sampled[row] if row in branch else 2 for row in range(6)]
        paths.add(tuple(branch))
    assert len(paths) >= 5


def test_broken_logits_are_an_error():
    with pytest.raises(EngineError, match="finite"):
        pick([0, np.nan], Sampling())
