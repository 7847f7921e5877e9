"""Every error that a user can cause or meet. Each message names the cause and the remedy."""

from pathlib import Path


class QnnLlamaError(Exception):
    """Base of all errors raised by qnn-llama."""


class UsageError(QnnLlamaError, ValueError):
    """An argument, option or input file is wrong."""


class CheckpointError(QnnLlamaError):
    """A checkpoint is missing, damaged, or uses something that isn't supported."""


class BundleError(QnnLlamaError):
    """A bundle is missing, damaged, or can't be written."""


class RuinedError(QnnLlamaError):
    """Quantizing ruined a model or an adapter. What was made is kept at `path`, to be examined."""

    def __init__(self, message: str, path: Path | None = None) -> None:
        super().__init__(message)
        self.path = path


class UnsupportedHost(QnnLlamaError):
    """This machine can't run Qualcomm's compiler and emulator."""


class CompileError(QnnLlamaError):
    """Qualcomm's compiler refused a graph or crashed."""


class EngineError(QnnLlamaError):
    """An engine failed to run a step. Entries cached before that step are still good."""


class CacheLost(EngineError):
    """An engine failed and its caches went with it, so their tokens must be prefilled again."""


class ContextOverflow(QnnLlamaError):
    """The input doesn't fit the context. The session is as it was before the call."""
