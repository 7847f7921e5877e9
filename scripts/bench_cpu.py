"""qnn-chat on the CPU beside llama.cpp, prompt by prompt in turns, greedy, with the same threads.

uv run --with llama-cpp-python scripts/bench_cpu.py runtime/bin/qnn-chat PACK MODEL.gguf

That package builds llama.cpp for this processor. The GGUF should have the pack's weight width.
"""

import json
import subprocess
from collections import Counter
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import typer
from llama_cpp import Llama, llama_get_logits_ith

from qnn_llama.bundle.pack import Pack
from qnn_llama.text.tokenizer import Tokenizer

PROMPTS = Path(__file__).with_name("unseen_prompts.jsonl")
LONG_PROMPTS, LONG_CHARACTERS = 3, 2000


def ours(command: list[str], prompt: str) -> tuple[dict[str, Any], float]:
    """The reply, and the seconds after its prefill by the clock. A new process has learnt from no other prompt."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--chat", "--json", "--no-verify"], text=True, **pipes) as process:
        greeting = process.stderr.readline()
        assert greeting.startswith("Chatting on the cpu"), greeting
        started = perf_counter()
        print(prompt.replace("\n", "\\\n"), file=process.stdin, flush=True)
        reply = json.loads(process.stdout.readline())
        return reply, perf_counter() - started - reply["stats"]["prefill_seconds"]


def theirs(model: Llama, ids: list[int], steps: int) -> tuple[float, float]:
    """The seconds of the prefill, and of so many further tokens."""
    model.reset()
    started = perf_counter()
    model.eval(ids)
    prefilled = perf_counter()
    for _ in range(steps):
        logits = np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        model.eval([int(logits.argmax())])
    return prefilled - started, perf_counter() - prefilled


def main(
    qnn_chat: str, pack: str, gguf: str, threads: int = 2, max_new_tokens: int = 64, prompts: Path = PROMPTS
) -> None:
    tokenizer = Tokenizer(Pack(pack).tokenizer)
    model = Llama(
        gguf, n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )
    command = [qnn_chat, pack, "--soc=cpu", f"--threads={threads}", "--temperature=0"]
    texts = [json.loads(line)["prompt"] for line in prompts.read_text("utf-8").splitlines()]
    tokens, seconds, equal = Counter[str](), Counter[str](), 0

    def count(name: str, how_many: int, how_long: float) -> None:
        tokens[name] += how_many
        seconds[name] += how_long

    def ids(text: str) -> list[int]:
        return tokenizer.encode_chat([{"role": "user", "content": text}])

    for text in texts:
        replies = []
        for name, flag in (("decode", "--no-speculate"), ("speculating", "--speculate")):
            reply, took = ours([*command, flag, f"--max-new-tokens={max_new_tokens}"], text)
            # The first token comes with the prefill, and an end token takes a step too.
            count(name, steps := len(reply["tokens"]) - (reply["finish_reason"] != "stop"), took)
            replies.append(reply["tokens"])
        equal += replies[0] == replies[1]
        count("their decode", steps, theirs(model, ids(text), steps)[1])
    for start in range(LONG_PROMPTS):
        text = "\n".join(texts[start:])[:LONG_CHARACTERS]
        stats = ours([*command, "--max-new-tokens=1"], text)[0]["stats"]
        count("prefill", stats["prefill_tokens"], stats["prefill_seconds"])
        count("their prefill", len(ids(text)), theirs(model, ids(text), 0)[0])

    rates = {name: tokens[name] / seconds[name] for name in tokens}
    peers = {"decode": "their decode", "speculating": "their decode", "prefill": "their prefill"}
    result = {"tokens_per_second": {name: round(rate, 1) for name, rate in rates.items()}}
    result["ratios"] = {name: round(rates[name] / rates[peer], 2) for name, peer in peers.items()}
    print(json.dumps(result | {"equal_replies": f"{equal} of {len(texts)}", "tokens": tokens}))


if __name__ == "__main__":
    typer.run(main)
