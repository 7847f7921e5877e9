"""Speed on a device, and without one the memory traffic that bounds it."""

from contextlib import suppress
from dataclasses import dataclass

from qnn_llama.bundle import Bundle
from qnn_llama.errors import ContextOverflow
from qnn_llama.evaluation.report.traffic import step_traffic
from qnn_llama.model.steps import StepShape
from qnn_llama.progress import Progress
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.reply import Reply

PROMPTS = (
    "Explain how a refrigerator works.",
    "Fix the grammar: Last week we goes to the market and buyed three apple, but the shops was closing early.",
    "Write a Python function that counts the words in a file.",
)


@dataclass(frozen=True)
class DeviceTimes:
    """As the runtime timed them."""

    load_seconds: float
    time_to_first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None


@dataclass(frozen=True)
class Benchmark:
    engine: str
    soc: str
    prompt_tokens: int
    decoded_tokens: int  # each reply's first token comes from its prefill, and isn't counted
    decode_calls: int
    bytes_per_token: float  # by the compiler's account, for the calls that were made
    floor_bytes: float  # of one decode step, in the contexts that were used
    bandwidth_gb_s: float | None
    tokens_per_second_bound: float | None  # what the bandwidth would allow; not a measurement
    device: (
        DeviceTimes | None
    )  # None unless a phone or the cpu engine ran it: sim's and the emulator's times say nothing


def benchmark(
    bundle: Bundle,
    model: Model,
    max_new_tokens: int,
    speculate: bool,
    bandwidth_gb_s: float | None,
    progress: Progress,
) -> Benchmark:
    advance, stats = progress.stage(f"Generating on {model.engine_name}", len(PROMPTS)), []
    for prompt in PROMPTS:
        stats.append(_reply(model, prompt, max_new_tokens, speculate).stats)
        advance()
    calls = [kind for each in stats for kind in each.calls if kind.phase == "decode"]
    decoded, count = sum(max(0, each.generated_tokens - 1) for each in stats), sum(k.count for k in calls)
    if on_cpu := model.plan.dynamic:  # which has no compiler to count its bytes
        moved = floor = 0.0
    elif decoded and count:
        width = bundle.layout.shapes[0].width
        floors = (
            kind.count * step_traffic(bundle, StepShape(width, kind.context)).floor_bytes for kind in calls
        )
        moved, floor = sum(each.decode_ddr_bytes for each in stats) / decoded, sum(floors) / count
    else:  # every reply ended at once
        plain = step_traffic(bundle, bundle.layout.shapes[0])
        moved, floor = plain.total_bytes, plain.floor_bytes
    device = None
    if stats[0].timed_on_device:
        prefill, decode = sum(s.prefill_seconds for s in stats), sum(s.decode_seconds for s in stats)
        rates = sum(each.prefill_tokens for each in stats) / prefill, decoded / decode if decode else None
        device = DeviceTimes(model.load_seconds, prefill / len(stats), *rates)
    bandwidth = None if on_cpu else bandwidth_gb_s or bundle.chip.bandwidth_gb_s
    prompts = sum(each.prompt_tokens for each in stats)
    bound = bandwidth and bandwidth * 1e9 / moved
    soc = "cpu" if on_cpu else bundle.chip.name
    return Benchmark(model.engine_name, soc, prompts, decoded, count, moved, floor, bandwidth, bound, device)


def _reply(model: Model, prompt: str, max_new_tokens: int, speculate: bool) -> Reply:
    with model.session() as session:
        if model.tokenizer.has_template:
            with suppress(ContextOverflow):
                return session.chat(prompt, max_new_tokens=max_new_tokens, temperature=0, speculate=speculate)
        ids = model.tokenizer.encode(prompt)[: model.plan.shapes[-1].context // 2]
        return session.complete(ids, max_new_tokens=max_new_tokens, temperature=0, speculate=speculate)
