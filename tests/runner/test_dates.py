"""A template that prints the date, as Llama 3.2's does, before everything that a cache holds."""

from datetime import datetime
from unittest.mock import Mock

import openai
import pytest

from qnn_llama.runner.session.model import HostModel
from qnn_llama.runner.session.state import State
from qnn_llama.text.template import wall_clock
from support import tiny
from support.serving import ask, serving
from support.templates import model_with

DATED = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        monkeypatch.setattr(
            "qnn_llama.text.template.datetime", Mock(now=lambda: datetime(2030, 1, day, 23, 59))
        )

    set_day(1)
    return set_day


@pytest.fixture
def model(checkpoint):
    return model_with(checkpoint, DATED)


def printed_date(model, session):
    return model.tokenizer.decode(session.tokens[:11])


def test_a_saved_session_needs_no_more_prefill_the_next_day(model, set_day, tmp_path):
    session, prefilled = model.session(system="Be brief."), []
    session.chat("Hello", max_new_tokens=3)
    session.save(tmp_path / "chat")
    for day in (1, 2):
        set_day(day)
        restored = model.session()
        restored.restore(tmp_path / "chat")
        stats = restored.chat("Go on", max_new_tokens=1).stats
        prefilled.append(stats.prefill_tokens)
        assert printed_date(model, restored) == "01 Jan 2030"
    assert prefilled[0] == prefilled[1] < stats.prompt_tokens - 40


def test_a_new_conversation_gets_todays_date(model, set_day):
    session = model.session()
    session.chat("Hello", max_new_tokens=1)
    set_day(2)
    session.chat([{"role": "user", "content": "Something else"}], max_new_tokens=1)
    assert printed_date(model, session) == "02 Jan 2030"
    set_day(3)
    session.reset()
    session.chat("Something else", max_new_tokens=1)
    assert printed_date(model, session) == "03 Jan 2030"


def test_a_packs_system_prompt_stays_prefilled(model, set_day, tmp_path):
    ids = model.conversation([{"role": "system", "content": "Be brief."}]).encode(add_generation_prompt=False)
    model.save_system_prompt("Be brief.", ids, wall_clock(), tmp_path / "system")
    set_day(2)
    packed = HostModel(model.engine, model.tokenizer.spec, system_session=tmp_path / "system")
    stats = packed.session().chat("Hello", max_new_tokens=1).stats
    assert stats.prefill_tokens == stats.prompt_tokens - len(ids)
    (other := packed.session(system="Be kind.")).chat("Hello", max_new_tokens=1)
    assert printed_date(model, other) == "02 Jan 2030"
    system = State([{"role": "system", "content": "Be brief."}])
    assert packed.dated(system, None).date < packed.dated(system, "mine").date == wall_clock()


def test_the_server_gives_an_old_conversation_todays_date(model, set_day):
    with serving(model, caches=1) as client:
        ask(client)
        set_day(2)
        assert ask(client).usage.prompt_tokens_details.cached_tokens == len("0")


def test_a_request_that_is_refused_leaves_the_servers_cache_to_be_found(model, set_day):
    start = [{"role": "user", "content": "Hello " * 10}, {"role": "assistant", "content": "Hi"}]

    def ask_after_start(text):
        return ask(client, messages=[*start, {"role": "user", "content": text}])

    with serving(model) as client:
        ask(client, start[0]["content"])
        with pytest.raises(openai.BadRequestError):
            ask_after_start("a" * 300)
        assert ask_after_start("Go on").usage.prompt_tokens_details.cached_tokens > 60
