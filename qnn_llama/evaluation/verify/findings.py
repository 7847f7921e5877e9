"""What verify found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    stage: str  # files, binaries, float, sim, causality, or the engine of the binaries
    status: Literal["passed", "failed", "skipped"]
    detail: str
    location: str | None = None  # of a failure: "layer 3", "head", "embedding" or "mask"
    tensor: str | None = None
    graphs: tuple[str, ...] = ()  # the graph at fault, or those that can't be told apart


@dataclass(frozen=True)
class Verification:
    engine: str
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return not any(check.status == "failed" for check in self.checks)

    @property
    def first_failure(self) -> Check | None:
        """The first stage that diverges. A bad checksum says only that something will."""
        failures = [check for check in self.checks if check.status == "failed"]
        return min(failures, key=lambda check: check.stage == "files", default=None)
