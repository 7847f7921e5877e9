"""A tokenizer's tokens: which are special, and what text each stands for."""

import json
import re
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import tokenizers

from qnn_llama.text.spec import TokenizerSpec

# A byte-level vocabulary spells printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec
        self.stop_ids = frozenset(spec.stop_ids)
        self._backend = self._new_backend()
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self._added = self._backend.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: index for index, token in self._added.items()}
        # Special tokens and end tokens aren't printed, and are never read from a user's text.
        self.hidden = self.stop_ids | {index for index, token in self._added.items() if token.special}
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)

    def decode(self, ids: Iterable[int], shown: Container[int] = ()) -> str:
        """The text of `ids`, without the special tokens that aren't in `shown`."""
        kept = [token for token in ids if token in shown or token not in self.hidden]
        return str(self._backend.decode(kept, skip_special_tokens=False))

    def template_mentions(self, text: str) -> bool:
        return any(text in (source or "") for source in (self.spec.chat_template, self.spec.tool_template))

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. It may be part of a character."""
        if token in self._added:
            return str(self._added[token].content).encode()
        spelling: str = self._backend.id_to_token(token) or ""
        if self._byte_level and all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def special_tokens_in(self, texts: Iterable[str]) -> frozenset[int]:
        """The special tokens whose text is part of one of `texts`. End tokens don't count."""
        joined = "\0".join(texts)
        found = frozenset(index for text, index in self.added_ids.items() if text in joined)
        return found & (self.hidden - self.stop_ids)

    def encode_continuation(self, text: str, special: bool = False) -> list[int]:
        """Text in the middle of a reply, with no space put before it. Only `special` reads special tokens."""
        ids = []
        for index, part in enumerate((self._any_added if special else self._plain_added).split(text)):
            if index % 2:
                ids.append(self.added_ids[part])
            else:
                ids += self._continuing.encode(part, add_special_tokens=False).ids
        return ids

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        return self._pattern(self._added)

    @cached_property
    def _plain_added(self) -> re.Pattern[str]:
        return self._pattern(self._added.keys() - self.hidden)

    @cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        """Shares the backend's merges, but has no added tokens and no leading space."""

        def without_space(step: dict[str, Any]) -> dict[str, Any]:
            off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
            return step | {key: value for key, value in off.items() if key in step}

        steps = tokenizers.Tokenizer(tokenizers.models.BPE())
        steps.normalizer, steps.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        edited = json.loads(steps.to_str(), object_hook=without_space)
        continuing = tokenizers.Tokenizer.from_str(json.dumps(edited))
        continuing.model = self._backend.model
        return continuing

    def _new_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.spec.tokenizer_json)
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _pattern(self, ids: Iterable[int]) -> re.Pattern[str]:
        """Finds the text of those of `ids` that are added tokens."""
        texts = sorted((self._added[i].content for i in ids if i in self._added), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")
