"""Several sessions of one model: a system prompt that they share, whose reply goes first, and a model's update."""

import hashlib
import json
from dataclasses import replace

import pytest

from qnn_llama.bundle.chips import CHIPS
from qnn_llama.model.config import Rope
from qnn_llama.targets.native.cargo import SOURCES
from support.stand_in import HashModel, sharing_config, small_config, stateful_config
from support.tiny import byte_tokenizer
from support.tokenizers import ours

OPTIONS = {"max_new_tokens": 8, "temperature": 1, "seed": 1}
PLAIN = {"speculate": False}
LETTERS = {"favourites": [64, 65, 66]}
SYSTEM = "You answer every question in a single short sentence."
OWN_TOKENS = len("Hi" + "E\nSassistant\n")


def write_pack(folder, config=small_config, **settings):
    model = HashModel(
        folder, replace(config(288), ropes=(Rope(4), Rope(2))), contexts=(64, 256), prefill=24, **settings
    )
    for seed, name in enumerate(["mine"] * bool(model.adapter_rank)):
        model.add_adapter(name, seed)
    return model.write_pack(ours(byte_tokenizer()).spec)


def first_reply(both, number, **options):
    both.call("open", session=number, options=options)
    return both.call("generate", session=number, prompt="Hi", options=OPTIONS)["reply"]


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
@pytest.mark.parametrize("config", [small_config, stateful_config, sharing_config])
def test_a_system_prompt_is_prefilled_once(both, config, updater, tmp_path):
    both.call("load", pack=write_pack(tmp_path, config), options={"kv_updater": updater}, script=LETTERS)
    first, other, second = (
        first_reply(both, n, system=text) for n, text in enumerate([SYSTEM, "No.", SYSTEM])
    )
    assert first["tokens"] == second["tokens"]
    assert [each["stats"]["prefill_tokens"] for each in (first, other, second)] == [
        first["stats"]["prompt_tokens"],
        other["stats"]["prompt_tokens"],
        OWN_TOKENS,
    ]


def test_adapters_and_isolated_sessions_keep_apart_and_old_prompts_make_room(both, tmp_path):
    both.call("load", pack=write_pack(tmp_path, adapter_rank=2), options={}, script=LETTERS)
    options = [
        {},
        {"adapter": "mine", "isolated": True},
        {"adapter": "mine"},
        {"adapter": "mine"},
        {"isolated": True},
        *({"system": letter * 60} for letter in "abc"),
        {},
    ]
    replies = [first_reply(both, n, **{"system": SYSTEM} | each) for n, each in enumerate(options)]
    shared = [reply["stats"]["prefill_tokens"] == OWN_TOKENS for reply in replies]
    assert shared == [False, False, False, True, False, False, False, False, False]


def test_a_conversation_outlasts_an_update_of_its_model(both, tmp_path):
    old, new = write_pack(tmp_path / "old"), write_pack(tmp_path / "new", stateful_config)
    manifest = json.loads((new / "pack.json").read_text()) | {"fingerprint": "another"}
    (new / "pack.json").write_text(text := json.dumps(manifest))
    (new / "pack.sha256").write_text(hashlib.sha256(text.encode()).hexdigest())
    both.call("load", pack=old, options={}, script=LETTERS)
    first_reply(both, 0, system=SYSTEM)
    before = both.call("state", session=0)
    both.call("save", session=0, path=tmp_path / "chat")
    both.call("open", session=1, options={})
    both.call("feed", session=1, ids=[1, 2])
    both.call("save", session=1, path=tmp_path / "tokens")

    both.call("load", pack=new, options={}, script=LETTERS)
    both.call("open", session=0, options={})
    both.call("restore", session=0, path=tmp_path / "chat")
    assert "holds only plain tokens" in both.send("restore", session=0, path=tmp_path / "tokens")["message"]
    assert both.call("state", session=0) == before | {"tokens": []}
    restored = both.call("generate", session=0, prompt="More", options=OPTIONS)["reply"]
    both.call("open", session=1, options={})
    whole = [*before["messages"], {"role": "user", "content": "More"}]
    assert (
        restored["tokens"]
        == both.call("generate", session=1, prompt=whole, options=OPTIONS)["reply"]["tokens"]
    )


@pytest.mark.parametrize("ending", ["foreground ends", "cancelled"])
def test_a_background_reply_waits_for_a_foreground_one(native, tmp_path, ending):
    native.call("load", pack=write_pack(tmp_path), options={}, script=LETTERS)
    start, model = native.agent.start, native._loaded["handle"]
    front, back = (
        start("open_session", {"model": model, "options": {"priority": priority}}).answer()["handle"]
        for priority in ("foreground", "background")
    )

    def reply(session):
        request = start(
            "generate", {"session": session, "prompt": {"message": "Hi"}, "options": OPTIONS | PLAIN}
        )
        assert request.receive()[0] == "piece"  # it now waits for an answer to that
        return request

    behind, ahead = reply(back), reply(front)
    behind.respond()
    for _ in range(3):  # the other has all this time to go on, and doesn't
        ahead.respond()
        assert ahead.receive()[0] == "piece"
    assert behind.received.empty()
    if ending == "cancelled":
        start("cancel", back).answer()
    else:
        ahead.respond()
        ahead.answer()
    finished = behind.answer()
    assert (finished["finish_reason"], len(finished["tokens"])) == (
        ("cancelled", 1) if ending == "cancelled" else ("length", 8)
    )


def test_the_runtime_knows_each_chips_other_part_numbers():
    known = json.loads((SOURCES / "src/files/chips.json").read_text())
    assert known == {chip.name: list(chip.other_parts) for chip in CHIPS}
