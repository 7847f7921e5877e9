"""What a reply cost. Padding is never counted as tokens, and loading never as prefill."""

from dataclasses import dataclass, field, replace
from typing import Literal

from qnn_llama.model.steps import Step

# Prefill ends with the first generated token. Every call after it is decode, whatever its width.
Phase = Literal["prefill", "decode"]


@dataclass
class Calls:
    """How often one graph ran, asked for this many rows of the head."""

    phase: Phase
    width: int
    context: int
    head_rows: int
    count: int = 0


@dataclass
class Stats:
    """Seconds are those of the engine's calls: the device's own if `timed_on_device`, else this host's."""

    load_seconds: float = 0.0
    prompt_tokens: int = 0
    prefill_tokens: int = 0  # the part of the prompt that wasn't cached yet
    prefill_calls: int = 0
    prefill_seconds: float = 0.0
    generated_tokens: int = 0
    decode_calls: int = 0
    decode_seconds: float = 0.0
    timed_on_device: bool = False
    calls: list[Calls] = field(default_factory=list)
    ddr_bytes: int = 0  # what all calls moved to and from memory, by the compiler's figures
    encoded_tiles: int = 0  # of images that the session didn't hold yet
    image_seconds: float = 0.0
    draft_calls: int = 0  # of a draft model. Their seconds and bytes count with the model's
    decode_ddr_bytes: int = 0  # the part of ddr_bytes after the first token
    estimated_seconds: float = 0.0  # of all calls on the chip, with the host's work, by a formula

    def count(self, step: Step) -> None:
        """A call of the model itself."""
        phase: Phase = "decode" if self.generated_tokens else "prefill"
        kind = Calls(phase, step.shape.width, step.shape.context, head_rows=len(step.rows))
        calls = next((each for each in self.calls if replace(each, count=0) == kind), kind)
        if calls is kind:
            self.calls.append(kind)
        calls.count += 1
        if self.generated_tokens:
            self.decode_calls += 1
        else:
            self.prefill_calls += 1
            self.prefill_tokens += len(step.tokens)

    def spend(self, seconds: float, ddr_bytes: int, estimated_seconds: float) -> None:
        self.estimated_seconds += estimated_seconds
        self.ddr_bytes += ddr_bytes
        if self.generated_tokens:
            self.decode_seconds += seconds
            self.decode_ddr_bytes += ddr_bytes
        else:
            self.prefill_seconds += seconds
