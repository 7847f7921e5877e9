"""Malformed messages on either side of the wire."""

import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from qnn_llama.errors import CacheLost, UsageError
from qnn_llama.runner.remote.agent import HEADER, MAGIC, Agent, frame

MALFORMED = [
    ("format", {}, "unknown variant"),
    ("feed", {"session": 1}, "missing field"),
    ("feed", {"session": 1, "ids": [1], "force": True}, "unknown field"),
    ("feed", {"session": 1, "ids": [-1]}, "can't be read"),
    ("generate", {"session": 1, "prompt": {"song": ""}, "options": {}}, "unknown variant"),
    ("state", 7, "session is closed"),
    ("info", 7, "model is closed"),
    ("load", {"folders": [], "options": {}}, "No folder"),
    ("load", {"folders": ["."], "options": {"heat": 1}}, "heat"),
    ("load", {"folders": ["."], "options": {"soc": float("nan")}}, "Only JSON"),
]


def test_each_malformed_request_is_refused_and_the_agent_goes_on(stand_in):
    with closing(Agent([*stand_in, "agent"], 60)) as agent:
        for name, arguments, problem in MALFORMED:
            with pytest.raises(UsageError, match=problem):
                agent.start(name, arguments).answer()
        for late in (frame(1, b""), frame(2, b"null")):  # a response and a stop, for requests that have ended
            agent.outbox.put(late)
        assert agent.start("close", 7).answer() == {}
        assert agent.alive


@pytest.mark.parametrize(
    "stream",
    [b"not a frame at all\n", MAGIC, frame(1, b'{"close":1}')[:-1], HEADER.pack(MAGIC, 1, 2, 2**31)],
)
def test_input_that_isnt_frames_ends_the_agent_in_order(stand_in, stream):
    done = subprocess.run([*stand_in, "agent"], input=stream, capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"isn't a whole frame" in done.stderr


def scripted(*lines):
    """An agent that follows a script."""
    prelude = "import sys, time, os; say = lambda data: os.write(1, data); hear = lambda: os.read(0, 999)"
    return [sys.executable, "-I", "-S", "-c", "\n".join([prelude, *lines])]


def answer(serial, value):
    return frame(serial, json.dumps({"answer": value}).encode())


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("say(b'WARNING: linker: unused DT entry')", "WARNING.*no reply"),
        (f"hear(); say({answer(7, 'stale')})", "no reply"),
        (f"hear(); say({frame(1, b'[1]')})", "no reply"),
        (f"hear(); say({answer(1, 'cut short')[:-1]})", "stopped"),
        ("sys.exit('Error 1007')", "QNN error 1007: The NPU restarted"),
        ("sys.exit(128 + 11)", "crashed with signal 11"),
        ("sys.exit('library libfoo.so not found')", "(?s)exit status 1.*libfoo.so not found"),
    ],
)
def test_a_reply_that_isnt_the_expected_one_is_never_used(line, problem):
    with pytest.raises(CacheLost, match=problem):
        Agent(scripted(line), 60).start("close", 1).answer()


def test_a_silent_agent_is_given_up():
    with pytest.raises(CacheLost, match=r"no answer in 0\.2 s"):
        Agent(scripted("time.sleep(600)"), 0.2).start("close", 1).answer()


def test_an_interrupted_request_leaves_no_stale_reply():
    interrupt = f"hear(); os.kill(os.getppid(), {signal.SIGINT:d})"
    replies = f"while b'second' not in hear(): pass\nsay({answer(1, 'first') + answer(2, 'second')})"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with closing(Agent(scripted(interrupt, replies), 60)) as agent:
            with pytest.raises(KeyboardInterrupt):
                agent.start("first", 1).answer()
            assert agent.start("second", 1).answer() == "second"
    finally:
        signal.signal(signal.SIGINT, before)
