"""The load options that concern a device. runner/native/src/npu/options.rs checks the same."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qnn_llama.errors import UsageError

# QNN's modes but "default". The plugin ends the process if it is told that one or an unknown one.
POWER_MODES = (
    *("burst", "sustained_high_performance", "high_performance", "balanced", "low_balanced"),
    *("high_power_saver", "power_saver", "low_power_saver", "extreme_power_saver"),
)


@dataclass(frozen=True)
class NpuOptions:
    power: str = "burst"
    provider_options: dict[str, str] = field(default_factory=dict)
    threads: int | None = None  # if it runs on its CPU

    @classmethod
    def checked(cls, power: str | None, provider_options: Mapping[str, str] | None) -> "NpuOptions":
        options = cls("burst" if power is None else power, dict(provider_options or {}))
        if options.power not in POWER_MODES:
            raise UsageError(f"power can't be {power!r}. Choose from {', '.join(POWER_MODES)}.")
        if not all(isinstance(each, str) for pair in options.provider_options.items() for each in pair):
            raise UsageError('Provider options are strings. Write a number as "100".')
        if "htp_performance_mode" in options.provider_options:
            raise UsageError("htp_performance_mode is lowered between replies. Give the mode as power.")
        return options
