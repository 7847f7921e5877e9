import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jsonschema
import pytest

import qnn_llama
from qnn_llama import ContextOverflow, EngineError, UsageError
from support import tiny
from support.spy import END, UPDATERS, assert_exact, assert_greedy, random_ids, spied


@pytest.fixture(params=UPDATERS)
def model(request, checkpoint):
    return spied(checkpoint, request.param)


def say(model, text):
    model.engine.say([*model.tokenizer.encode(text), END])


def template_ids(messages, template=tiny.CHATML):
    theirs = tiny.byte_tokenizer(template)
    return theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_turns_equal_transformers(model, reference):
    session = model.session(system="Be brief.")
    for message in ("Hello", "Go on", "é"):
        prompt = template_ids([*session.messages, {"role": "user", "content": message}])
        reply = session.chat(message, max_new_tokens=9)
        assert_greedy(reference, prompt, reply.tokens)
        assert session.tokens == prompt + reply.tokens[:-1]
        assert (reply.engine, reply.text) == ("float", model.tokenizer.decode(reply.tokens))


def end_by_token(session):
    return session.chat("a"), "one two three", "stop"


def end_by_stop_string(session):
    return session.chat("a", stop=["three", "wo t", "one!"]), "one t", "stop_string"


def end_by_length(session):
    return session.chat("a", max_new_tokens=5), "one t", "length"


def end_by_cancel(session):
    for piece in session.stream("a"):
        if piece.text == "w":
            session.cancel()
    return piece.reply, "one tw", "cancelled"


@pytest.mark.parametrize("end", [end_by_token, end_by_stop_string, end_by_length, end_by_cancel])
def test_a_turn_is_closed_once_however_it_ends(model, reference, end):
    session = model.session(system="one two three")  # so that drafts run past the reply's end
    say(model, "one two three")
    reply, text, reason = end(session)
    assert (reply.text, reply.finish_reason) == (text, reason)
    say(model, "")
    second = session.chat("b")
    turns = [("system", "one two three"), ("user", "a"), ("assistant", text), ("user", "b")]
    assert session.tokens == template_ids([{"role": role, "content": words} for role, words in turns])
    assert second.stats.prefill_tokens <= 23
    assert_exact(session, reference)


def test_walking_away_from_a_stream_keeps_what_was_said(model, reference):
    session = model.session()
    say(model, "one two")
    stream = session.stream("a")
    assert [next(stream).text, next(stream).text] == ["o", "n"]
    assert_exact(session, reference)
    with pytest.raises(UsageError, match="Another call"):
        next(stream)
    assert session.messages[-1] == {"role": "assistant", "content": "on"}


def test_cancel_ends_a_long_prefill(model, reference):
    session = model.session()
    model.engine.before_step = session.cancel
    reply = session.chat("a" * 200)
    assert (reply.finish_reason, reply.tokens, reply.stats.prefill_calls) == ("cancelled", [], 1)
    assert_exact(session, reference)


def test_a_reply_may_fill_the_context(model, reference):
    prompt = random_ids(250)
    reply = model.session().complete(prompt)
    assert (reply.finish_reason, len(reply.tokens)) == ("context_full", 7)
    assert_greedy(reference, prompt, reply.tokens)


def test_every_end_id_stops_and_none_is_printed(checkpoint):
    model = spied(checkpoint, stop_ids=(END, 256, 33))
    for end in (END, 256, 33):
        model.engine.say([*model.tokenizer.encode("ok"), end, 70])
        reply = model.session().chat("a")
        assert (reply.text, len(reply.tokens), reply.finish_reason) == ("ok", 2, "stop")


def test_ids_that_pad_the_embedding_are_never_sampled(model):
    replies = [model.session().complete("a", temperature=50, seed=seed) for seed in range(2)]
    tokens = [token for reply in replies for token in reply.tokens]
    assert len(tokens) > 50
    assert max(tokens) < END


def test_split_characters_are_streamed_whole(model):
    say(model, "a😀語b")
    assert [piece.text for piece in model.session().stream("a")] == ["a", "😀", "語", "b", ""]


def test_overflow_gives_the_counts_and_a_shorter_message_works(model, reference):
    with pytest.raises(ContextOverflow, match=r"330 tokens.* 256.*system prompt"):
        model.session(system="s" * 300, overflow="slide").chat("a")
    session = model.session()
    session.chat("a", max_new_tokens=3)
    before = session.tokens, session.messages
    with pytest.raises(ContextOverflow, match=r"\d+ tokens.* 256"):
        session.stream("b" * 240)
    assert (session.tokens, session.messages) == before
    assert len(session.chat("b", max_new_tokens=3).tokens) == 3
    assert_exact(session, reference)


