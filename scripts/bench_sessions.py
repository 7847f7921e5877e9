"""Long and constrained sessions on a real model. A bundle must have graphs of the chosen context."""

import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import typer

import qnn_llama
from qnn_llama.bundle import is_bundle
from qnn_llama.model.steps import Floats
from qnn_llama.runner.session.interface import Model

app = typer.Typer(help=__doc__)

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Egypt": "Cairo",
    "Germany": "Berlin",
    "Russia": "Moscow",
    "Greece": "Athens",
    "China": "Beijing",
    "England": "London",
    "Ireland": "Dublin",
}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24},
        "size": {"enum": ["small", "large"]},
        "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["city", "size", "rating"],
    "additionalProperties": False,
}


@app.command()
def endless(bundle: str, engine: str = "sim", context: int = 256, turns: int = 200) -> None:
    """Ask for capitals in one sliding chat, and watch the answers and the memory."""
    questions, right, slides = list(CAPITALS.items()), 0, 0
    with load(bundle, engine, context) as model:
        session = model.session("Answer in one short sentence.", overflow="slide")
        for turn in range(1, turns + 1):
            country, capital = questions[turn % len(questions)]
            reply = session.chat(f"What is the capital of {country}?", max_new_tokens=16)
            right, slides = right + (capital in reply.text), slides + (reply.dropped_tokens > 0)
            if turn % 25 == 0:
                memory = psutil.Process().memory_info().rss / 1e6
                counts = f"{right} right, {slides} slides"
                print(f"{engine} turn {turn}: {counts}, {memory:.0f} MB, {reply.text!r}")


@app.command()
def sliding(bundle: str, text: Path, engine: str = "sim", context: int = 256, positions: int = 96) -> None:
    """Score ten contexts of text by sliding, and by a full window recomputed for each sampled position."""
    losses, divergences = [], []
    with load(bundle, engine, context) as model:
        ids = model.tokenizer.encode(text.read_text(encoding="utf-8")[: 100 * context])[: 10 * context]
        slid, full, fed = model.session(overflow="slide"), model.session(), 0
        for end in np.linspace(context + 1, len(ids) - 1, positions, dtype=int):
            for start in range(fed, end, 16):
                logits = slid.feed(ids[start : min(start + 16, end)])
            full.reset()
            fed, ours, best = end, log_softmax(logits), log_softmax(full.feed(ids[end - context : end]))
            losses.append((-ours[ids[end]], -best[ids[end]]))
            divergences.append(np.exp(best) @ (best - ours))
    by_sliding, by_window = np.array(losses).T
    extra = by_sliding - by_window
    print(
        f"{engine}, context {context}, {positions} positions of {len(ids)}: perplexity "
        f"{np.exp(by_sliding.mean()):.2f} sliding and {np.exp(by_window.mean()):.2f} recomputed, "
        f"{np.expm1(extra.mean()):+.1%} (standard error {extra.std() / positions**0.5:.1%}); "
        f"KL {np.mean(divergences):.3f}"
    )


@app.command()
def schema(bundle: str, engine: str = "sim", context: int = 256, replies: int = 50) -> None:
    """Sample replies under a JSON schema, and validate those that finish with another library."""
    finished, validator = [], jsonschema.Draft202012Validator(SCHEMA)
    with load(bundle, engine, context) as model:
        session = model.session("Answer in JSON, with city, size and rating.")
        for seed in range(replies):
            session.reset()
            question = f"Recommend a city in {list(CAPITALS)[seed % len(CAPITALS)]}."
            reply = session.chat(question, json_schema=SCHEMA, temperature=1, seed=seed, max_new_tokens=64)
            if reply.finish_reason == "stop":
                finished.append(reply.text)
    valid = sum(validator.is_valid(json.loads(text)) for text in finished)
    print(f"{engine}: {len(finished)} of {replies} finished, {valid} valid, {len(set(finished))} distinct")


def load(path: str, engine: str, context: int) -> Model:
    """A model that uses no other context, even if its bundle has more."""
    model = qnn_llama.load(path, engine, context=None if is_bundle(Path(path)) else context)
    plan = model.engine.plan
    model.engine.plan = replace(plan, steps=tuple(step for step in plan.steps if step.context == context))
    if not model.engine.plan.steps:
        raise typer.BadParameter(f"{path} has no context of {context}.")
    return model


def log_softmax(logits: Floats) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


if __name__ == "__main__":
    app()
