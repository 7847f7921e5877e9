"""Opens an engine by name. No engine ever stands in for another."""

from importlib.util import find_spec
from pathlib import Path

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import CPU
from qnn_llama.errors import UnsupportedHost, UsageError
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.compiled import CompiledBackend
from qnn_llama.runner.engines.cpu import CpuBackend
from qnn_llama.runner.engines.host import Engine, bundle_engine

ENGINES = ("float", "sim", "cpu", "htp", "adb", "npu")


def check_engine_name(name: str) -> None:
    if name not in ENGINES:
        raise UsageError(f"There is no engine {name!r}. Choose from {', '.join(ENGINES)}.")


def check_torch(work: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise UnsupportedHost(
            f"{work} needs torch and transformers, which Arm Linux gets with the extra qnn-llama[export], and "
            "Windows on Arm lacks. Without them, the npu and cpu engines run a pack that was made elsewhere."
        )


def open_engine(
    bundle: Bundle,
    name: str,
    *,
    checkpoint: str | Path | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Engine:
    """One that runs on this machine. torch takes seconds to import, so only the engines that need it do."""
    check_engine_name(name)
    if name == "npu":
        raise UsageError(
            f"The npu engine runs a pack, and a bundle runs on {', '.join(ENGINES[:-1])}. "
            "Make a pack with `qnn-llama pack BUNDLE --for app -o PACK`."
        )
    if name in ("float", "sim"):
        check_torch(f"The {name} engine")
    if name == "float":
        from qnn_llama.evaluation.quality.reference import source_checkpoint
        from qnn_llama.runner.engines.pytorch import float_engine

        return float_engine(source_checkpoint(bundle, checkpoint), bundle.layout.shapes)
    if name == "sim":
        from qnn_llama.runner.engines.pytorch import sim_engine

        return sim_engine(bundle)
    if name == "cpu":
        bundle = bundle.for_chip(CPU)
        return bundle_engine("cpu", bundle, CpuBackend(bundle, bundle.binaries, threads))
    assert name == "htp"
    twin = emulator_twin(bundle, progress)
    emulator = Emulator(twin.folder)
    return bundle_engine("htp", bundle, CompiledBackend(twin.binaries, emulator.execute, emulator.close))
