"""What bench and verify do with --aihub."""

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from qnn_llama.cli.output import print_facts, print_json, showing_progress
from qnn_llama.errors import UsageError

if TYPE_CHECKING:
    from qnn_llama.bundle import Bundle

AiHub = Annotated[
    bool,
    typer.Option("--aihub", help="Upload the binaries to Qualcomm AI Hub, and use a phone that it hosts."),
]


def check_alone(engine_chosen: bool) -> None:
    if engine_chosen:
        raise UsageError(
            "--aihub runs the binaries on a hosted phone. Leave out --engine, --serial and --adapter."
        )


def bench_on_hub(bundle: str, as_json: bool) -> None:
    from qnn_llama.targets.aihub.profiling import profile_bundle

    with showing_progress() as progress:
        result = profile_bundle(_opened(bundle), progress)
    if as_json:
        print_json({"engine": "aihub"} | asdict(result))
        return
    steps = {s.name: f"{1000 * s.seconds:.2f} ms, {s.tokens_per_second:.1f} tokens/s" for s in result.steps}
    print_facts({"Engine": f"aihub: {result.device} ({result.soc}), QAIRT {result.qairt_version}"} | steps)
    print("Each step is the sum of its graphs, timed one by one, without an app's work between them.")


def verify_on_hub(bundle: str, as_json: bool) -> bool:
    """Whether every output passed."""
    from qnn_llama.targets.aihub.comparison import compare_with_sim

    with showing_progress() as progress:
        result = compare_with_sim(_opened(bundle), progress)
    failure = result.first_failure
    if as_json:
        verdict = {"engine": "aihub", "passed": not failure, "first_failure": failure and asdict(failure)}
        print_json(verdict | asdict(result))
        return not failure
    lines = {"Engine": f"aihub: {result.device} ({result.soc}), QAIRT {result.qairt_version}"}
    for graph, outputs in groupby(result.outputs, lambda output: f"{output.binary}/{output.graph}"):
        worst = max(outputs, key=lambda output: (output.error is None, output.error))
        size = "isn't finite" if worst.error is None else f"is {worst.error:.2%} from sim"
        status = "passed" if worst.passed else "failed"
        lines[graph] = f"{status}: its worst output, {worst.output}, {size} (limit {result.limit:.0%})"
    print_facts(lines)
    if failure:
        print(f"First divergence: {failure.binary}/{failure.graph}, {failure.output}. See {failure.job_url}")
    return not failure


def _opened(folder: str) -> "Bundle":
    from qnn_llama.bundle import Bundle

    bundle = Bundle(folder)
    bundle.plan.check_generates("AI Hub")
    return bundle.for_npu("AI Hub")
