"""The two runners behind one set of commands: Python's own sessions, and the native runtime's through its agent.

A result is {"value": ...} or {"error": the kind, "message": ...}.
"""

import json
import re
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from pydantic import TypeAdapter

import qnn_llama
from qnn_llama.bundle.pack import Pack
from qnn_llama.errors import BundleError, CacheLost, ContextOverflow, EngineError, UsageError
from qnn_llama.runner.engines.compiled import CompiledBackend
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.model import RemoteModel
from qnn_llama.targets.app import engines
from qnn_llama.text.spec import Chat
from qnn_llama.text.tokenizer import Tokenizer
from qnn_llama.text.tool_calls import parameters_of, split_calls
from support.stand_in import hash_graph

KINDS = {ContextOverflow: "ContextOverflow", BundleError: "Pack", EngineError: "Engine", UsageError: "Usage"}
# Of runner/native/examples/stand-in/probe.rs.
PROBES = (
    "script",
    "counts",
    "resume",
    "tokenizer",
    "encode",
    "decode",
    "encode_chat",
    "split_calls",
    "cut_image",
)


def plain(value):
    return json.loads(json.dumps(value, default=str))


class Runner:
    """The commands of sessions, in the public API. A subclass loads `model`."""

    def __init__(self):
        self.sessions = {}

    def send(self, command, /, **fields):
        try:
            return plain({"value": getattr(self, f"_{command}")(**fields)})
        except CacheLost:
            raise
        except tuple(KINDS) as error:
            kind = next(name for base, name in KINDS.items() if isinstance(error, base))
            return {"error": kind, "message": str(error)}

    def call(self, command, /, **fields):
        """The value of a command that must succeed."""
        result = self.send(command, **fields)
        assert "error" not in result, result
        return result["value"]

    def _open(self, session, options):
        self.sessions[session] = self.model.session(**options)

    def _generate(self, session, prompt, options, raw=False, cancel_after=None):
        chat, pieces = self.sessions[session], []
        for piece in (chat.stream_completion if raw else chat.stream)(prompt, **options):
            if piece.text or piece.reasoning or piece.logprobs:
                pieces.append({k: v for k, v in asdict(piece).items() if k != "reply"})
                if cancel_after == len(pieces):
                    chat.cancel()
        return {"reply": asdict(piece.reply), "pieces": pieces}

    def _feed(self, session, ids):
        return self.sessions[session].feed(ids).tolist()

    def _score(self, session, prompt):
        return [asdict(each) for each in self.sessions[session].score(prompt, 2)]

    def _logits(self, ids):
        return self.model.logits(ids).tolist()

    def _undo(self, session):
        return self.sessions[session].undo()

    def _reset(self, session):
        self.sessions[session].reset()

    def _assign(self, session, messages):
        self.sessions[session].messages = messages

    def _copy_from(self, session, other):
        self.sessions[session].copy_from(self.sessions[other])

    def _save(self, session, path):
        self.sessions[session].save(path)

    def _restore(self, session, path):
        self.sessions[session].restore(path)

    def _close(self, session):
        self.sessions.pop(session).close()

    def _state(self, session):
        chat = self.sessions[session]
        return {"messages": chat.messages, "tokens": chat.tokens, "dropped_tokens": chat.dropped_tokens}


class Native(Runner):
    """The adb engine's client, on the stand-in's agent. Several models can be open in it at once."""

    def __init__(self, stand_in):
        super().__init__()
        self.agent = Agent([*stand_in, "agent"], 600)
        for name in PROBES:
            setattr(self, f"_{name}", partial(self._probe, name))

    def close(self):
        self.agent.close()

    def _probe(self, name, data=b"", **fields):
        return self.agent.start("probe", {name: plain(fields)}, data).answer()

    def _load(self, pack, options, script=None):
        """The runtime opens the pack before Python does, so a refusal is its own. No script means the emulator."""
        self._probe("script", script=script)
        self._loaded = self.agent.start("load", plain({"folders": [pack], "options": options})).answer()
        self._pack = pack
        vars(self).pop("model", None)
        return self._loaded["info"]

    @cached_property
    def model(self):
        pack, current = Pack(self._pack), (self.agent, self._loaded["handle"])
        connection = SimpleNamespace(current=lambda: current, info=self._loaded["info"], close=lambda: None)
        return RemoteModel(pack, pack.adapters.checksums(), connection)

    def _generate(self, session, prompt, options, raw=False, cancel_after=None):
        """The client finds many mistakes itself. An app has no client, so the runtime must refuse them too."""
        try:
            result = super()._generate(session, prompt, options, raw, cancel_after)
        except (UsageError, ContextOverflow) as refusal:
            if "images" not in options:
                form = [["messages", "message"], ["ids", "text"]][raw][isinstance(prompt, str)]
                with pytest.raises(type(refusal)):
                    self._request("generate", session, prompt={form: prompt}, options=options)
            raise
        return result | {"reply": result["reply"] | {"engine": self._loaded["info"]["engine"]}}

    def _request(self, name, session, data=b"", **fields):
        """Past the client."""
        return self.agent.start(name, {"session": self.sessions[session]._handle, **fields}, data).answer()


class Reference(Runner):
    """Python's sessions, on the npu engine with the hash in place of ONNX Runtime."""

    def _tokenizer(self, file, chat):
        self._text = Tokenizer(
            TypeAdapter(Chat).validate_python(chat).with_tokenizer(file.read_text("utf-8"))
        )

    def _encode(self, text, special):
        return self._text.encode(text, special=special)

    def _decode(self, ids):
        return self._text.decode(ids)

    def _encode_chat(self, messages, generation_prompt, tools, template_args, continues):
        return self._text.encode_chat(
            messages, generation_prompt, tools, template_args, continue_final_message=continues
        )

    def _split_calls(self, text, tools):
        return split_calls(text, parameters_of(tools), self._text.conventions.calls)

    def _load(self, pack, options, script):
        def hashing(_, binaries, *settings):
            backend = CompiledBackend(binaries, partial(hash_graph, **script), lambda: None)
            backend.allocate = np.zeros
            return backend

        with patch.object(engines, "NpuBackend", hashing):
            self.model = qnn_llama.load(pack, **options)


class Both(Runner):
    """Sends each command to both runners, and requires equal results. Each restores what the other saved."""

    def __init__(self, native):
        self.native, self.reference = native, Reference()

    def send(self, command, /, **fields):
        theirs = ours = fields
        if command in ("save", "restore"):
            files = [fields | {"path": Path(f"{fields['path']}.{runner}")} for runner in ("python", "native")]
            theirs, ours = files if command == "save" else reversed(files)
        expected, result = self.reference.send(command, **theirs), self.native.send(command, **ours)
        _assert_equal(_comparable(command, result), _comparable(command, expected), f"{command} {fields}: ")
        return result


def _comparable(command, result):
    """An error's wording may differ."""
    if "error" in result or command == "load":
        return result.get("error") and {"error": result["error"]}
    return result["value"]


def _assert_equal(ours, theirs, place):
    """But for times, the random ids of tool calls, and the last digits of logprobs."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{place} differs in {ours.keys() ^ theirs.keys()}"
        for key in (key for key in ours if not re.fullmatch("(?!estimated).*_seconds|id", key)):
            _assert_equal(ours[key], theirs[key], f"{place}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            _assert_equal(*pair, f"{place}[{index}]")
    else:
        close = place.endswith(".logprob") and isinstance(ours, float) and abs(ours - theirs) < 1e-5
        assert close or ours == theirs, f"{place} is {ours!r}, and in Python {theirs!r}"
