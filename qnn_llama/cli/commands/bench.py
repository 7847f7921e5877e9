"""qnn-llama bench"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import qnn_llama
from qnn_llama.cli.commands.aihub import AiHub, bench_on_hub, check_alone
from qnn_llama.cli.commands.run import KvUpdater, Power, ProviderOption, Serial, Speculate, Threads
from qnn_llama.cli.inputs import read_provider_options
from qnn_llama.cli.output import AsJson, BundleFolder, megabytes, print_facts, print_json, showing_progress

if TYPE_CHECKING:
    from qnn_llama.evaluation.report.benchmark import Benchmark


def bench(
    bundle: BundleFolder,
    engine: Annotated[
        str | None, typer.Option(help="sim, cpu, htp or adb.", show_default="sim, or cpu")
    ] = None,
    kv_updater: KvUpdater = "smart_mask",
    max_new_tokens: Annotated[int, typer.Option(min=2, help="The length of each of three replies.")] = 48,
    speculate: Speculate = True,
    bandwidth: Annotated[float | None, typer.Option(min=0, help="The NPU's GB/s, for the bound.")] = None,
    serial: Serial = None,
    power: Power = None,
    provider_option: ProviderOption = None,
    threads: Threads = None,
    aihub: AiHub = False,
    as_json: AsJson = False,
) -> None:
    """Time a device or, without one, count the bytes that each generated token moves."""
    if aihub:
        check_alone(engine not in (None, "sim") or any((serial, power, provider_option, threads)))
        return bench_on_hub(bundle, as_json)

    from qnn_llama.bundle import Bundle
    from qnn_llama.evaluation.report.benchmark import benchmark

    opened, options = Bundle(bundle), read_provider_options(provider_option)
    opened.plan.check_generates("bench")
    if engine not in (None, "cpu", "adb"):
        opened.for_npu("Counting memory traffic")
    with (
        showing_progress() as progress,
        qnn_llama.load(
            bundle,
            engine,
            kv_updater,
            serial=serial,
            power=power,
            provider_options=options,
            threads=threads,
            progress=progress,
        ) as model,
    ):
        result = benchmark(opened, model, max_new_tokens, speculate, bandwidth, progress)
    if as_json:
        print_json(asdict(result))
    else:
        print_facts(_lines(result))


def _lines(result: "Benchmark") -> dict[str, str]:
    lines = {
        "Engine": f"{result.engine}, bundle for {result.soc}",
        "Decoded": f"{result.decoded_tokens} tokens in {result.decode_calls} calls",
    }
    traffic = {
        "Traffic": f"{megabytes(result.bytes_per_token)} a generated token, by the compiler's account",
        "Floor": f"{megabytes(result.floor_bytes)} a call: the weights and the cache",
        "Bound": f"at most {result.tokens_per_second_bound:.0f} tokens/s at {result.bandwidth_gb_s:g} GB/s; "
        "a bound, not a measurement"
        if result.tokens_per_second_bound
        else f"no bandwidth is published for {result.soc}; give one with --bandwidth",
    }
    lines |= traffic if result.bytes_per_token else {}
    if not (times := result.device):
        return lines | {"Device": "none ran, so there are no timings; use --engine adb with a phone"}
    return lines | {
        "Load": f"{times.load_seconds:.2f} s",
        "First token": f"{1000 * times.time_to_first_token_seconds:.0f} ms",
        "Prefill": f"{times.prefill_tokens_per_second:.0f} tokens/s",
        "Decode": f"{times.decode_tokens_per_second or 0:.1f} tokens/s",
    }
