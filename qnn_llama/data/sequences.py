"""Documents to the token sequences that calibration and evaluation run."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice

from qnn_llama.data.documents import pieces_of
from qnn_llama.data.records import Document, as_plain_messages, without_tools
from qnn_llama.data.row_images import images_of
from qnn_llama.data.row_messages import Conversation
from qnn_llama.errors import UsageError
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.layout import MAX_CONTEXT
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.text.tokenizer import Tokenizer

PASSAGE_TOKENS = 512
THIN_TOKENS = 2048
_FIRST_TOKENS = 256
_CHAT_OPENINGS = 64  # copies of the token that every chat starts with, which give it its weight among those
# Some templates print the date. With today's, an export that resumed after midnight would count as another job.
TEMPLATE_DATE = datetime(2025, 6, 15, 12)


def encode_document(tokenizer: Tokenizer, document: Document) -> list[int]:
    """The ids that training would see: a conversation in the chat template, and a text with its special tokens."""
    if isinstance(document, str):
        return tokenizer.encode(document, special=True)
    if text := as_rendered_text(tokenizer, document):
        return tokenizer.encode(text, special=True)
    messages, tools = without_tools(document)
    is_open, arguments = messages[-1]["role"] != "assistant", document[0].get("template_args")
    has_calls = tools or any("tool_calls" in message for message in messages)
    if has_calls and tokenizer.has_tools and not images_of(messages):
        with suppress(UsageError):  # some templates take only one call a turn, or ids of their own form
            return tokenizer.encode_chat(messages, is_open, tools, arguments, now=TEMPLATE_DATE)
    plain = as_plain_messages(document)
    if tokenizer.has_template:
        return tokenizer.encode_chat(plain, is_open, None, arguments, now=TEMPLATE_DATE)
    return tokenizer.encode("\n\n".join(message["content"] for message in plain))


def is_rendered(tokenizer: Tokenizer, text: str) -> bool:
    """Whether a text is already in the chat template: it opens with a token that frames turns."""
    ids = tokenizer.encode_rendered(text[:100])
    return bool(ids) and ids[0] in tokenizer.conventions.turn_marks


def as_rendered_text(tokenizer: Tokenizer, conversation: Conversation) -> str | None:
    """The text of a prompt and its completion, if the prompt is already in the chat template."""
    conversation = tuple(as_plain_messages(conversation))
    roles = [message["role"] for message in conversation]
    if roles in (["user"], ["user", "assistant"]) and is_rendered(tokenizer, conversation[0]["content"]):
        return "".join(message["content"] for message in conversation)
    return None


def passage_length(config: ModelConfig) -> int:
    return min(PASSAGE_TOKENS, config.max_positions)


def shuffled_passages(
    config: ModelConfig, tokenizer: Tokenizer, documents: Sequence[Document], tokens: int
) -> list[tuple[int, ...]]:
    """About `tokens` tokens, from all over the documents, or all there are."""
    pieces = [piece for document in documents for piece in pieces_of(document)]
    random.Random(0).shuffle(pieces)
    encoded = (encode_document(tokenizer, piece) for piece in pieces)
    return list(islice(packed(config, tokenizer, encoded), -(-tokens // passage_length(config))))


def as_samples(config: ModelConfig, passages: Sequence[tuple[int, ...]]) -> list[Sample]:
    """Every other passage is moved to later positions, so that the calibrated ranges serve any context length."""
    latest = min(config.max_positions, MAX_CONTEXT) - passage_length(config)
    shifts = (0, 1.0, 0, 0.25, 0, 0.6, 0, 0.1)
    return [Sample(ids, int(latest * shifts[index % len(shifts)])) for index, ids in enumerate(passages)]


def first_tokens(tokenizer: Tokenizer, samples: Sequence[Sample]) -> Sample:
    """Many tokens, each at the start of a sequence, where a model's largest activations are."""
    seen = sorted({token for sample in samples for token in sample.ids})
    chosen = random.Random(0).sample(seen, min(len(seen), _FIRST_TOKENS))
    chat = encode_document(tokenizer, ({"role": "user", "content": "Hello"},))[:1] * _CHAT_OPENINGS
    return Sample((*(sample.ids[0] for sample in samples[:16]), *chosen, *chat), isolated=True)


def packed(
    config: ModelConfig, tokenizer: Tokenizer, documents: Iterable[list[int]]
) -> Iterator[tuple[int, ...]]:
    """Documents end to end, in passages that each begin with the tokenizer's BOS if it has one."""
    length, start = passage_length(config), tokenizer.encode("")
    passage: list[int] = []
    for ids in documents:
        body = ids[len(start) :] if ids[: len(start)] == start else ids
        while body:
            passage = passage or list(start)
            room = length - len(passage)
            passage, body = passage + body[:room], body[room:]
            if len(passage) == length:
                yield tuple(passage)
                passage = []
    if len(passage) > 1:
        yield tuple(passage)
