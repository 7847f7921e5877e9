"""What happens to an open model from outside: other calls, other threads, and files that change or are left."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from qnn_llama.errors import BundleError, ContextOverflow, UsageError
from support.stand_in import EMBEDDING_FILE, HashModel, small_config
from support.tiny import CHATML, byte_tokenizer
from support.tokenizers import ours

OPTIONS = {"max_new_tokens": 12, "temperature": 1, "seed": 1}
KILLED_SAVE = """
import os, pathlib, sys
from qnn_llama.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as scratch:
    scratch.write_text("a private conversation")
    os._exit(0)
"""


@pytest.fixture
def source(tmp_path):
    return HashModel(tmp_path / "pack", small_config(288), contexts=(160,), adapter_rank=4)


@pytest.fixture
def pack(source):
    source.add_adapter("own", seed=0)
    return source.write_pack(ours(byte_tokenizer(CHATML)).spec)


@pytest.fixture(params=["reference", "native"])
def load(request, both, pack):
    def load():
        runner = getattr(both, request.param)
        runner.call("load", pack=pack, options={}, script={"favourites": [64, 65, 66]})
        return runner.model

    return load


def test_saving_or_copying_inside_a_stream_is_an_error_and_the_reply_goes_on(load, tmp_path):
    chat, other = (model := load()).session(), model.session()
    calls = [
        lambda: chat.save(tmp_path / "chat"),
        lambda: other.copy_from(chat),
        lambda: chat.copy_from(other),
    ]
    for piece in chat.stream("Hi", **OPTIONS):
        for call in calls if not piece.reply else []:
            with pytest.raises(UsageError, match="middle of a reply"):
                call()
    assert piece.reply.tokens == other.chat("Hi", **OPTIONS).tokens


@pytest.mark.parametrize("leaving", ["drop", "cancel", "last piece"])
def test_a_stream_that_is_over_doesnt_stand_in_a_saves_way(load, tmp_path, leaving):
    chat, other = (model := load()).session(), model.session()
    stream = chat.stream("Hi", **OPTIONS)
    next(piece for piece in stream if piece.reply or leaving != "last piece")
    if leaving == "drop":
        del stream
    elif leaving == "cancel":
        chat.cancel()
    chat.save(tmp_path / "chat")
    other.restore(tmp_path / "chat")
    assert other.messages == chat.messages != []


def test_a_stream_that_another_call_ended_says_so(load):
    chat = load().session()
    with pytest.raises(UsageError, match="Another call"):
        for _ in chat.stream("Hi", **OPTIONS):
            chat.reset()


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("owner", ["session", "model"])
def test_closing_cancels_another_threads_reply(load, owner, waits):
    chat, started, closed = (model := load()).session(), threading.Event(), threading.Event()

    def read():
        for piece in chat.stream("Hi", regex="a{120}", speculate=False):
            started.set()
            if waits or len(chat.messages[-1]["content"]) > 100:
                closed.wait()
            last = piece
        return last.reply

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(read)
        try:
            assert started.wait(30)
            (model if owner == "model" else chat).close()
        finally:
            closed.set()
        assert reply.result().finish_reason == "cancelled"


@pytest.mark.parametrize("name", [EMBEDDING_FILE, "tables.safetensors"])
@pytest.mark.parametrize("change", ["cut", "overwritten", "renamed over"])
def test_a_file_that_changes_gives_the_old_answers_or_an_error(load, pack, tmp_path, name, change):
    os.utime(file := pack / name, (1e9, 1e9))
    model = load()
    expected, data = model.session().chat("Hi", **OPTIONS).tokens, file.read_bytes()
    other = b"" if change == "cut" else data[: len(data) // 8] + bytes(len(data) - len(data) // 8)
    (tmp_path / "new").write_bytes(other)
    (shutil.move if change == "renamed over" else shutil.copyfile)(tmp_path / "new", file)
    try:
        assert model.session().chat("Hi", **OPTIONS).tokens == expected
    except BundleError as error:
        assert "has changed" in str(error) and change != "renamed over"


def test_a_session_is_labelled_with_the_adapter_that_it_ran(load, source, tmp_path):
    model = load()
    source.add_adapter("own", seed=1)
    (chat := model.session(adapter="own")).chat("Hi", **OPTIONS)
    chat.save(tmp_path / "chat")
    for seed, tokens in ((1, chat.tokens), (0, [])):  # with another, the cache is of no use
        source.add_adapter("own", seed=seed)
        (restored := load().session(adapter="own")).restore(tmp_path / "chat")
        assert (restored.messages, restored.tokens) == (chat.messages, tokens)


def test_tokenize_has_the_limit_of_a_message(native, pack):
    native.call("load", pack=pack, options={}, script={})
    with pytest.raises(ContextOverflow, match="Shorten"):
        native.agent.start("tokenize", {"model": native._loaded["handle"], "text": "a " * 2**20}).answer()
