"""What a reply cost. Padding is never counted as tokens, and loading never as prefill."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from qnn_llama.model.steps import Step, StepResult

# Prefill ends with the first generated token. Every call after it is decode, whatever its width.
Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Calls:
    """How often one graph ran, asked for this many rows of the head."""

    phase: Phase
    width: int
    context: int
    head_rows: int
    count: int


@dataclass(frozen=True)
class Stats:
    """Seconds are those of the engine's calls: the device's own if `timed_on_device`, else this host's."""

    load_seconds: float
    prompt_tokens: int
    prefill_tokens: int  # the part of the prompt that wasn't cached yet
    prefill_calls: int
    prefill_seconds: float
    generated_tokens: int
    decode_calls: int
    decode_seconds: float
    timed_on_device: bool
    calls: tuple[Calls, ...]
    ddr_bytes: int = (
        0  # what all calls moved to and from memory by the compiler's figures, and the CPU's head rows
    )
    encoded_tiles: int = 0  # of images that the session didn't hold yet
    image_seconds: float = 0.0  # for those, as this host timed them
    draft_calls: int = 0  # of a draft model. Their seconds and bytes count as decoding's
    decode_ddr_bytes: int = 0  # the part of ddr_bytes after the first token


class Tally:
    """Counts calls as they happen."""

    def __init__(self) -> None:
        self.phase: Phase = "prefill"
        self._calls: Counter[tuple[Phase, int, int, int]] = Counter()
        self._seconds = {"prefill": 0.0, "decode": 0.0}
        self._prefill_tokens = self._draft_calls = 0
        self._bytes = {"prefill": 0, "decode": 0}
        self._timed_on_device = False
        self._tile_seconds: list[float] = []

    def count(self, step: Step, result: StepResult, host_seconds: float) -> None:
        self._calls[self.phase, step.shape.width, step.shape.context, len(step.rows)] += 1
        self._timed_on_device = result.device_seconds is not None
        self._seconds[self.phase] += host_seconds if result.device_seconds is None else result.device_seconds
        self._bytes[self.phase] += result.ddr_bytes
        if self.phase == "prefill":
            self._prefill_tokens += len(step.tokens)

    def count_tile(self, seconds: float, ddr_bytes: int) -> None:
        self._tile_seconds.append(seconds)
        self._bytes["prefill"] += ddr_bytes

    def spend(self, seconds: float, ddr_bytes: int) -> None:
        """On work beside the model's calls."""
        self._seconds[self.phase] += seconds
        self._bytes[self.phase] += ddr_bytes

    def count_drafting(self, draft: "Tally") -> None:
        self._draft_calls += draft._calls.total()
        self.spend(sum(draft._seconds.values()), sum(draft._bytes.values()))

    def stats(self, load_seconds: float, prompt_tokens: int, generated_tokens: int) -> Stats:
        calls = tuple(Calls(*kind, count) for kind, count in self._calls.items())
        return Stats(
            load_seconds=load_seconds,
            prompt_tokens=prompt_tokens,
            prefill_tokens=self._prefill_tokens,
            prefill_calls=sum(kind.count for kind in calls if kind.phase == "prefill"),
            prefill_seconds=self._seconds["prefill"],
            generated_tokens=generated_tokens,
            decode_calls=sum(kind.count for kind in calls if kind.phase == "decode"),
            decode_seconds=self._seconds["decode"],
            timed_on_device=self._timed_on_device,
            calls=calls,
            ddr_bytes=sum(self._bytes.values()),
            decode_ddr_bytes=self._bytes["decode"],
            draft_calls=self._draft_calls,
            encoded_tiles=len(self._tile_seconds),
            image_seconds=sum(self._tile_seconds, 0.0),
        )
