"""Puts a pack and the agent on a phone, and loads the pack there."""

from collections import defaultdict
from contextlib import closing, nullcontext
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.adapters import FOLDER as ADAPTERS
from qnn_llama.bundle.chips import CPU, find_chip
from qnn_llama.bundle.manifest import DRAFT_FOLDER
from qnn_llama.bundle.npu_memory import npu_warning
from qnn_llama.bundle.pack import CHECKSUM, MANIFEST, Pack
from qnn_llama.evaluation.report.footprint import loaded_pack
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.compiled import CompiledBackend
from qnn_llama.runner.engines.host import Engine, bundle_engine
from qnn_llama.runner.engines.policies import find_policy
from qnn_llama.runner.remote.agent import Agent
from qnn_llama.runner.remote.connection import Connection
from qnn_llama.runner.remote.model import RemoteModel
from qnn_llama.targets.adb.build import AGENT, android_agent, host_agent
from qnn_llama.targets.adb.checks import Phone, check_chip, check_memory
from qnn_llama.targets.adb.device import HOME, Device, DeviceError, find_device, quoted
from qnn_llama.targets.adb.packs import cached_pack
from qnn_llama.targets.adb.push import Upload, folder_name, push
from qnn_llama.targets.adb.sdk import agent_libraries, library_paths
from qnn_llama.targets.app.options import NpuOptions
from qnn_llama.targets.native.libraries import host_libraries

# One answer may take a prefill of the whole context, a token at a time. The emulator is far slower than a phone.
_BASE_SECONDS, _SECONDS_PER_TOKEN, _EMULATOR_SLOWDOWN = 180, 0.25, 80
RUNTIME = HOME / "runtime"


def adb_model(
    source: Bundle | Pack, kv_updater: str, options: NpuOptions, serial: str | None, progress: Progress
) -> RemoteModel:
    source.plan.check_generates("The adb engine")
    find_policy(kv_updater)
    deployment = Deployment(source, serial, progress)
    connection = deployment.connect(kv_updater, options)
    return RemoteModel(deployment.pack, source.adapters.checksums(), connection)


def adb_engine(bundle: Bundle, serial: str | None, progress: Progress) -> Engine:
    """For verify: the caches lie on this machine, and the device runs one graph at a time."""
    deployment = Deployment(bundle, serial, progress)
    bundle.for_chip(deployment.chip).for_npu("Checking a device's graphs")
    connection, binaries = (
        deployment.connect("smart_mask", NpuOptions()),
        deployment.pack.binaries(deployment.chip.name),
    )
    return bundle_engine("adb", bundle, CompiledBackend(binaries, connection.execute, connection.close))


def timeout_seconds(context: int, emulated: bool) -> float:
    """How long an agent may be silent during a request."""
    return (_BASE_SECONDS + _SECONDS_PER_TOKEN * context) * (_EMULATOR_SLOWDOWN if emulated else 1)


class Deployment:
    """Everything that can be checked without pushing is checked first. `pack` is the one that was last pushed."""

    def __init__(self, source: Bundle | Pack, serial: str | None, progress: Progress) -> None:
        self._phone = phone = Phone.ask(find_device(serial))
        other = CPU if CPU.name in source.socs else find_chip(source.socs[0])
        self.chip = phone.chip if phone.chip and phone.chip.name in source.socs else other
        check_chip(phone, self.chip, source.path if isinstance(source, Bundle) else Path("BUNDLE"), progress)
        self._source = source.for_chip(self.chip) if isinstance(source, Bundle) else source
        self._folder, self._progress = HOME / "models" / folder_name(source.path.resolve().name), progress
        if not phone.emulated:
            agent, sdk = android_agent()
            paths = agent_libraries(agent, sdk, self.chip, source.manifest.qairt_version)
            libraries = [Upload.of(path) for path in paths]
        elif isinstance(source, Pack) and not source.manifest.emulator and self.chip != CPU:
            raise DeviceError(
                f"{phone} is an x86, which runs the HTP emulator. Pack with --emulator, or give the bundle."
            )
        else:
            if self.chip != CPU:
                progress.note(f"{phone} is an x86, so it runs the HTP emulator. Its times aren't a phone's.")
            libraries = [Upload.of(path, Path(name).name) for name, path in host_libraries().items()]
            agent = host_agent(progress)
        self._runtime = [Upload.of(agent / AGENT), *libraries]

    def connect(self, kv_updater: str, options: NpuOptions) -> Connection:
        return Connection(self._start, ".", self._load_options(kv_updater, options))

    def self_test(self, kv_updater: str, options: NpuOptions) -> dict[str, Any]:
        """`passed`, and the `page`."""
        with closing(self._start()) as agent:
            # The runtime keeps the names of the folders that it is given out of the page.
            arguments = {"folders": [str(self._folder)], "options": self._load_options(kv_updater, options)}
            return dict(agent.start("self_test", arguments).answer())

    def _load_options(self, kv_updater: str, options: NpuOptions) -> dict[str, Any]:
        # The phone has computed every file's checksum as it arrived.
        return {"kv_updater": kv_updater, "soc": self.chip.parts[0], "verify": False, **asdict(options)}

    def _start(self) -> Agent:
        """Also after a lost connection, when the device may have lost or changed its files."""
        source, emulated, progress = self._source, self._phone.emulated, self._progress
        device = find_device(self._phone.device.serial)
        packing = nullcontext(source) if isinstance(source, Pack) else cached_pack(source, emulated, progress)
        with packing as self.pack:
            self._push(device, self.pack)
            self.pack.tokenizer  # noqa: B018 - read while the pack is sure to exist
        environment = f"TMPDIR={quoted(HOME)} {library_paths(RUNTIME)}"
        script = f"cd {quoted(self._folder)} && {environment} exec {quoted(RUNTIME / AGENT)}"
        timeout = timeout_seconds(max(shape.context for shape in source.plan.shapes), emulated)
        return Agent(device.command(script), timeout, self.chip.hexagon)

    def _push(self, device: Device, pack: Pack) -> None:
        soc, adapters = self.chip.name, self._source.adapters
        loaded = loaded_pack(pack, [soc])
        check_memory(self._phone, loaded["device_memory_bytes"], self._progress)
        if warning := npu_warning(loaded["npu_memory_bytes"]):
            self._progress.note(warning)
        # A folder with no uploads is emptied of what an earlier pack of this name had there.
        folders = defaultdict(list, {PurePosixPath(DRAFT_FOLDER, name): list[Upload]() for name in ("", soc)})
        folders[PurePosixPath(ADAPTERS)] = [Upload.of(adapters.path(name)) for name in adapters.checksums()]
        folders[PurePosixPath()] = [Upload.of(pack.path / name) for name in (MANIFEST, CHECKSUM)]
        for name, record in pack.manifest.files.items():
            if set(pack.socs) & set(PurePosixPath(name).parts) <= {soc}:
                pack.check_present([name])
                folders[PurePosixPath(name).parent].append(Upload(pack.path / name, record.sha256))
        push(device, RUNTIME, self._runtime, self._progress)
        for folder in sorted(folders):
            push(device, self._folder / folder, folders[folder], self._progress)
