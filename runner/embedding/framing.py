"""Texts to the ids that the model reads: after their prompt, cut to length, and between its special tokens."""

import re
from dataclasses import dataclass

import tokenizers

from qnn_llama.errors import UsageError
from qnn_llama.model.pooling import FIRST_TEXT, SECOND_TEXT, Pooling, Prompt
from qnn_llama.text.messages import check_length
from qnn_llama.text.spec import TokenizerSpec

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Framed:
    ids: tuple[int, ...]
    types: tuple[int, ...]
    unpooled: int = 0
    cut: int = 0  # the tokens that didn't fit


class Framer:
    def __init__(self, pooling: Pooling, spec: TokenizerSpec, context: int) -> None:
        self._pooling, self._tokenizer = pooling, tokenizers.Tokenizer.from_str(spec.tokenizer_json)
        self.max_tokens = min(context, pooling.max_tokens)

    def prompt(self, name: str | None) -> Prompt:
        prompts, name = (
            {each.name: each for each in self._pooling.prompts},
            self._pooling.default_prompt if name is None else name,
        )
        if name is not None and name not in prompts:
            raise UsageError(f"The model has no prompt {name!r}. Choose from {', '.join(prompts)}.")
        return Prompt("", "") if name is None else prompts[name]

    def tokens(self, text: str, prompt: str = "") -> list[int]:
        if not (isinstance(text, str) and not _SURROGATE.search(text)):
            raise UsageError(f"{text!r:.60} isn't text. Give strings, with no halves of surrogate pairs.")
        check_length(text)
        return list(self._tokenizer.encode(prompt + text, add_special_tokens=False).ids)

    def frame(self, first: list[int], second: list[int], unpooled: int = 0) -> Framed:
        """`second` is empty unless the model reranks."""
        sizes = _longest_first(len(first), len(second), self.max_tokens - self._pooling.frame_tokens)
        texts = {FIRST_TEXT: first[: sizes[0]], SECOND_TEXT: second[: sizes[1]]}
        pairs = [(each, kind) for token, kind in self._pooling.template for each in texts.get(token, [token])]
        if not pairs:
            raise UsageError("A text is empty, and this model adds no token to it. Leave it out.")
        ids, types = zip(*pairs, strict=True)
        return Framed(ids, types, unpooled, len(first) + len(second) - sum(sizes))


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """As the tokenizers library cuts a pair. Its own way would also build every combination of the leftovers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
