"""One suite for the sessions of both runners: the cases of sessions.yaml, and random ones of the same form."""

import json
import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import jsonschema
import pytest
import tokenizers
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from qnn_llama.model.config import Rope
from qnn_llama.runner.engines.policies import POLICIES
from qnn_llama.text.spec import Generation
from support.stand_in import HashModel, sharing_config, small_config, stateful_config
from support.templates import HERMES, MAY_THINK, MUST_THINK
from support.tiny import CHATML, byte_tokenizer
from support.tokenizers import ours, sentencepiece_style
from support.tool_calls import BOUNDED, WRITERS, ZOD, Ticket, taking, tool

CASES = yaml.safe_load(Path(__file__).with_name("sessions.yaml").read_text("utf-8"))
LONG_ROPE = Rope(
    2, kind="longrope", original_max_position_embeddings=50, short_factor=(1.5,), long_factor=(4.0,)
)
SIZES = {"contexts": (64, 160), "prefill": 24}


TAGS = ["<think>", "</think>"]


def thinker(template, special=True, **changes):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(TAGS, special_tokens=special)
    return replace(ours(tokenizer).spec, **changes)


def caller(family):
    """Its opening is one token, so that a random reply comes to a call."""
    template, special = WRITERS[family]
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([opening for opening in OPENINGS if opening not in special])
    return ours(tokenizer).spec, {"contexts": (64, 400)}


OPENINGS = ["<tool_call>", "<|tool_call>", "<|tool_call_start|>", "[TOOL_CALLS]"]
OPENINGS += ["So [f(", "<function=f>", ' name="f">', '{"name": "f", "parameters"']
# Each model that a case can name: its tokenizer, and the settings of its hashes.
MODELS = {
    "bytes": lambda: (ours(byte_tokenizer()).spec, {"chained": True}),
    "sentencepiece": lambda: (
        ours(sentencepiece_style("first")).spec,
        {"activations": "uint8", "embedding": "blocks"},
    ),
    "may think": lambda: (thinker(MAY_THINK), {"cache": "uint16"}),
    "must think": lambda: (thinker(MUST_THINK, special=False), {}),
    "spells its tags": lambda: (ours(byte_tokenizer(MAY_THINK)).spec, {}),
    "tools": lambda: (ours(byte_tokenizer(HERMES)).spec, {"contexts": (320,)}),
    "convolutions": lambda: (ours(byte_tokenizer()).spec, {"config": stateful_config(288, "convolution")}),
    "states": lambda: (ours(byte_tokenizer()).spec, {"config": stateful_config(288)}),
    "a shared ring": lambda: (
        ours(byte_tokenizer()).spec,
        {"config": sharing_config(288), "contexts": (32, 64, 160), "chained": True},
    ),
    "no decode graph": lambda: (ours(byte_tokenizer()).spec, {"narrowest": 2}),
    "a table": lambda: (ours(byte_tokenizer()).spec, {"table_of": (64, 65, 66, 220)}),
    "a draft model": lambda: (ours(byte_tokenizer()).spec, {"draft": {"config": sharing_config(256)}}),
    "every shortcut": lambda: (
        ours(byte_tokenizer()).spec,
        {"table_of": (64, 65), "draft": {"config": small_config(288), "prefill": 16}},
    ),
    "adapters": lambda: (ours(byte_tokenizer()).spec, {"adapter_rank": 2}),
    "generation config": lambda: (
        thinker(CHATML, generation=Generation(("bab",), {64: -1e9}, {"temperature": 2, "top_k": 3}, 40)),
        {},
    ),
} | {family: partial(caller, family) for family in WRITERS}


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    return cache(lambda name: Pack(tmp_path_factory.mktemp("model"), *MODELS[name]()))


