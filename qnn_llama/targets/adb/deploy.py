"""Puts a bundle and the agent on a phone, and starts the agent there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from qnn_llama.bundle import TABLES_FILE, Bundle
from qnn_llama.bundle.adapters import FOLDER as ADAPTERS
from qnn_llama.bundle.manifest import Binary, CompiledPort
from qnn_llama.bundle.weights import EMBEDDING_FILE
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.adb import AdbEngine
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.protocol import Description
from qnn_llama.targets.adb.build import AGENT, android_agent, host_agent
from qnn_llama.targets.adb.checks import Phone, check_chip, check_memory
from qnn_llama.targets.adb.device import HOME, find_device, quoted
from qnn_llama.targets.adb.push import Upload, folder_name, push
from qnn_llama.targets.adb.sdk import agent_libraries, library_paths
from qnn_llama.targets.native.libraries import host_libraries

# For one request. The emulator takes minutes over a prefill that a phone does in a second.
PHONE_SECONDS, EMULATOR_SECONDS = 180, 4 * 3600


class Deployment:
    """Everything that can be checked without pushing is checked when this is made."""

    def __init__(self, bundle: Bundle, serial: str | None, progress: Progress) -> None:
        self.phone = phone = Phone.ask(find_device(serial))
        if phone.chip and phone.chip.name in bundle.socs:
            bundle = bundle.for_chip(phone.chip)
        check_chip(phone, bundle.chip, bundle.path, progress)
        self._hexagon, self._progress = bundle.chip.hexagon, progress
        self._folder = HOME / "models" / folder_name(bundle.path.resolve().name)

        def recorded(name: str) -> Upload:
            return Upload(bundle.path / name, bundle.manifest.files[name].sha256)

        if phone.emulated:
            progress.note(f"{phone} is an x86, so it runs the HTP emulator. Its times aren't a phone's.")
            libraries = [Upload.of(path, Path(name).name) for name, path in host_libraries().items()]
            agent, twin = host_agent(progress), emulator_twin(bundle, progress)
            binaries = _without_rough_head(twin.binaries)
            programs = [Upload.of(twin.folder / binary.file) for binary in binaries]
        else:
            agent, sdk = android_agent()
            paths = agent_libraries(agent, sdk, bundle.chip, bundle.manifest.qairt_version)
            libraries = [Upload.of(path) for path in paths]
            binaries = _without_rough_head(bundle.binaries)
            programs = [recorded(binary.file) for binary in binaries]
        weights = sum(upload.path.stat().st_size for upload in programs)
        check_memory(phone, weights + _cache_bytes(binaries), progress)

        self._scratch = TemporaryDirectory()  # a bundle of format 1 has no file of position tables
        save_file(bundle.tables, tables := Path(self._scratch.name, TABLES_FILE))
        adapters = bundle.adapters.checksums()
        self._uploads: dict[PurePosixPath, list[Upload]] = {
            HOME / "runtime": [Upload.of(agent / AGENT), *libraries],
            self._folder: [*programs, recorded(EMBEDDING_FILE), Upload.of(tables)],
            self._folder / ADAPTERS: [Upload.of(bundle.adapters.path(name)) for name in adapters],
        }
        pushed = tuple(replace(binary, file=Path(binary.file).name) for binary in binaries)
        embedding = (Path(EMBEDDING_FILE).name,)
        plan = replace(bundle.plan, rough_heads=(), shortlist=0)
        if bundle.plan.shortlist or bundle.manifest.draft:
            progress.note("Over adb the whole head runs, and no draft model. A pack in an app is faster.")
        self.description = Description(bundle.fingerprint, plan, pushed, embedding, TABLES_FILE)
        self._adapters, self._embed = adapters, bundle.embed

    def start(self) -> Agent:
        """Also after a lost connection, when the device may have lost or changed its files."""
        device, runtime = find_device(self.phone.device.serial), HOME / "runtime"
        for folder, uploads in self._uploads.items():
            push(device, folder, uploads, self._progress)
        script = f"cd {quoted(self._folder)} && {library_paths(runtime)} exec {quoted(runtime / AGENT)}"
        timeout = EMULATOR_SECONDS if self.phone.emulated else PHONE_SECONDS
        return Agent(device.command(script), timeout, self._hexagon)

    def engine(self) -> AdbEngine:
        return AdbEngine(self.description, self._adapters, self.start, self.phone.emulated, self._embed)


def open_adb_engine(bundle: Bundle, serial: str | None, progress: Progress) -> AdbEngine:
    return Deployment(bundle, serial, progress).engine()


def _without_rough_head(binaries: Sequence[Binary]) -> list[Binary]:
    return [binary for binary in binaries if binary.stage.kind != "rough"]


def _cache_bytes(binaries: Sequence[Binary]) -> int:
    """Of one conversation at the longest context."""
    return sum(
        max(sum(_size(port) for port in graph.inputs if port.role == "cache") for graph in binary.graphs)
        for binary in binaries
    )


def _size(port: CompiledPort) -> int:
    return math.prod(port.shape) * np.dtype(port.encoding.dtype).itemsize
