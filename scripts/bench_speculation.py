"""Tokens per call and memory traffic per token with speculation, greedy, each prompt in a new session.

The prompts beside this script are model-written. The drafter's constants were chosen on speculation_prompts.jsonl and
never on unseen_prompts.jsonl, the default. Replies under a schema: `--prompts scripts/extraction_prompts.jsonl`.
"""

import json
from collections import defaultdict
from pathlib import Path

import typer

import qnn_llama
from qnn_llama.runner.engines.stats import Stats

PROMPTS = Path(__file__).with_name("unseen_prompts.jsonl")


def tokens_per_call(replies: list[Stats]) -> float:
    """A reply's first token comes with its prefill, so it isn't counted. Nor is an end token."""
    tokens = sum(max(stats.generated_tokens - 1, 0) for stats in replies)
    return tokens / max(sum(stats.decode_calls for stats in replies), 1)


def megabytes_per_token(replies: list[Stats]) -> float:
    """With the prompts' prefill and any draft model."""
    return sum(stats.ddr_bytes for stats in replies) / sum(stats.generated_tokens for stats in replies) / 1e6


def milliseconds_per_token(replies: list[Stats]) -> float:
    """Estimated, and with the same."""
    return 1e3 * sum(s.estimated_seconds for s in replies) / sum(s.generated_tokens for s in replies)


def main(
    bundle: str,
    engine: str = "sim",
    prompts: Path = PROMPTS,
    max_new_tokens: int = 64,
    compare: bool = typer.Option(False, help="Also decode without speculation, and count equal replies."),
) -> None:
    kinds: dict[str, list[Stats]] = defaultdict(list)
    plain_kinds: dict[str, list[Stats]] = defaultdict(list)
    equal = 0
    with qnn_llama.load(bundle, engine) as model:
        for case in map(json.loads, prompts.read_text(encoding="utf-8").splitlines()):
            options = {"max_new_tokens": max_new_tokens, "temperature": 0, "json_schema": case.get("schema")}
            with model.session() as session:
                reply = session.chat(case["prompt"], **options)
            if compare:
                with model.session() as session:
                    plain = session.chat(case["prompt"], speculate=False, **options)
                equal += plain.tokens == reply.tokens
                plain_kinds[case["kind"]].append(plain.stats)
            kinds[case["kind"]].append(reply.stats)
            rate = tokens_per_call([reply.stats])
            typer.echo(f"{case['kind']:10} {rate:5.2f} {reply.text!r:.90}", err=True)

    print(json.dumps(summary(kinds)))
    if compare:
        print(json.dumps({"equal_replies": equal, "without_speculation": summary(plain_kinds)}))


def summary(kinds: dict[str, list[Stats]]) -> dict[str, object]:
    replies = [stats for group in kinds.values() for stats in group]
    groups = kinds | {"all": replies}
    return {
        "tokens_per_call": {kind: round(tokens_per_call(group), 2) for kind, group in groups.items()},
        "mb_per_token": {kind: round(megabytes_per_token(group), 1) for kind, group in groups.items()},
        "ms_per_token": {kind: round(milliseconds_per_token(group), 2) for kind, group in groups.items()},
        "replies": len(replies),
        "generated_tokens": sum(stats.generated_tokens for stats in replies),
        "decode_calls": sum(stats.decode_calls for stats in replies),
        "draft_calls": sum(stats.draft_calls for stats in replies),
    }


if __name__ == "__main__":
    typer.run(main)
