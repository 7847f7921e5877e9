"""The two runners behind one set of JSON commands, which runner/native/examples/stand-in/drive.rs lists.

A result is {"value": ...} or {"error": the kind, "message": ...}.
"""

import json
import subprocess
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from pydantic import TypeAdapter

import qnn_llama
from qnn_llama.errors import BundleError, ContextOverflow, EngineError, UsageError
from qnn_llama.targets.app import npu
from qnn_llama.text.spec import Chat
from qnn_llama.text.tokenizer import Tokenizer
from qnn_llama.text.tool_calls import split_calls
from support.stand_in import hash_graph

KINDS = {ContextOverflow: "ContextOverflow", BundleError: "Pack", EngineError: "Engine", UsageError: "Usage"}


class Runner:
    def call(self, command, /, **fields):
        """The value of a command that must succeed."""
        result = self.send(command, **fields)
        assert "error" not in result, result
        return result["value"]


class Native(Runner):
    def __init__(self, stand_in):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([*stand_in, "drive"], encoding="utf-8", **pipes)

    def send(self, command, /, **fields):
        print(json.dumps({command: fields}, default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the runtime ended with status {self._process.wait()}"
        return json.loads(line)

    def close(self):
        self._process.communicate()


class Reference(Runner):
    """Python's sessions, on the npu engine with the hash in place of ONNX Runtime."""

    def __init__(self):
        self._sessions, self._images = {}, {}

    def send(self, command, /, **fields):
        try:
            return json.loads(json.dumps({"value": getattr(self, f"_{command}")(**fields)}))
        except tuple(KINDS) as error:
            kind = next(name for base, name in KINDS.items() if isinstance(error, base))
            return {"error": kind, "message": str(error)}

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
        return split_calls(text, tools, self._text.conventions.calls)

    def _load(self, pack, options, script):
        graphs = SimpleNamespace(execute=partial(hash_graph, **script), close=lambda: None)
        with patch.object(npu, "_Graphs", lambda *_: graphs):
            self._model = qnn_llama.load(pack, **options)

    def _open(self, session, options):
        self._sessions[session] = self._model.session(**options)

    def _add_image(self, session, image):
        pixels = np.fromfile(image["file"], np.uint8).reshape(image["shape"])
        (message,) = self._sessions[session]._images.attach(
            [{"content": [{"type": "image", "image": pixels}]}]
        )
        self._images[key := message["content"][0]["id"]] = pixels
        return key

    def _generate(self, session, prompt, options, raw=False, cancel_after=None):
        chat, pieces = self._sessions[session], []
        if "images" in options:
            options = options | {"images": [self._images[key] for key in options["images"]]}
        for piece in (chat.stream_completion if raw else chat.stream)(prompt, **options):
            if piece.text or piece.reasoning or piece.logprobs:
                pieces.append({k: v for k, v in asdict(piece).items() if k != "reply"})
                if cancel_after == len(pieces):
                    chat.cancel()
        return {"reply": asdict(piece.reply), "pieces": pieces}

    def _feed(self, session, ids):
        return self._sessions[session].feed(ids).tolist()

    def _undo(self, session):
        return self._sessions[session].undo()

    def _reset(self, session):
        self._sessions[session].reset()

    def _save(self, session, path):
        self._sessions[session].save(path)

    def _restore(self, session, path):
        self._sessions[session].restore(path)

    def _state(self, session):
        chat = self._sessions[session]
        return {"messages": chat.messages, "tokens": chat.tokens, "dropped_tokens": chat.dropped_tokens}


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
    return np.float32(result["value"]).tolist() if command == "feed" else result["value"]


def _assert_equal(ours, theirs, place):
    """But for times, the random ids of tool calls, and the last digits of logprobs."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), f"{place} differs in {ours.keys() ^ theirs.keys()}"
        for key in (key for key in ours if not key.endswith("_seconds") and key != "id"):
            _assert_equal(ours[key], theirs[key], f"{place}.{key}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            _assert_equal(*pair, f"{place}[{index}]")
    else:
        close = place.endswith(".logprob") and isinstance(ours, float) and abs(ours - theirs) < 1e-5
        assert close or ours == theirs, f"{place} is {ours!r}, and in Python {theirs!r}"
