"""Holds a reply to a JSON schema, a regular expression or a choice of texts, with llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.options import Options
from qnn_llama.text.tokenizer import Tokenizer

MAX_CONSTRAINT_CHARACTERS = 2**20
MAX_SCHEMA_DEPTH = 100
# llguidance follows references by recursion, and overflows its stack about 2,500 levels down. No chain of
# references is deeper than the depths of all the different ones added up, which is what this limits.
MAX_REFERENCE_LEVELS = 1200
# Its time to intersect patterns doubles with each one. This limits both the patterns that a schema combines with
# others, and the parts of one allOf, which may be references to patterns.
MAX_INTERSECTED = 16
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "x-guidance"}
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "not", "if", "properties", "required"),
    *("items", "additionalProperties", "patternProperties", "prefixItems", "pattern", "format", "multipleOf"),
    "uniqueItems",
}

# How a JSON value usually ends. Little in a prompt predicts these, and forced tokens often follow them.
_VALUE_ENDS = ('",', '"}', '"]', '"],', ",", "}")
_VALUE_END_CHANCE = 0.15

Guesses = list[tuple[int, float]]  # tokens and their chances, likeliest first


class TokenTrie:
    """A vocabulary as llguidance needs it. Its own reading takes every added <tag> for a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise UsageError(
                "A constraint needs an end token, and this model has none. Leave the constraint out."
            )
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), None
        self.special_token_ids = sorted(tokenizer.control)
        self.tokens = [
            tokenizer.token_bytes(token)
            for token in range(max(tokenizer.size, *(i + 1 for i in tokenizer.stop_ids)))
        ]
        self.value_ends = [ids[0] for ids in map(self, _VALUE_ENDS) if len(ids) == 1]
        self.trie = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(tokenizer.stop_ids))
        del self.tokens

    def __call__(self, text: str) -> list[int]:
        """Tokenizes the text that a grammar forces. A control token's text must be spelled with other tokens."""
        tokenizer, ids = self._tokenizer, []
        for token in tokenizer.encode_continuation(text):
            letters = tokenizer.token_text(token) if token in tokenizer.control else ""
            ids += [each for letter in letters for each in tokenizer.encode_continuation(letter)] or [token]
        return ids


class Grammar:
    def __init__(self, tokens: TokenTrie, options: Options) -> None:
        self._name = (
            "JSON schema" if options.json_schema is not None else "choice" if options.choice else "regex"
        )
        self._value_ends = tokens.value_ends if options.json_schema is not None else []
        try:
            source = _source(options)
        except (ValueError, TypeError) as error:
            raise self._refusal(str(error)) from None
        self._matcher = LLMatcher(
            tokens.trie, source, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        self.allowed()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> bytes:
        """A bit for each id that may come next."""
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def accepts(self, ids: list[int]) -> bool:
        """Whether `ids` complete the reply."""
        ahead = self._matcher.deep_copy()
        return ahead.try_consume_tokens(ids) == len(ids) and ahead.is_accepting()

    def narrow(self, branch: list[int], guesses: Guesses) -> Guesses:
        """What to draft after `branch`: the token that is forced there, or else the guesses that are allowed."""
        ahead = self._matcher.deep_copy()
        if not ahead.consume_tokens(branch) or ahead.is_stopped():
            return []
        if forced := ahead.compute_ff_tokens():
            return [(forced[0], 1.0)]
        chances = dict(guesses)
        for token in self._value_ends:
            chances[token] = max(chances.get(token, 0), _VALUE_END_CHANCE)
        allowed = [(token, chance) for token, chance in chances.items() if ahead.validate_tokens([token])]
        return sorted(allowed, key=lambda guess: -guess[1])

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._refusal(self._matcher.get_error())

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"The {self._name} can't be enforced: {cause.strip():.500}. Correct or simplify it."
        )


def _source(options: Options) -> str:
    if options.json_schema is not None:
        _check_schema(options.json_schema)
        # Given free whitespace, a small model can write it for ever.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return LLMatcher.grammar_from_json_schema(
            _within_limit(json.dumps(options.json_schema)),
            defaults=style,
            overrides={"lenient": False},
        )
    if options.choice:
        texts = " | ".join(json.dumps(text, ensure_ascii=False) for text in options.choice)
        return LLMatcher.grammar_from_lark(_within_limit(f"start: CHOICE\nCHOICE: {texts}"))
    return LLMatcher.grammar_from_regex(_within_limit(options.regex or ""))


def _within_limit(text: str) -> str:
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise ValueError(f"it has over {MAX_CONSTRAINT_CHARACTERS:,} characters")
    return text


def _check_schema(schema: dict[str, Any]) -> None:
    names = schema.keys() - _ANNOTATIONS
    if names and not any(
        name in _KEYWORDS or str(name).startswith(("min", "max", "exclusive")) for name in names
    ):
        raise ValueError('it has no keyword such as "type" or "properties", so it would allow any JSON')
    patterns = 0
    references: dict[tuple[str, str], int] = {}  # the deepest use of each, by the $id that it starts from
    pending: list[tuple[Any, str, int]] = [(schema, "", 1)]
    while pending:
        value, base, depth = pending.pop()
        if depth > MAX_SCHEMA_DEPTH:
            raise ValueError(f"it is nested over {MAX_SCHEMA_DEPTH} levels deep")
        if isinstance(value, dict):
            base += value["$id"] if isinstance(value.get("$id"), str) else ""
            if isinstance(target := value.get("$ref"), str):
                references[base, target] = max(depth, references.get((base, target), 0))
            parts = value["allOf"] if isinstance(value.get("allOf"), list) else []
            combined = [*parts, value] if value.keys() & {"allOf", "anyOf", "oneOf", "$ref"} else []
            patterns += sum(isinstance(part, dict) and "pattern" in part for part in combined)
            if max(len(parts), patterns) > MAX_INTERSECTED:
                raise ValueError(f"it combines over {MAX_INTERSECTED} patterns, or parts of an allOf")
        children = value.values() if isinstance(value, dict) else value
        pending += [(child, base, depth + 1) for child in children if isinstance(child, dict | list | tuple)]
    if sum(references.values()) > MAX_REFERENCE_LEVELS:
        raise ValueError(
            f"its {len(references)} different $ref could nest over {MAX_REFERENCE_LEVELS:,} levels deep"
        )
