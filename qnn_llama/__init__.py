"""Export Llama-family models to the Snapdragon NPU, and run them."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qnn_llama.errors import (
    BundleError,
    CacheLost,
    CheckpointError,
    CompileError,
    ContextOverflow,
    EngineError,
    QnnLlamaError,
    RuinedError,
    UnsupportedHost,
    UsageError,
)

if TYPE_CHECKING:
    from qnn_llama.api import adapt, evaluate, evaluate_task, export, load, verify

# OpenMP reads this when PyTorch is imported. By default an idle thread spins, so on a busy machine it takes the core
# from the very thread that it waits for, and each of a graph's many small operations costs a whole time slice.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

__all__ = [
    "BundleError",
    "CacheLost",
    "CheckpointError",
    "CompileError",
    "ContextOverflow",
    "EngineError",
    "QnnLlamaError",
    "RuinedError",
    "UnsupportedHost",
    "UsageError",
    "adapt",
    "evaluate",
    "evaluate_task",
    "export",
    "load",
    "verify",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    # The functions need torch, which takes seconds to import; --help and the workers don't.
    if name == "__version__":
        return import_module("importlib.metadata").version("qnn-llama")
    if name in __all__:
        return getattr(import_module("qnn_llama.api"), name)
    raise AttributeError(f"module 'qnn_llama' has no attribute {name!r}")
