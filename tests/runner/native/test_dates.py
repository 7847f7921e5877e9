"""The native runtime keeps a conversation's date. Two zones that are 26 hours apart never show the same day."""

from contextlib import closing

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
