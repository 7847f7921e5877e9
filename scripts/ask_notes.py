"""Answers a question from a folder of notes, and names its sources. docs/embeddings.md has the exports.

uv run scripts/ask_notes.py NOTES "When is the boiler serviced?" --embedder search --reranker ranker --model mine
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

import qnn_llama

PASSAGE_WORDS = 100  # well within an embedding model's 256 tokens


def passages(folder: Path) -> Iterator[tuple[str, str]]:
    """Each paragraph, or each part of a long one, with its file's name."""
    for path in sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt")):
        for words in map(str.split, path.read_text("utf-8-sig").split("\n\n")):
            for start in range(0, len(words), PASSAGE_WORDS):
                yield str(path.relative_to(folder)), " ".join(words[start : start + PASSAGE_WORDS])


def main(
    notes: Path,
    question: str,
    embedder: str = "search",
    reranker: str = "ranker",
    model: str = "mine",
    candidates: int = 20,
    sources: int = 3,
) -> None:
    if not (found := list(passages(notes))):
        raise typer.BadParameter(f"{notes} has no text in .md or .txt files.")
    files, texts = zip(*found, strict=True)
    with qnn_llama.load(embedder) as search:
        index = search.embed(
            texts, prompt_name="document"
        )  # an app keeps these, and embeds only what changed
        (query,) = search.embed([question], prompt_name="query")
    nearest = np.argsort(-index @ query / np.linalg.norm(index, axis=1))[:candidates]
    with qnn_llama.load(reranker) as ranker:
        best = nearest[np.argsort(-ranker.rerank(question, [texts[each] for each in nearest]))[:sources]]
    quoted = "\n\n".join(texts[each] for each in best)
    with qnn_llama.load(model) as chat:
        message = f"{quoted}\n\nAnswer from the notes above: {question}"
        print(chat.session().chat(message, max_new_tokens=128, temperature=0).text)
    print("Sources:", ", ".join(dict.fromkeys(files[each] for each in best)))


if __name__ == "__main__":
    typer.run(main)
