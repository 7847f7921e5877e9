"""Keeps OpenAI's promise for a strict tool, whose arguments always fit its schema.

A grammar can't hold a reply that may be either free text or a call in the model's own format. So a call is checked
afterwards, and generated again under the schema if it doesn't fit.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qnn_llama.runner.sampling.grammar import Grammar
from qnn_llama.runner.sampling.options import CONSTRAINTS, Options
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.reply import Piece, Stream
from qnn_llama.server.requests import Tool, call_schema


class StrictTools:
    def __init__(self, model: Model, tools: list[Tool]) -> None:
        self._model = model
        self._functions = {tool.function.name: tool.function for tool in tools if tool.function.strict}

    def checked(self, piece: Piece, answer: Callable[..., Stream]) -> Piece:
        """`answer` starts the reply again, with other options."""
        if not (reply := piece.reply):
            return piece
        calls, redone = [], set()
        for call in reply.tool_calls:
            if (name := call["function"]["name"]) not in self._functions or self._fits(call["function"]):
                calls.append(call)
            elif name not in redone:  # a second try would give the same call
                redone.add(name)
                *_, last = answer(**dict.fromkeys(CONSTRAINTS) | {"json_schema": self._schema(name)})
                assert last.reply
                calls += last.reply.tool_calls
                if not last.reply.tool_calls:
                    reply = replace(reply, finish_reason=last.reply.finish_reason)
        return replace(piece, reply=replace(reply, tool_calls=calls))

    def _schema(self, name: str) -> dict[str, Any]:
        return call_schema(0, self._functions[name])

    def _fits(self, function: dict[str, str]) -> bool:
        schema, given = self._schema(function["name"]), json.loads(function["arguments"])
        # The grammar takes keys only in the schema's order.
        order = schema["properties"]["arguments"].get("properties", {})
        arguments = {key: given[key] for key in order if key in given} | given
        text = json.dumps({"name": function["name"], "arguments": arguments}, ensure_ascii=False)
        tokens = self._model.token_trie
        return Grammar(tokens, Options.parse({"json_schema": schema})).accepts(tokens(text))
