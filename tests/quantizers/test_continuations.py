from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import qnn_llama
from qnn_llama.bundle import CONTINUATIONS_FILE
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.config import FINAL_NORM, HEAD
from qnn_llama.quantizers.calibration.continuations import Continued, predictions, save_continuations
from qnn_llama.quantizers.products import precision
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.runner.speculation.continuations import MAX_VOCABULARY, ngram_key


def followers(arrays, ngram):
    at = arrays["ngrams"].tolist().index(ngram_key(ngram))
    kept = slice(*arrays["starts"][at : at + 2])
    return arrays["tokens"][kept].tolist(), arrays["weights"][kept].tolist(), arrays["totals"][at]


@given(
    texts=st.lists(st.lists(st.sampled_from([0, 1, MAX_VOCABULARY - 1]), max_size=20), max_size=3),
    seed=st.integers(0, 9),
)
def test_the_file_has_each_ngrams_heaviest_followers(tmp_path_factory, texts, seed):
    random, expected, given_texts = np.random.default_rng(seed), defaultdict(Counter), []
    for ids in [[5], *texts]:
        tokens, chances = random.integers(60, size=(len(ids), 4)), random.random((len(ids), 4)) ** 2
        given_texts.append(Continued(np.array(ids, np.int64), tokens, chances))
        for (position, place), token in np.ndenumerate(tokens):
            for start in range(max(0, position - 2), position + 2):
                expected[tuple(ids[start : position + 1])][token] += chances[position, place]
    save_continuations(path := tmp_path_factory.getbasetemp() / CONTINUATIONS_FILE, given_texts)
    arrays = load_file(path)
    assert arrays["ngrams"].tolist() == sorted(map(ngram_key, expected))
    for ngram, counts in expected.items():
        heaviest = {token: weight for token, weight in counts.most_common(31) if weight >= 0.03}
        tokens, weights, total = followers(arrays, ngram)
        assert tokens == list(heaviest)
        assert [*weights, total] == pytest.approx([*heaviest.values(), counts.total()])


def test_predictions_are_the_heads_likeliest_tokens_short_of_the_padding(checkpoint, monkeypatch):
    config, generator = open_checkpoint(checkpoint).config, torch.Generator().manual_seed(0)
    blocks = [slice(start, start + 96) for start in range(0, config.vocab_size, 96)]
    monkeypatch.setattr("qnn_llama.quantizers.calibration.continuations.vocabulary_blocks", lambda _: blocks)
    matrix = round_to_nearest(torch.randn(config.vocab_size, config.hidden_size, generator=generator), "int8")
    norm, hidden = (torch.randn(*shape, config.hidden_size, generator=generator) for shape in ((), (1, 1, 5)))
    with precision(quick=False):
        (text,) = predictions(config, {HEAD: matrix, FINAL_NORM: norm.numpy()}, [(range(5), hidden)], 100)
    assert (
        text.tokens.tolist()
        == (hidden[0, 0] * norm).matmul(torch.tensor(matrix.real()[:100]).T).topk(8)[1].tolist()
    )


def test_a_bundle_knows_the_wording_of_replies(bundle):
    with qnn_llama.load(bundle) as model:
        *ngram, token = model.tokenizer.encode("1. **")[-4:]
    assert followers(load_file(bundle / CONTINUATIONS_FILE), ngram)[0][0] == token
