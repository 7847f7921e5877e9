"""Runs a pack's graphs through ONNX Runtime, as runner/native/src/npu/ does."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from qnn_llama.bundle.manifest import (
    Binary,
    CompiledGraph,
    CompiledPort,
    Wrapper,
    cache_encodings,
    find_graph,
)
from qnn_llama.bundle.pack import Pack
from qnn_llama.errors import EngineError
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import AS_CODES, Port
from qnn_llama.runner.engines.compiled import input_codes
from qnn_llama.runner.engines.host import Feed
from qnn_llama.runner.remote.qnn_errors import explain_log
from qnn_llama.targets.app.options import NpuOptions
from qnn_llama.targets.app.paths import plugin_folder, without_room
from qnn_llama.targets.app.plugin import REINSTALL, SHARED_MEMORY_OPTION, load_plugin
from qnn_llama.targets.app.power import Power

# In every error by which the plugin gives up on a subsystem restart (SSR), after a recovery of its own.
RESTART_MARKS = ("SSR recovery", "SSR detected")
NO_FALLBACK_MARK = (
    "assigned to the default CPU EP"  # all that ONNX Runtime says when the plugin's set-up fails
)
REUSE_OPTION = "htp_reused_io_limit_mb"
# ONNX Runtime pools a binary's graphs by name for the whole process, until each has been opened.
_LOADING = threading.Lock()
Arrays = dict[str, NDArray[Any]]


class NpuBackend:
    """A step's shards run as one chain if the pack has a wrapper of them all, which gives them one spill buffer.

    After a failure all graphs load anew. The caches lie in this process, so after a restart the call is repeated.
    """

    def __init__(self, pack: Pack, binaries: Sequence[Binary], options: NpuOptions, emulated: bool) -> None:
        self._pack, self._binaries, self._options, self._plugin = (
            pack,
            binaries,
            options,
            load_plugin(emulated),
        )
        self._folder = plugin_folder(pack.path)
        self.cache_encodings, self._chains = cache_encodings(binaries), _chains(pack, binaries)
        given = options.provider_options
        self._allocates = given.get(SHARED_MEMORY_OPTION, "1") == "1" and self._plugin.allocator is not None
        self.shares_memory = self._allocates  # until the NPU refuses to map it
        # The emulator refuses the hint, so it is spared unless it has a FastRPC library to pass for a device.
        self._hints_reuse = (not emulated or self._allocates) and REUSE_OPTION not in given
        self._sessions: dict[Call, Any] = {}
        self._power: Power | None = None
        self._load()

    def allocate(self, size: int, dtype: DTypeLike) -> NDArray[Any]:
        return self._plugin.allocate(size, dtype) if self.shares_memory else np.zeros(size, dtype)

    def run(self, call: Call, feed: Feed) -> dict[Port, NDArray[Any]]:
        """A chain's first call gives the outputs of all, and its others give none."""
        if call not in self._chains:
            return {}
        inputs, outputs, ports = Arrays(), Arrays(), dict[str, CompiledPort]()
        for number, (_, graph) in enumerate(self._chains[call][1]):
            prefix = f"call_{number}_" if number else ""  # as in wrappers.py
            for port in graph.inputs:
                if not (number and port.role in ("hidden", "entries")):
                    inputs[prefix + port.name] = np.ascontiguousarray(input_codes(port, feed(port)))
            for port in graph.outputs:
                ports[prefix + port.name] = port
                outputs[prefix + port.name] = np.empty(port.shape, port.encoding.dtype)
        self._execute(call, inputs, outputs, may_restart=True)
        latest = {(port.role, port.source): name for name, port in ports.items()}
        pairs = ((ports[name], outputs[name]) for name in latest.values())
        return {
            port: codes if port.role in AS_CODES else port.encoding.decode(codes) for port, codes in pairs
        }

    def close(self) -> None:
        if self._power:
            self._power.close()
        with self._plugin.listening():
            while self._sessions:  # a binary's later sessions use what its first one owns
                self._sessions.popitem()

    def _execute(self, call: Call, inputs: Arrays, outputs: Arrays, may_restart: bool) -> None:
        if not self._sessions:
            self._load()
        assert self._power
        sharing = self.shares_memory and any(map(self._plugin.is_shared, inputs.values()))
        with self._plugin.listening() as lines:
            for shares in (True, False) if sharing else (False,):
                lines.clear()
                try:
                    with self._power.during():
                        self._plugin.run(self._sessions[call], inputs, outputs, shares)
                except Exception as error:  # its errors share no narrower class
                    cause = str(error)
                    if restarted := any(mark in cause for mark in RESTART_MARKS):
                        break
                else:
                    self.shares_memory &= shares == sharing
                    return
            what = "The NPU keeps restarting" if restarted else f"The NPU couldn't run {call.graph}"
            failure = self._failure(what, cause, lines, "Try again.")
        self.close()
        if not (restarted and may_restart):
            raise failure
        self._execute(call, inputs, outputs, may_restart=False)

    def _load(self) -> None:
        """On a thread that Ctrl-C doesn't reach, as a load that stopped halfway would leave graphs in the pool."""
        try:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._open_all).result()
        except BaseException:
            self.close()
            raise
        self._power = Power(self._options.power, self._vote)

    def _open_all(self) -> None:
        failure = None
        with _LOADING, _stdout_to_stderr(), self._plugin.listening() as lines:
            for binary in self._binaries:
                # Even after a failure every graph is asked for, so that none stays in the pool.
                for call in (call for call in self._chains if call.stage == binary.stage.name):
                    try:
                        self._sessions[call] = self._open(call, lines)
                    except Exception as error:
                        remedy = (
                            "Check the provider options." if self._options.provider_options else REINSTALL
                        )
                        what = f"QNN couldn't load {binary.file}"
                        failure = failure or self._failure(what, str(error), lines, remedy)
                if failure:
                    raise failure

    def _open(self, call: Call, lines: list[str]) -> Any:
        """Without the hint, QNN counts a cache once for every graph that reads it. Some chips refuse the hint."""
        (wrapper, chain), options = self._chains[call], self._options
        names = [PurePosixPath(binary.file).name for binary, _ in chain]
        model = without_room((self._pack.path / wrapper.file).read_bytes(), names)
        settings = {"session.disable_cpu_ep_fallback": "1", "ep.share_ep_contexts": "1"}
        settings["ep.context_file_path"] = str(self._folder / wrapper.file)  # the binaries lie beside it
        # In microseconds: the CPU must not sleep deeply between two calls.
        provider = {"htp_performance_mode": options.power, "rpc_control_latency": "100"}
        provider |= options.provider_options | {SHARED_MEMORY_OPTION: str(int(self._allocates))}
        if self._hints_reuse:
            hint = {REUSE_OPTION: str(math.ceil(max(_bytes_in_use(binary) for binary, _ in chain) / 2**20))}
            with suppress(Exception):
                return self._plugin.session(model, settings, provider | hint)
            self._hints_reuse = False
        lines.clear()
        return self._plugin.session(model, settings, provider)

    def _vote(self, mode: str) -> None:
        """Only a session that has loaded a binary holds a vote. The others ignore this, and a failure costs speed."""
        with self._plugin.listening():
            for session in self._sessions.values():
                with suppress(Exception):
                    session.set_ep_dynamic_options({"ep.dynamic.qnn_htp_performance_mode": mode})

    def _failure(self, what: str, cause: str, lines: Sequence[str], remedy: str) -> EngineError:
        lines = [line for line in lines if NO_FALLBACK_MARK not in line]
        log = "\n  ".join(lines if lines and NO_FALLBACK_MARK in cause else [*lines, cause])
        advice = explain_log(log, self._pack.manifest.chips[self._binaries[0].soc].hexagon)
        return EngineError(f"{what}:\n  {log}\n{advice[0] if advice else remedy}")


