"""What a seed gives, in both runners, over a vocabulary of a real model's size."""

import json
import subprocess
from itertools import product

import numpy as np
import pytest
import tokenizers

import qnn_llama
from qnn_llama.text.spec import TokenizerSpec
from support.stand_in import HashModel, small_config

VOCABULARY, PROMPT = 32_000, [5, 6, 7]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"w{n}": n for n in range(VOCABULARY)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    model = HashModel(tmp_path_factory.mktemp("pack"), small_config(VOCABULARY), contexts=(48,))
    return model.write_pack(TokenizerSpec(words.to_str()))


def draws(runner, seeds, **options):
    """Each in a new session, as the hash gives other logits when a part of the prompt is cached."""
    return [
        runner.model.session().complete(PROMPT, max_new_tokens=1, seed=seed, **options).tokens[0]
        for seed in seeds
    ]


def test_drawn_tokens_follow_the_softmax_over_the_whole_vocabulary(both, pack):
    both.call("load", pack=pack, options={}, script={"favourites": []})
    count, parts = 600, 10
    logits = both.reference.model.session().feed(PROMPT).astype(np.float64)
    temperature = logits.std()
    chances = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    ranked = np.argsort(-chances, kind="stable")
    assert chances[ranked[:1024]].sum() < 0.2  # so a sampler that cut the tail off would fail

    # The ids, from the likeliest down, in parts of equal probability.
    part_of = np.empty(VOCABULARY, int)
    part_of[ranked] = np.minimum(chances[ranked].cumsum() * parts, parts - 1)
    drawn = [
        draws(runner, range(count), temperature=temperature, speculate=False)
        for runner in (both.reference, both.native)
    ]
    assert drawn[0] == drawn[1]
    observed = np.bincount(part_of[drawn[0]], minlength=parts)
    assert np.square(observed - count / parts).sum() / (count / parts) < 27.9  # chi-squared, at p = 0.001


@pytest.mark.parametrize(
    "filters", [{}, {"top_p": 0.9}, {"top_p": 0.001}, {"top_k": 40}, {"top_k": 9000}, {"min_p": 0.3}]
)
def test_the_runners_draw_alike_from_flat_and_from_peaked_rows(both, pack, filters):
    both.call("load", pack=pack, options={}, script={"favourites": [5, 6, 7, 20_000, 31_999]})
    both.call("open", session=0, options={})
    for seed, temperature in enumerate((1e-40, 0.3, 1, 3, 1e40)):
        options = filters | {"temperature": temperature, "seed": seed, "max_new_tokens": 12}
        both.call("generate", session=0, prompt=PROMPT, raw=True, options=options)


@pytest.mark.htp
def test_a_seed_gives_one_reply_with_and_without_logprobs_and_speculation(runtime, emulator_pack):
    """On the emulator, since a hash doesn't give the same logits at every width."""
    text, options = "ab ab ab ab", {"temperature": 0.3, "seed": 8, "max_new_tokens": 12}
    replies, widths = set(), set()
    with qnn_llama.load(emulator_pack) as model:
        for logprobs, speculate in product((None, 2), (False, True)):
            reply = model.session().chat(text, logprobs=logprobs, speculate=speculate, **options)
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            flags += ["--logprobs=2"] * bool(logprobs) + ["--no-speculate"] * (not speculate)
            command = [runtime / "bin/qnn-chat", emulator_pack, text, "--json", *flags]
            native = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            replies |= {tuple(reply.tokens), tuple(native["tokens"])}
            widths |= {calls["width"] for calls in native["stats"]["calls"] if calls["phase"] == "decode"}
    assert (len(replies), widths) == (1, {1, 16})
