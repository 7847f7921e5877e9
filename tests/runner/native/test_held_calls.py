"""Calls that a grammar holds on both runners: with slips, with huge schemas, and with numbers beyond 64 bits."""

import json

import pytest

from qnn_llama.errors import UsageError
from support.stand_in import HashModel, small_config
from support.tiny import byte_tokenizer
from support.tokenizers import ours
from support.tool_calls import WRITERS, taking, tool

TWO = tool({"properties": {"a": {"type": "string"}, "b": {"enum": ["low"]}}, "required": ["a", "b"]})


def load(both, folder, pieces=()):
    tokenizer = byte_tokenizer(WRITERS["qwen3.5"][0])
    tokenizer.add_tokens(list(pieces))
    pack = HashModel(folder / "pack", small_config(288), contexts=(160,)).write_pack(ours(tokenizer).spec)
    both.call("load", pack=pack, options={}, script={})
    both.call("open", session=0, options={})
    return tokenizer


@pytest.mark.parametrize(
    ("values", "choice"),
    [("x\n<parameter=b>\nlow\n</parameter>\n", None), ("x\n<parameter=b>\nlow\n", "required")],
)
def test_a_held_call_may_lack_the_end_of_a_value(both, tmp_path, values, choice):
    pieces = ["<tool_call>\n<function=f>\n<parameter=a>\n", values, "</function>", "\n</tool_call>"]
    ids = load(both, tmp_path, pieces).convert_tokens_to_ids([*pieces, "<|im_end|>"])
    # Each is the first choice in turn, as the penalty takes those that were said. The prompt has the last.
    bias = dict(zip(map(str, ids), (4000, 3000, 2000, 1000, 10_000), strict=True))
    options = {"tools": [TWO], "tool_choice": choice, "logit_bias": bias, "repetition_penalty": 100}
    reply = both.call("generate", session=0, prompt="Hi", options=options | {"max_new_tokens": 9})["reply"]
    assert (reply["text"], reply["finish_reason"]) == ("".join(pieces), "stop")
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {"a": "x", "b": "low"}


def test_thousands_of_parts_that_share_a_key_are_held(both, tmp_path):
    load(both, tmp_path)
    part = {
        "type": "object",
        "properties": {"a": {"const": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }
    options = {"tools": [tool({"allOf": [part] * 3000})], "tool_choice": "f"}
    reply = both.call("generate", session=0, prompt="Hi", options=options)["reply"]
    assert reply["tool_calls"][0]["function"]["arguments"] == '{"a": 1}'


def called_with(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ({"message": "Hi"}, {"tools": [taking({"const": 2**64 + 1})]}),
        ({"message": "Hi"}, {"template_args": {"a": 2**64 + 1}}),
        (called_with({"a": 2**64 + 1}), {}),
        (called_with(json.dumps({"a": 2**64 + 1})), {}),
    ],
)
def test_the_runtime_refuses_an_integer_that_it_would_round(both, tmp_path, prompt, options):
    load(both, tmp_path)
    with pytest.raises(UsageError, match=f"{2**64 + 1} .* as a string"):
        both.native._request("generate", 0, prompt=prompt, options=options | {"max_new_tokens": 1})
