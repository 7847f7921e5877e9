"""Documents to the texts that an embedding model or a reranker is calibrated and measured on."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle

from qnn_llama.data.documents import pieces_of
from qnn_llama.data.records import Document
from qnn_llama.model.pooling import Pooling
from qnn_llama.runner.embedding.framing import Framed, Framer
from qnn_llama.text.messages import text_of

CANDIDATES = 8  # the passages that a reranker gets for each query
_QUERY_WORDS = 8


def passages(documents: Sequence[Document], most_words: int) -> list[str]:
    """Of lengths from a query's to `most_words`, as many short as long, in random order."""
    draw, found = random.Random(0), []
    for piece in (piece for document in documents for piece in pieces_of(document)):
        for text in [piece] if isinstance(piece, str) else map(text_of, piece):
            words, start = text.split(" "), 0
            while start < len(words):
                stop = start + round(_QUERY_WORDS * (most_words / _QUERY_WORDS) ** draw.random())
                found.append(" ".join(words[start:stop]))
                start = stop
    found = [text for text in dict.fromkeys(found) if text.strip()]
    draw.shuffle(found)
    return found


def framed(pooling: Pooling, framer: Framer, texts: Sequence[str], candidates: int) -> Iterator[Framed]:
    """With each prompt in turn. A reranker gets a passage's first words, beside it and the passages that follow."""
    for number, (text, prompt) in enumerate(zip(texts, cycle(pooling.prompts))):
        if not pooling.reranks:
            yield framer.frame(framer.tokens(text, prompt.text), [], prompt.unpooled)
        elif number % candidates == 0 and number + candidates <= len(texts):
            query = framer.tokens(" ".join(text.split()[:_QUERY_WORDS]), prompt.text)
            yield from (
                framer.frame(query, framer.tokens(each)) for each in texts[number : number + candidates]
            )


def up_to(tokens: int, texts: Iterable[Framed], multiple: int = 1) -> list[Framed]:
    """The first texts, until they have that many tokens and their count is a multiple."""
    taken: list[Framed] = []
    for text in texts:
        if tokens <= 0 and len(taken) % multiple == 0:
            break
        taken.append(text)
        tokens -= len(text.ids)
    return taken
