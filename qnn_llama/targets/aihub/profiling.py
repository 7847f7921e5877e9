"""Times each graph of a bundle on a hosted phone."""

from dataclasses import dataclass

from qnn_llama.bundle import Bundle
from qnn_llama.model.plan import Call
from qnn_llama.progress import Progress
from qnn_llama.targets.aihub.hub import HubError, hosted_phone
from qnn_llama.targets.aihub.jobs import Jobs, microseconds


@dataclass(frozen=True)
class GraphTime:
    binary: str
    graph: str
    seconds: float
    job_url: str


@dataclass(frozen=True)
class StepTime:
    """The sum of a step's graphs, without the work that a runtime does between them."""

    name: str
    width: int
    context: int
    seconds: float
    tokens_per_second: float  # if every row holds a token


@dataclass(frozen=True)
class HubProfile:
    device: str
    soc: str
    qairt_version: str
    graphs: tuple[GraphTime, ...]
    steps: tuple[StepTime, ...]


def profile_bundle(bundle: Bundle, progress: Progress) -> HubProfile:
    """Uploads the bundle's binaries."""
    graphs = [(binary, graph.name) for binary in bundle.binaries for graph in binary.graphs]
    times = []
    with hosted_phone(bundle) as phone:
        jobs = Jobs(phone, bundle, progress)
        started = [jobs.start(binary, graph) for binary, graph in graphs]
        advance = progress.stage("Profiling on AI Hub", len(started))
        for (binary, graph), job in zip(graphs, started, strict=True):
            jobs.finish(job)
            if not (spent := microseconds(job)):
                raise HubError(f"AI Hub gave no time for {job.name}. See {job.url}, and run this again.")
            times.append(GraphTime(binary.stage.name, graph, spent / 1e6, job.url))
            advance()
    seconds = {Call(time.binary, time.graph): time.seconds for time in times}
    plan = bundle.plan
    totals = {step: sum(seconds[call] for call in plan.usual_calls(step)) for step in plan.steps}
    steps = tuple(StepTime(s.name, s.width, s.context, total, s.width / total) for s, total in totals.items())
    return HubProfile(phone.device.name, bundle.chip.name, phone.qairt_version, tuple(times), steps)