def _chains(
    pack: Pack, binaries: Sequence[Binary]
) -> dict[Call, tuple[Wrapper, list[tuple[Binary, CompiledGraph]]]]:
    """By their first calls."""
    plan, chains = pack.plan, {}
    # Shards may have graphs of the same names.
    wrappers = {(b.stage.name, *wrapper.graphs): wrapper for b in binaries for wrapper in b.wrappers}
    for calls in (*(route.calls for route in plan.steps + plan.heads), plan.encoder):
        whole = calls and (calls[0].stage, *(call.graph for call in calls)) in wrappers
        for chain in [calls] if whole else [(call,) for call in calls]:
            wrapper = wrappers[chain[0].stage, *(call.graph for call in chain)]
            chains[chain[0]] = wrapper, [find_graph(binaries, call) for call in chain]
    return chains


def _bytes_in_use(binary: Binary) -> int:
    """Of its inputs and outputs in one conversation: its largest caches, and every graph's other ports."""

    def size(ports: Sequence[CompiledPort]) -> int:
        return sum(math.prod(port.shape) * np.dtype(port.encoding.dtype).itemsize for port in ports)

    held = [size([p for p in g.inputs if p.role in ("cache", "state", "adapter")]) for g in binary.graphs]
    return sum(size(graph.inputs + graph.outputs) for graph in binary.graphs) - sum(held) + max(held)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The emulator's library prints a line as it loads, which would spoil a program's results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
