"""qnn-llama embed"""

import sys
from typing import Annotated

import typer

from qnn_llama.cli import output
from qnn_llama.cli.commands.run import AnyEngine, Bundle, Threads
from qnn_llama.cli.output import AsJson, MovedCheckpoint
from qnn_llama.errors import UsageError


def embed(
    bundle: Bundle,
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]...", help="By default, each line of the input.")
    ] = None,
    query: Annotated[
        str | None, typer.Option(help="For a reranker, which scores each text for this.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts, such as query.")
    ] = None,
    engine: AnyEngine = None,
    threads: Threads = None,
    checkpoint: MovedCheckpoint = None,
    as_json: AsJson = False,
) -> None:
    """Print each text's embedding, or a reranker's score for it, on a line."""
    from qnn_llama.runner.embedding.embedder import cut_note

    if not texts and sys.stdin.isatty():
        raise UsageError("There is no text. Give some as arguments, or pipe in one on each line.")
    with output.loaded(bundle, engine, threads=threads, checkpoint=checkpoint) as model:
        result = model.encode(texts or _lines(), query=query, prompt_name=prompt_name)
    if note := cut_note(result):
        output.Lines().note(f"Warning: {note}")
    if as_json:
        values = (
            {"embeddings": result.vectors.tolist()}
            if query is None
            else {"scores": result.vectors[:, 0].tolist()}
        )
        output.print_json(values | {"tokens": result.tokens, "cut": result.cut, "engine": model.engine_name})
        return
    for vector in result.vectors:
        print(*vector)


def _lines() -> list[str]:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"The input isn't UTF-8: {error}. Convert it.") from error
    return [line.removesuffix("\r") for line in text.removesuffix("\n").split("\n")] if text else []