class Pack:
    def __init__(self, folder, spec, hashes):
        self.folder, self._tokenizer = folder, tokenizers.Tokenizer.from_str(spec.tokenizer_json)
        if "draft" in hashes:
            hashes = hashes | {"draft": HashModel(folder / "pack" / "draft", **SIZES | hashes["draft"])}
        model = HashModel(folder / "pack", **{"config": small_config(288, LONG_ROPE)} | SIZES | hashes)
        for seed, name in enumerate(("first", "second") if model.adapter_rank else ()):
            model.add_adapter(name, seed)
        model.write_pack(spec)

    def play(self, both, case, updater):
        ids = [self._tokenizer.encode(text, add_special_tokens=False).ids for text in case.get("says", [])]
        script = {"favourites": sorted({token for each in ids for token in each})}
        both.call("load", pack=self.folder / "pack", options={"kv_updater": updater}, script=script)
        both.call("open", session=0, options={})
        for path in self.folder.glob("saved.*"):
            path.unlink()
        for command in case["commands"]:
            yield command, self._carry_out(both, command)
            both.call("state", session=0)

    def _carry_out(self, both, command):
        name, argument = next(item for item in command.items() if item[0] not in ("options", "cancel_after"))
        if name in ("chat", "complete"):
            fields = {"options": command.get("options", {}), "cancel_after": command.get("cancel_after")}
            return both.send("generate", session=0, prompt=argument, raw=name == "complete", **fields)
        if name in ("save", "restore"):
            return both.send(name, session=0, path=self.folder / f"saved.{argument}")
        if name == "logits":
            return both.send(name, ids=argument)
        if name == "branch":  # goes on in a copy
            both.call("open", session=1, options=argument)
            both.call("copy_from", session=1, other=0)
            for runner in (both.native, both.reference):
                runner.sessions[0] = runner.sessions.pop(1)
            return {}
        keys = {"open": "options", "feed": "ids", "score": "prompt", "assign": "messages"}
        fields = {keys[name]: argument} if name in keys else {}
        return both.send(name, session=0, **fields)


def facts(reply):
    return reply | {
        "speculated": any(calls["head_rows"] > 1 for calls in reply["stats"]["calls"]),
        "asked_the_draft_model": reply["stats"]["draft_calls"] > 0,
        "slid": reply["dropped_tokens"] > 0,
        "reasoned": bool(reply["reasoning"]),
        "calls": len(reply["tool_calls"]),
    }


@pytest.mark.parametrize("updater", ["smart_mask", "shift_pointer"])
@pytest.mark.parametrize("name", CASES)
def test_case(both, packs, name, updater):
    for command, result in packs(CASES[name].get("model", "bytes")).play(both, CASES[name], updater):
        assert result.get("error") == command.get("error"), (command, result)
        for key, expected in command.get("expect", {}).items():
            assert facts(result["value"]["reply"])[key] == expected, (command, result)


TEXT = st.lists(st.sampled_from([*"ab é\n", "<s>", "<|im_end|>", "ab ab ab "]), max_size=8).map("".join)
OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.sampled_from([1, 2, 7, 30]), "seed": st.integers(0, 9)},
    optional={
        "temperature": st.sampled_from([0.5, 2]),
        "top_k": st.just(3),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.3),
        "stop": st.sampled_from(["ab", ["bb", "a a"], "a</think>"]),
        "regex": st.sampled_from([None, None, "[ab]+ (é|a)"]),
        "json_schema": st.sampled_from([None, None, None, BOUNDED, {"type": "array", "maxItems": 2}]),
        "frequency_penalty": st.sampled_from([None, 0.3]),
        "logprobs": st.sampled_from([None, 2]),
        "reasoning_budget": st.sampled_from([None, None, 0, 3]),
        "skip_special_tokens": st.booleans(),
        "speculate": st.booleans(),
    },
)
EXTRAS = {"options": OPTIONS, "cancel_after": st.sampled_from([None, None, 1, 4])}
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "developer", "user", "assistant"]), "content": TEXT}
    )
    | st.sampled_from(
        [
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "f", "arguments": '{"a": [1.0, "é"]}'}}],
            },
            {"role": "tool", "content": [{"type": "text", "text": "b"}]},
        ]
    ),
    min_size=1,
    max_size=4,
)
SESSIONS = st.fixed_dictionaries({"overflow": st.sampled_from(["slide", "error"])}, optional={"system": TEXT})
COMMANDS = st.one_of(
    st.fixed_dictionaries({"chat": TEXT, **EXTRAS}),
    st.fixed_dictionaries({"chat": TEXT, **EXTRAS}),
    st.fixed_dictionaries({"chat": MESSAGES, **EXTRAS}),
    st.fixed_dictionaries({"assign": MESSAGES}),
    st.fixed_dictionaries({"complete": TEXT, **EXTRAS}),
    st.fixed_dictionaries({"feed": st.lists(st.integers(0, 287), min_size=1, max_size=30)}),
    st.sampled_from([{"undo": None}, {"undo": None}, {"reset": None}]),
    st.sampled_from([{"branch": {}}, {"score": "ab ab"}, {"logits": list(range(30))}, {"assign": []}]),
    st.sampled_from([{"save": 0}, {"save": 1}, {"restore": 0}, {"restore": 1}]),
)
SAYS = st.sampled_from([["a", "b"], ["a", " ", "é", "\n", *TAGS], ["a", "b", "<|im_end|>", "</s>"], []])


