"""A session on a device behaves as one on this machine does, however its caller treats it."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.runner.remote.agent import Request
from support.phone import wait_until
from support.stand_in import HashModel, small_config
from support.tiny import CHATML, byte_tokenizer
from support.tokenizers import ours

OPTIONS = {"max_new_tokens": 12, "temperature": 1, "seed": 1}
LETTERS = {"favourites": [64, 65, 66]}


@pytest.fixture
def pack(tmp_path):
    template = "{{ greeting | default('') }}" + CHATML
    model = HashModel(tmp_path / "pack", small_config(288), contexts=(160,))
    return model.write_pack(ours(byte_tokenizer(template)).spec)


@pytest.fixture
def same(both, pack):
    """Runs a scenario on a session of each runner, and compares what it returns and the next reply."""
    both.call("load", pack=pack, options={}, script=LETTERS)

    def check(scenario):
        results = []
        for runner in (both.reference, both.native):
            chat = runner.model.session(template_args={"greeting": "Hey"})
            chat.chat("First", **OPTIONS)
            results.append((scenario(chat), chat.messages, chat.chat("Last", **OPTIONS).tokens, chat.tokens))
        assert results[1] == results[0]

    return check


def test_a_mistake_raises_when_the_stream_is_asked_for_and_an_unread_stream_changes_nothing(same):
    def scenario(chat):
        with pytest.raises(ContextOverflow):
            chat.stream("a" * 200)
        with pytest.raises(UsageError):
            chat.stream("Hi", regex="(")
        chat.stream("Unread")

    same(scenario)


@pytest.mark.parametrize("closes", [False, True])
def test_a_stream_that_is_left_keeps_what_it_has_said(same, closes):
    def scenario(chat):
        stream = chat.stream("Hi", **OPTIONS)
        said = next(stream).text + next(stream).text
        assert chat.messages[-1] == {"role": "assistant", "content": said}
        if closes:
            stream.close()
            return chat.tokens

    same(scenario)


def test_a_cancel_counts_from_when_the_stream_is_asked_for(same):
    def scenario(chat):
        chat.cancel()
        assert chat.chat("Hi", **OPTIONS).finish_reason == "length"
        stream = chat.stream("More", **OPTIONS)
        chat.cancel()
        (piece,) = stream
        assert (piece.reply.finish_reason, piece.reply.stats.generated_tokens) == ("cancelled", 0)

    same(scenario)


def test_template_arguments_can_change_in_mid_conversation(both, pack):
    both.call("load", pack=pack, options={}, script=LETTERS)
    tokens = []
    for runner in (both.reference, both.native):
        chat = runner.model.session(template_args={"greeting": "Hey"})
        chat.chat("First", choice=["a"])
        chat.template_args = {}
        chat.chat("Hi", choice=["b"])
        chat.undo()
        tokens.append(chat.tokens)
    assert tokens[0] == tokens[1] != []


def test_reset_goes_back_to_the_latest_system_prompt_that_there_was(same):
    def scenario(chat):
        chat.messages = [{"role": "system", "content": "Brief."}]
        chat.chat([{"role": "user", "content": "Hi"}], **OPTIONS)
        chat.chat("More", **OPTIONS)
        chat.reset()
        assert chat.messages == [{"role": "system", "content": "Brief."}]

    same(scenario)


def test_a_second_ctrl_c_drops_the_turn(same):
    def scenario(chat):
        stream = chat.stream("Hi", **OPTIONS)
        next(stream)
        with pytest.raises(KeyboardInterrupt):
            stream.throw(KeyboardInterrupt)

    same(scenario)


def test_another_thread_cancels_a_prefill(native, pack):
    native.call("load", pack=pack, options={}, script=LETTERS | {"pauses": [3]})
    chat = native.model.session()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat.chat, "a" * 100)
        wait_until(lambda: native.call("counts")["runs"] > 3)
        chat.cancel()
        for request in list(chat._cancels):
            request.wait()
        native.call("resume")
        reply = reply.result()
    assert (reply.finish_reason, reply.tokens) == ("cancelled", [])
    assert 0 < reply.stats.prefill_tokens == len(chat.tokens) < 100


def test_an_interrupted_call_is_taken_back(native, pack, monkeypatch):
    native.call("load", pack=pack, options={}, script=LETTERS)
    chat, clean = native.model.session(), native.model.session()

    def interrupted(request):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Request, "receive", interrupted)
        chat.messages = [{"role": "user", "content": "The device gets this."}]
    assert chat.chat("Hi", **OPTIONS).tokens == clean.chat("Hi", **OPTIONS).tokens
    assert chat.messages == clean.messages


def test_threads_with_a_session_each_dont_wait_for_a_stream_that_is_open(native, pack):
    native.call("load", pack=pack, options={}, script=LETTERS)
    model = native.model

    def tokens(seed):
        with model.session() as chat:
            return chat.chat("Hi", **OPTIONS | {"seed": seed}).tokens

    expected, held = [tokens(seed) for seed in range(8)], model.session()
    next(held.stream("Hi"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, range(8))) == expected


def test_a_session_that_is_dropped_frees_its_cache(native, pack):
    native.call("load", pack=pack, options={}, script=LETTERS)
    with native.model.session() as first:  # scratch buffers are allocated at their first use
        next(first.stream("Hi"))
        first.reset()
    before = native.call("counts")["live_shared_buffers"]
    chat = native.model.session()
    next(chat.stream("Hi"))
    assert native.call("counts")["live_shared_buffers"] > before
    del chat
    gc.collect()
    wait_until(lambda: native.call("counts")["live_shared_buffers"] == before)


def test_a_damaged_file_is_refused_by_its_own_name(native, pack, tmp_path):
    native.call("load", pack=pack, options={}, script=LETTERS)
    (file := tmp_path / "my chat").write_text("no session")
    with pytest.raises(UsageError, match=f"^{file} isn't a saved session"):
        native.model.session().restore(file)
