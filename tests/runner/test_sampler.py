import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama import EngineError
from qnn_llama.runner.sampling.distribution import uniform
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.sampling.sampler import Sampler


def pick(logits, ids=(0,), vocabulary=None, **options):
    sampler = Sampler.of(Options.parse({"seed": 0} | options), vocabulary or len(logits))
    return sampler.sample(np.array(logits, np.float32), list(ids))


def test_draw_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [uniform(0, position) for position in range(3)] == [(z >> 11) / 2**53 for z in published]


@given(
    options=st.builds(
        dict,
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
def test_tokens_follow_the_distribution_that_transformers_gives(options, size, spread):
    sampling = Options.parse(options)
    random = np.random.default_rng(sampling.seed)
    logits = (random.permutation(size) / size * 4 - 2).astype(np.float32) * spread
    seen = random.integers(size, size=99).tolist()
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
    for repeats in range(8):  # repeating a token moves the position, and changes no penalty
        ids = seen + seen[-1:] * repeats
        assert pick(logits, ids, **options) == cdf.searchsorted(uniform(sampling.seed, len(ids)))


def test_ties():
    def picked(**options):
        return {pick([1, 5, 5, 5, 0], [0] * length, **options) for length in range(1, 60)}

    assert picked() == {1}
    assert picked(temperature=1, top_k=2) == {1, 2}
    assert picked(temperature=1, top_p=0.0) == {1, 2, 3}
    assert picked(temperature=1e-320) == {1, 2, 3}


def test_ids_that_pad_the_embedding_are_never_picked():
    options = {"vocabulary": 2, "temperature": 2, "logit_bias": {2: 5}, "repetition_penalty": 1.1}
    assert {pick([0, 0, 99], [2], seed=seed, **options) for seed in range(40)} == {0, 1}


def test_the_bias_comes_before_the_repetition_penalty():
    assert pick([1, 2.2], [0], logit_bias={0: 3}, repetition_penalty=2) == 1


def test_broken_logits_are_an_error():
    with pytest.raises(EngineError, match="finite"):
        pick([0, np.nan])