@pytest.mark.parametrize(
    "name",
    [
        "bytes",
        "sentencepiece",
        "may think",
        "must think",
        "states",
        "a shared ring",
        "no decode graph",
        "a table",
        "a draft model",
        "every shortcut",
    ],
)
def test_random_sequences_of_chat_undo_cancel_save_and_restore(both, packs, name):
    @settings(max_examples=int(os.environ.get("CONFORMANCE_EXAMPLES", 15)), phases=[Phase.generate])
    @given(SAYS, SESSIONS, st.lists(COMMANDS, min_size=6, max_size=14), st.sampled_from(list(POLICIES)))
    def check(says, session, commands, updater):
        list(packs(name).play(both, {"says": says, "commands": [{"open": session}, *commands]}, updater))

    check()


PARAMETERS = [BOUNDED, ZOD, Ticket.model_json_schema(), None]
PARAMETERS += [
    taking(schema)["function"]["parameters"]
    for schema in (
        {"oneOf": [{"$ref": "#/$defs/level"}, {"type": "null"}]},
        {"type": "string", "maxLength": 2, "format": "path"},
        {"type": "array", "prefixItems": [{"const": 'a"$n/'}, {"enum": [1.5, True]}], "items": False},
        {"type": "object", "additionalProperties": {"const": 1}, "required": ["b"], "maxProperties": 1},
    )
]
CALLING = st.fixed_dictionaries(
    {
        "tools": st.lists(st.sampled_from(PARAMETERS), min_size=1, max_size=2).map(
            lambda schemas: list(map(tool, schemas, "fg"))
        ),
        "tool_choice": st.sampled_from([None, "auto", "required", "required", "f", "none"]),
        "max_new_tokens": st.sampled_from([20, 80]),
        "json_schema": st.sampled_from([None, None, None, {"const": [1]}]),
        "temperature": st.sampled_from([0, 2]),
        "seed": st.integers(0, 9),
        "speculate": st.booleans(),
    }
)


@pytest.mark.parametrize("family", WRITERS)
def test_random_tools_and_choices(both, packs, family):
    says, fitting = [*OPENINGS, *WRITERS[family][1], "a"], {"tools": [tool(BOUNDED)], "tool_choice": "f"}

    def calls(commands):
        for command, result in packs(family).play(both, {"says": says, "commands": commands}, "smart_mask"):
            schemas = {
                each["function"]["name"]: each["function"]["parameters"]
                for each in command["options"]["tools"]
            }
            for call in result["value"]["reply"]["tool_calls"]:
                jsonschema.validate(
                    json.loads(call["function"]["arguments"]), schemas[call["function"]["name"]] or {}
                )
                yield call

    @settings(max_examples=int(os.environ.get("CONFORMANCE_EXAMPLES", 15)) // 3, phases=[Phase.generate])
    @given(MESSAGES, CALLING)
    def check(messages, options):
        list(calls([{"chat": messages, "options": options}]))

    assert len(list(calls([{"chat": "Hi", "options": fitting}]))) == 1
    check()


def test_a_long_chain_of_references_and_a_huge_message_dont_end_the_process(both, packs):
    def chain(length):
        steps = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
        return {"json_schema": {"$ref": "#/$defs/0", "$defs": steps | {str(length): {"const": 1}}}}

    commands = [
        {"complete": "x", "options": chain(390)},
        {"complete": "x", "options": chain(1000)},
        {"chat": "a" * 2**21},
    ]
    results = [result for _, result in packs("bytes").play(both, {"commands": commands}, "smart_mask")]
    assert [result.get("error") for result in results] == [None, "Usage", "ContextOverflow"]


@pytest.mark.parametrize("runner", ["reference", "native"])
def test_a_draft_model_catches_up_before_the_first_token_unless_cancelled(both, packs, tmp_path, runner):
    runner, text = getattr(both, runner), "abcdefghij" * 10
    runner.call("load", pack=packs("a draft model").folder / "pack", options={}, script={"favourites": [64]})
    (first := runner.model.session()).complete(text, max_new_tokens=1)
    first.save(tmp_path / "chat")

    def stats(cancel_at_once):
        (chat := runner.model.session()).restore(tmp_path / "chat")
        stream = chat.stream_completion(text + "k", max_new_tokens=20)
        if cancel_at_once:
            chat.cancel()
        for piece in stream:  # noqa: B007
            chat.cancel()
        return piece.reply.stats

    # A saved session has only the model's cache, so the draft model has the whole text to read.
    at_first_token = stats(cancel_at_once=False)
    assert (at_first_token.generated_tokens, at_first_token.prefill_calls) == (1, 1)
    assert at_first_token.draft_calls >= len(text) // SIZES["prefill"]
    assert stats(cancel_at_once=True).draft_calls == 0
