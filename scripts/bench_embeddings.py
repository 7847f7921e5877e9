"""An exported embedding model or reranker against sentence-transformers, on WikiText's paragraphs and sentences.

uv run scripts/bench_embeddings.py BUNDLE_OR_PACK CHECKPOINT wiki.test.raw [--engine cpu]
"""

import json
import random
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

import numpy as np
import typer
from sentence_transformers import CrossEncoder, SentenceTransformer

import qnn_llama
from qnn_llama.data.passages import CANDIDATES
from qnn_llama.evaluation.quality.retrieval import agreement


def main(model: str, checkpoint: str, text: Path, engine: str | None = None, count: int = 200) -> None:
    paragraphs = [line.strip() for line in text.read_text("utf-8").splitlines() if len(line.split()) > 12]
    draw = random.Random(0)
    with qnn_llama.load(model, engine) as ours:
        pooling, started = ours.plan.pooling, perf_counter()
        assert pooling
        if pooling.reranks:  # a paragraph's first words, against it and its neighbours
            starts = draw.sample(range(len(paragraphs) - CANDIDATES), count // CANDIDATES)
            groups = [
                (" ".join(paragraphs[at].split()[:8]), paragraphs[at : at + CANDIDATES]) for at in starts
            ]
            results = [ours.encode(documents, query=query) for query, documents in groups]
        else:  # half are whole, and half only their first sentence
            texts = [
                each.split(" . ")[0] if n % 2 else each
                for n, each in enumerate(draw.sample(paragraphs, count))
            ]
            results = [ours.encode(texts)]
        seconds = perf_counter() - started
    if pooling.reranks:
        pairs = [(query, each) for query, documents in groups for each in documents]
        expected = CrossEncoder(checkpoint, device="cpu").predict(pairs)[:, None]
    else:
        expected = SentenceTransformer(checkpoint, device="cpu").encode(texts)
    found = agreement(pooling, expected, np.concatenate([each.vectors for each in results]))
    tokens, rows = sum(sum(each.tokens) for each in results), sum(each.rows for each in results)
    print(json.dumps(asdict(found) | {"padding": 1 - tokens / rows, "tokens": tokens, "seconds": seconds}))


if __name__ == "__main__":
    typer.run(main)
