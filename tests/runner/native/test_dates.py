"""The native runtime keeps a conversation's date. Two zones that are 26 hours apart never show the same day."""

from contextlib import closing
from dataclasses import replace

from support.runners import Native
from support.stand_in import HashModel, small_config
from support.tiny import CHATML, byte_tokenizer
from support.tokenizers import ours


def test_a_saved_session_needs_no_more_prefill_the_next_day(stand_in, monkeypatch, tmp_path):
    tokenizer = ours(byte_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML))
    pack = HashModel(tmp_path / "pack", small_config(288), contexts=(160,)).write_pack(tokenizer.spec)
    prefilled, printed = [], []
    for zone in ("WEST+12", "EAST-14"):
        monkeypatch.setenv("TZ", zone)
        with closing(Native(stand_in)) as native:
            native.call("load", pack=pack, options={}, script={"favourites": [64]})
            new, restored = native.model.session(), native.model.session()
            new.chat("Hello", max_new_tokens=3)
            if not prefilled:
                new.save(tmp_path / "chat")
            restored.restore(tmp_path / "chat")
            prefilled.append(restored.chat("Go on", max_new_tokens=1).stats.prefill_tokens)
            printed += [tokenizer.decode(session.tokens[:11]) for session in (new, restored)]
    assert prefilled[0] == prefilled[1] < 30
    assert printed[0] == printed[1] == printed[3] != printed[2]
    assert (tmp_path / "chat").stat().st_mode & 0o777 == 0o600


def test_a_session_on_a_device_forgets_only_its_date(native, tmp_path):
    tokenizer = ours(byte_tokenizer("{{ strftime_now('%Y') }}" + CHATML))
    pack = HashModel(tmp_path / "pack", small_config(288), contexts=(160,)).write_pack(tokenizer.spec)
    native.call("load", pack=pack, options={}, script={"favourites": [64]})
    native.call("open", session=0, options={})
    chat = native.sessions[0]
    chat.chat("Hello", max_new_tokens=3)
    native.call("request", name="set_state", session=0, state=vars(replace(chat._state, date=0)))
    chat.chat("Go on", max_new_tokens=1)
    before = chat.tokens, chat.messages
    assert tokenizer.decode(chat.tokens[:4]) == "1970"
    chat.forget_date()
    assert (chat.tokens, chat.messages) == before
    chat.chat("And?", max_new_tokens=1)
    assert tokenizer.decode(chat.tokens[:4]) != "1970"
