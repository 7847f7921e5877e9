"""The trained SmolLM2-135M, which is downloaded: its quality on the CPU, and a long chat in both runners."""

import json

import jsonschema
import pytest

import qnn_llama
from support.native import pack_for_app

pytestmark = pytest.mark.slow_build
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid", "Germany": "Berlin"}
CAPITALS |= {"Egypt": "Cairo", "Russia": "Moscow", "Greece": "Athens", "Norway": "Oslo"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return qnn_llama.export(
        soc="cpu", context=160, prefill=64, output=tmp_path_factory.mktemp("trained") / "bundle"
    )


def test_the_native_runtime_gives_pythons_tokens_over_ten_turns(trained, both_on, tmp_path):
    both = both_on(pack_for_app(trained, tmp_path / "pack"), system="Answer briefly.", overflow="slide")

    def ask(text, session=0, **options):
        options = {"max_new_tokens": 24, "temperature": 0} | options
        return both.call("generate", session=session, prompt=text, options=options)["reply"]

    for turn, (country, capital) in enumerate(CAPITALS.items()):
        if turn == 2:
            ask("Write a poem about the sea.", temperature=0.8, seed=1)
            assert both.call("undo", session=0) == "Write a poem about the sea."
        if turn == 6:  # each runner goes on from the other's file, in a new session
            both.call("save", session=0, path=tmp_path / "saved")
            both.call("close", session=0)
            both.call("open", session=0, options={"overflow": "slide"})
            both.call("restore", session=0, path=tmp_path / "saved")
        reply = ask(f"What is the capital of {country}?")
        assert capital in reply["text"] and reply["engine"] == "cpu"
    jsonschema.validate(
        json.loads(ask("Describe that city as JSON.", json_schema=SCHEMA, max_new_tokens=60)["text"]), SCHEMA
    )
    state = both.call("state", session=0)
    assert state["dropped_tokens"] > 0 and len(state["messages"]) == 21
