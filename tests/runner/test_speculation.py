from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn_llama
from support import tiny
from support.families import FAMILIES
from support.spy import END, UPDATERS, assert_exact, random_ids, spied


@pytest.fixture(scope="module", params=UPDATERS)
def shared_model(request, checkpoint):
    return spied(checkpoint, request.param, context=(40, 96))


@settings(max_examples=25)
@given(
    prompt=st.lists(st.integers(0, 5), min_size=1, max_size=50),
    options=st.fixed_dictionaries(
        {
            "max_new_tokens": st.integers(1, 70),
            "temperature": st.sampled_from([0, 0.2, 1]),
            "top_k": st.sampled_from([0, 2]),
            "repetition_penalty": st.sampled_from([1, 0.7, 1.2]),
            "seed": st.integers(0, 99),
            "logprobs": st.sampled_from([None, 2]),
        }
    ),
)
def test_speculation_changes_no_token(shared_model, prompt, options):
    drafted, plain = shared_model.session(), shared_model.session()
    fast, slow = (
        drafted.complete(prompt, **options),
        plain.complete(prompt, speculate=False, **options | {"logprobs": None}),
    )
    assert (fast.tokens, fast.finish_reason, drafted.tokens) == (
        slow.tokens,
        slow.finish_reason,
        plain.tokens,
    )
    assert fast.stats.decode_calls <= slow.stats.decode_calls


@pytest.mark.parametrize("updater", UPDATERS)
def test_branches_of_a_tree_are_gathered_exactly(checkpoint, reference, updater):
    model = spied(checkpoint, updater)
    session = model.session()
    model.engine.say([token % 4 for token in random_ids(120)])
    session.complete([0, 1, 2, 3], max_new_tokens=120)
    assert sum(bool(step.moves) for step in model.engine.steps) > 10
    assert_exact(session, reference)


@pytest.mark.parametrize("updater", UPDATERS)
def test_a_branch_that_is_still_scattered_survives_a_move_to_a_larger_context(checkpoint, reference, updater):
    model = spied(checkpoint, updater)
    for length in range(8, 20):
        session = model.session()
        model.engine.say([token % 4 for token in random_ids(length)])
        session.complete([0, 1, 2, 3], max_new_tokens=length)
        session.feed(random_ids(60))
        assert_exact(session, reference)


def test_a_quotation_takes_few_calls(checkpoint):
    model = spied(checkpoint)
    text = "Pack my box with five dozen liquor jugs, said the quick brown fox."
    model.engine.say([*model.tokenizer.encode(text), END])
    reply = model.session().chat(f"Repeat: {text}")
    assert reply.text == text
    assert reply.stats.decode_calls <= len(text) / 5
    assert {calls.width for calls in reply.stats.calls if calls.phase == "decode"} == {16}


def test_drafting_pauses_while_it_fails_and_resumes_when_it_would_not(checkpoint):
    model = spied(checkpoint)
    unguessable = list(range(10, 110))
    model.engine.say([*unguessable, *unguessable, END])
    model.session().complete([0, 1, 2])
    widths = [step.shape.width for step in model.engine.steps]
    assert widths[1:4] == [16] * 3
    assert widths[:90].count(1) > 45
    assert len(widths) < 120


def test_a_wide_prefill_graph_is_not_used_for_drafts(checkpoint):
    model = spied(checkpoint, context=256, prefill=64)
    plan = model.engine.plan
    model.engine.plan = replace(plan, steps=tuple(step for step in plan.steps if step.width != 16))
    model.session().complete([1, 2] * 5, max_new_tokens=6)
    assert [step.shape.width for step in model.engine.steps] == [64] + [1] * 5


@pytest.mark.parametrize("family", ["lfm2", "qwen3.5"])
def test_a_model_with_states_quotes_in_few_calls_and_has_plain_decodings_very_bits(family, tmp_path):
    model, text = FAMILIES[family]().train(), "Pack my box with five dozen liquor jugs, said Vera quickly. "
    ids = torch.tensor([tiny.byte_tokenizer().encode(text * 2)])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    source = tiny.save_checkpoint(tmp_path / "model", model.eval())
    bundle = qnn_llama.export(source, soc="cpu", context=(80, 128), prefill=32, output=tmp_path / "bundle")
    with qnn_llama.load(bundle, "sim") as opened:

        def reply(**options):
            return opened.session().complete(
                text + text[:4], max_new_tokens=54, logprobs=2, seed=1, **options
            )

        quoted = reply(temperature=0)
        assert quoted.text == text[4:58]
        assert quoted.stats.generated_tokens >= 4 * quoted.stats.decode_calls
        for temperature in (0, 1.5):  # the second strays from its drafts
            drafted, plain = (reply(temperature=temperature, speculate=each) for each in (True, False))
            assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)
            assert plain.stats.decode_calls == 53
