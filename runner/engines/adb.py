"""The adb engine: the host plans steps, and the agent on the device holds the caches and applies them."""

import itertools
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from qnn_llama.bundle.adapters import FOLDER as ADAPTERS
from qnn_llama.bundle.manifest import cache_encodings, moved_bytes
from qnn_llama.errors import CacheLost, EngineError
from qnn_llama.model.ports import KvCache, State
from qnn_llama.model.steps import CacheEntries, CacheView, Floats, Step, StepResult
from qnn_llama.runner.engines.base import check_adapter, check_step
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.protocol import Description, Request, step_request

_SECONDS = struct.Struct("<d")
_STEP = struct.Struct(
    "<dI"
)  # seconds, and the shortest of the lengths up to the step's end that are all resumable


class AdbEngine:
    """`load_seconds` is the agent's time to load the model, without pushing.

    If `emulated`, the device runs Qualcomm's emulator, and no result claims to have been timed on a device.
    """

    name, settings = "adb", ""

    def __init__(
        self,
        description: Description,
        adapters: Mapping[str, str],
        start_agent: Callable[[], Agent],
        emulated: bool,
        embed: Callable[[Sequence[int]], Floats],  # the host's table, for the text beside an image's rows
    ) -> None:
        self.plan, self.fingerprint, self.binaries = (
            description.plan,
            description.fingerprint,
            description.binaries,
        )
        self.adapters, self.timed_on_device = adapters, not emulated
        self.encodings = cache_encodings(self.binaries)
        self._description, self._start_agent, self._embed = description, start_agent, embed
        self._ids = itertools.count()
        self._abandoned: list[int] = []  # caches that were dropped without being closed
        self._lock = threading.Lock()
        self._closed = False
        self._load()

    def open_cache(self, adapter: str | None = None) -> "AdbCache":
        check_adapter(self, adapter)
        cache = AdbCache(self, number := next(self._ids), adapter)
        weakref.finalize(cache, self._abandoned.append, number)
        return cache

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._embed(tokens)

    def encode_tile(self, patches: Floats) -> Floats:
        reply = self.agent_with_room().request(Request("encode", {}, patches.astype("<f4").tobytes()))
        return np.frombuffer(reply, "<f4", offset=_SECONDS.size).reshape(-1, self.plan.hidden_size)

    def agent_with_room(self) -> Agent:
        """A live agent for a cache to start in. If the last one was lost, another is started."""
        with self._lock:
            if self._closed:
                raise EngineError("The engine is closed. Load the model again.")
            if not self._agent.alive:
                self._agent.close()
                self._load()
            while self._abandoned:
                self._agent.request(Request("close", {"cache": self._abandoned.pop()}))
            return self._agent

    def close(self) -> None:
        self._closed = True
        self._agent.close()

    def _load(self) -> None:
        agent = self._start_agent()
        try:
            reply = agent.request(Request("load", asdict(self._description)))
        except BaseException:
            agent.close()
            raise
        self.load_seconds: float = _SECONDS.unpack(reply)[0]
        self._agent = agent


class AdbCache:
    def __init__(self, engine: AdbEngine, number: int, adapter: str | None) -> None:
        self._engine, self._number = engine, number
        self._adapter_file = adapter and f"{ADAPTERS}/{adapter}.safetensors"
        self._kept: list[KvCache | State] = [
            *engine.plan.caches,
            *engine.plan.states,
        ]  # as the agent numbers them
        self._home: Agent | None = None  # the agent that holds the entries
        self._resumable = range(0)  # as far as the last step told, which spares a request for each token

    def run(self, step: Step) -> StepResult:
        engine = self._engine
        check_step(engine.plan, step)
        self._resumable = range(0)
        reply = self._agent(step.view.length).request(step_request(self._number, step))
        _, shortest = _STEP.unpack_from(reply)
        self._resumable = range(shortest, step.view.length + len(step.tokens) + 1)
        logits = np.frombuffer(reply, "<f4", offset=_STEP.size).reshape(-1, engine.plan.vocabulary).copy()
        return StepResult(logits, moved_bytes(engine.plan, engine.binaries, step))

    def resumable(self, length: int) -> int:
        if length in self._resumable or not (length and self._home and self._home.alive):
            return length  # if the agent is lost, the next step says so
        return int.from_bytes(self._home.request(self._request("resumable", length=length)), "little")

    def read(self, length: int) -> CacheEntries:
        entries = {}
        for lane, kept in enumerate(self._kept):
            shape = kept.shape if isinstance(kept, State) else (kept.heads, -1 if length else 0, kept.size)
            if length:
                reply = self._agent(length).request(self._request("read", lane=lane, length=length))
                encoding = self._engine.encodings[kept.name]
                entries[kept.name] = encoding.decode(np.frombuffer(reply, encoding.dtype).reshape(shape))
            else:  # the agent may not know this cache yet
                entries[kept.name] = np.zeros(shape, np.float32)
        return entries

    def write(self, view: CacheView, entries: CacheEntries) -> None:
        agent, self._resumable = self._agent(0), range(0)
        agent.request(self._request("reset", view=view))
        for lane, kept in enumerate(self._kept):
            if view.length or not isinstance(kept, State):
                codes = self._engine.encodings[kept.name].encode(entries[kept.name])
                end = view.length if isinstance(kept, State) else max(view.length, codes.shape[1])
                agent.request(self._request("write", codes.tobytes(), lane=lane, length=end))

    def close(self) -> None:
        home, self._home = self._home, None
        if home and home.alive:
            with suppress(CacheLost):
                home.request(self._request("close"))

    def _request(self, kind: str, data: bytes = b"", **fields: Any) -> Request:
        return Request(kind, {"cache": self._number, **fields}, data)

    def _agent(self, entries_needed: int) -> Agent:
        if self._home and self._home.alive:
            return self._home
        if self._home and entries_needed:
            raise CacheLost(
                "The agent stopped, or the device was disconnected, and the cache went with it. "
                "Check the cable and try again: the conversation will be restored."
            )
        agent = self._engine.agent_with_room()
        agent.request(self._request("open", adapter=self._adapter_file))
        self._home = agent
        return agent
