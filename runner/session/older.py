"""Turns a saved session of an earlier version into today's form. No other code knows of those versions."""

from typing import Any

from qnn_llama.model.plan import Plan

VERSIONS = ("1", "2")


def upgraded(metadata: dict[str, str], tensors: dict[str, Any], plan: Plan, settings: str) -> None:
    """In place. Both versions lost the turns that slid out, and kept no date. Version 1 stacks the layers."""
    metadata["window"] = "{}"
    metadata.setdefault("settings", settings)  # the first release and the native runtime saved none
    for kind in ("keys", "values") if metadata["version"] == "1" else ():
        names = [cache.name for cache in plan.caches if cache.kind == kind]
        tensors |= zip(names, tensors.pop(kind, ()), strict=False)
