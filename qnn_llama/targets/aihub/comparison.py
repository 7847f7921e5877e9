"""Runs each graph of a bundle on a hosted phone, and compares its outputs with those of `sim`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import CompiledGraph
from qnn_llama.model.steps import Floats
from qnn_llama.progress import Progress
from qnn_llama.targets.aihub.hub import HubError, hosted_phone
from qnn_llama.targets.aihub.jobs import Jobs

# Two right implementations round differently, and the differences grow through a shard's layers.
_LIMIT, _LIMIT_AT_8_BITS = 0.05, 0.2


@dataclass(frozen=True)
class OutputError:
    binary: str
    graph: str
    output: str
    error: float | None  # the size of the difference over the size of sim's output; None if it isn't finite
    passed: bool
    job_url: str


@dataclass(frozen=True)
class HubComparison:
    device: str
    soc: str
    qairt_version: str
    limit: float
    outputs: tuple[OutputError, ...]  # within a graph, in the order in which it computes them

    @property
    def first_failure(self) -> OutputError | None:
        return next((output for output in self.outputs if not output.passed), None)


def compare_with_sim(bundle: Bundle, progress: Progress) -> HubComparison:
    """Uploads the bundle's binaries, and inputs made from the text that ships with qnn-llama."""
    limit = _LIMIT_AT_8_BITS if "uint8" in bundle.manifest.quantization.activations.values() else _LIMIT
    errors = []
    with hosted_phone(bundle) as phone:
        # torch takes seconds, and a missing token none.
        from qnn_llama.targets.aihub.recording import sim_calls

        jobs = Jobs(phone, bundle, progress)
        started = [
            (call.binary, call.graph, call.outputs, jobs.start(call.binary, call.graph.name, call.inputs))
            for call in sim_calls(bundle)
        ]
        advance = progress.stage("Running on AI Hub", len(started))
        for binary, graph, expected, job in started:
            jobs.finish(job)
            for name, error in _errors(graph, expected, job):
                passed = error is not None and error <= limit
                errors.append(OutputError(binary.stage.name, graph.name, name, error, passed, job.url))
            advance()
    return HubComparison(phone.device.name, bundle.chip.name, phone.qairt_version, limit, tuple(errors))


def _errors(
    graph: CompiledGraph, expected: Mapping[str, Floats], job: Any
) -> Iterator[tuple[str, float | None]]:
    returned, encodings = job.download_output_data() or {}, {p.name: p.encoding for p in graph.outputs}
    for name, ours in expected.items():
        if name not in returned or returned[name][0].size != ours.size:
            raise HubError(f"AI Hub returned no {name} of shape {ours.shape} for {job.name}. See {job.url}.")
        theirs = returned[name][0].reshape(ours.shape)
        if theirs.dtype.kind != "f":  # whether AI Hub dequantizes is a setting of its own
            theirs = encodings[name].decode(theirs)
        error = float(np.linalg.norm(theirs - ours)) / max(float(np.linalg.norm(ours)), 1e-20)
        yield name, error if np.isfinite(error) else None