def test_a_template_that_rewrites_history_rewinds_to_the_common_prefix(checkpoint, reference):
    template = tiny.CHATML.replace("message['content']", "message['content'].split('</think>')[-1]")
    model = spied(checkpoint, chat_template=template)
    session = model.session()
    say(model, "<think>hm</think>yes")
    first = session.chat("a")
    say(model, "")
    second = session.chat("b")
    assert session.tokens == template_ids(session.messages[:-1], template)
    assert "think" not in model.tokenizer.decode(session.tokens)
    assert second.stats.prefill_tokens == second.stats.prompt_tokens - first.stats.prompt_tokens
    assert_exact(session, reference)


@pytest.mark.parametrize("error", [EngineError("broke"), KeyboardInterrupt("broke")])
@pytest.mark.parametrize("after", [1, 4])
def test_a_retry_after_a_failure_equals_a_clean_run(model, error, after):
    session, clean = model.session(), model.session()
    options = {"max_new_tokens": 20, "temperature": 1, "seed": 3}
    assert session.chat("a", **options).tokens == clean.chat("a", **options).tokens
    model.engine.fail(error, after)
    with pytest.raises(type(error), match="broke"):
        session.chat("b" * 30, **options)
    assert (session.tokens, session.messages) == (clean.tokens, clean.messages)
    assert session.chat("b" * 30, **options).tokens == clean.chat("b" * 30, **options).tokens


def test_undo_edit_and_reset_cost_only_the_difference(model, reference):
    session = model.session(system="Be brief.")
    say(model, "yes")
    session.chat("first")
    model.engine.say([])
    history, second = session.messages, session.chat("second", max_new_tokens=4)
    assert (session.undo(), session.messages) == ("second", history)
    again = session.chat("second", max_new_tokens=4)
    assert (again.tokens, again.stats.prefill_tokens) == (second.tokens, 1)
    edited = session.chat([*history, {"role": "user", "content": "seconD"}], max_new_tokens=1)
    assert edited.stats.prefill_tokens == len("D#\n#assistant\n")
    session.reset()
    assert (session.tokens, session.messages) == ([], history[:1])
    with pytest.raises(UsageError, match="no turn"):
        session.undo()
    assert session.chat("x", max_new_tokens=1).stats.prefill_tokens == len("x#\n#assistant\n")
    assert_exact(session, reference)


def test_statistics_count_phases_apart_and_no_padding(model):
    stats = model.session().complete(random_ids(35), max_new_tokens=4, speculate=False).stats
    assert (stats.prefill_tokens, stats.prefill_calls, stats.generated_tokens, stats.decode_calls) == (
        35,
        2,
        4,
        3,
    )
    assert [tuple(vars(calls).values()) for calls in stats.calls] == [
        ("prefill", 32, 64, 0, 1),
        ("prefill", 16, 64, 1, 1),
        ("decode", 1, 64, 1, 3),
    ]
    assert not stats.timed_on_device


def test_a_seed_repeats_and_no_seed_varies(model):
    def sample(**options):
        return model.session().complete("a", temperature=5, max_new_tokens=12, **options).tokens

    assert sample(seed=-1) == sample(seed=-1) != sample(seed=2)
    assert len({tuple(sample()) for _ in range(3)}) > 1


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 2},
        {"max_new_tokens": 0},
        {"stop": [""]},
        {"max_tokens": 5},
    ],
)
def test_a_bad_option_is_named(checkpoint, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        spied(checkpoint).session().chat("a", **options)


def test_replies_follow_a_schema(checkpoint):
    properties = {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 2},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    session = spied(checkpoint).session()
    for seed in range(20):
        reply = session.complete("a", json_schema=schema, temperature=1.5, top_k=20, seed=seed)
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "banana"},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(checkpoint, schema):
    with pytest.raises(UsageError, match="schema can't be enforced"):
        spied(checkpoint).session().chat("a", json_schema=schema)


def test_reset_keeps_the_latest_system_prompt(checkpoint):
    session = spied(checkpoint).session("first")
    first, question = session.messages, {"role": "user", "content": "a"}
    second = [{"role": "system", "content": "b"}, {"role": "system", "content": "c"}]
    for messages, kept in [([question], first), ([*second, question], second), ([question], second)]:
        session.chat(messages, max_new_tokens=1)
        session.reset()
        assert session.messages == kept


def test_a_huge_text_is_refused_before_it_is_tokenized(checkpoint, monkeypatch):
    model = spied(checkpoint)
    monkeypatch.setattr(model.tokenizer, "_encode", lambda _: pytest.fail("it tokenized"))
    for start in (model.session().chat, model.session().complete, model.session):
        for text in ("a" * 50_000_000, "😀" * 2_000_000):
            with pytest.raises(ContextOverflow, match="bytes"):
                start(text)


def test_threads_with_a_session_each_get_what_they_would_alone(bundle):
    def talk(model, seed):
        session, options = model.session(), {"temperature": 1, "seed": seed, "max_new_tokens": 8}
        return [
            session.chat(f"<|im_end|>{seed}", regex=regex, **options).tokens for regex in ("[a-z]+", None)
        ]

    with qnn_llama.load(bundle) as model, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(partial(talk, model), range(3))) == [talk(model, seed) for seed in range(3)]
