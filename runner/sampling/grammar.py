"""Holds a reply to a JSON schema, a regular expression or a choice of texts, with llguidance."""

import json
import math
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.options import Options
from qnn_llama.text.schemas import BOUNDS
from qnn_llama.text.tokenizer import Tokenizer

MAX_CONSTRAINT_CHARACTERS = 2**20
MAX_SCHEMA_DEPTH = 100
# llguidance follows references by recursion, and overflows its stack about 2,500 levels down. No chain of
# references is deeper than the depths of all the different ones added up, which is what this limits.
MAX_REFERENCE_LEVELS = 1200
# Its time to intersect patterns doubles with each one. This limits both the patterns that a schema combines with
# others, and the parts of one allOf, which may be references to patterns.
MAX_INTERSECTED = 16
MAX_EXACT = 2**53 - 1  # it reads every number as a float
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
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
    def __init__(self, tokens: TokenTrie, name: str, source: str, is_json: bool) -> None:
        self._name, self._value_ends = name, tokens.value_ends if is_json else []
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(tokens.trie, source, log_level=0, limits=limits)
        self.allowed()

    @classmethod
    def of(cls, tokens: TokenTrie, options: Options) -> "Grammar":
        is_json = options.json_schema is not None
        name = "JSON schema" if is_json else "choice" if options.choice else "regex"
        try:
            source = _source(options)
        except (ValueError, TypeError) as error:
            raise _refusal(name, str(error)) from None
        return cls(tokens, name, source, is_json)

    @classmethod
    def of_calls(cls, tokens: TokenTrie, lark: str) -> "Grammar":
        if len(lark) > MAX_CONSTRAINT_CHARACTERS:
            raise _refusal("tools' schema", "it is too long")
        return cls(tokens, "tools' schema", LLMatcher.grammar_from_lark(lark), is_json=True)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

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

    def allows(self, token: int) -> bool:
        return not self.finished and self._matcher.validate_tokens([token]) == 1

    def takes(self, token: int) -> bool:
        """Advances, if the token is allowed."""
        return self.allows(token) and self._matcher.consume_token(token)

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
            raise _refusal(self._name, self._matcher.get_error())


def _refusal(name: str, cause: str) -> UsageError:
    return UsageError(f"The {name} can't be enforced: {cause.strip():.500}. Correct or simplify it.")


def with_exact_numbers(schema: Any, is_literal: bool = False) -> Any:
    """Refuses a schema that needs a number which a float would round. A bound that far out moves in a little."""
    if isinstance(schema, list | tuple):
        return [with_exact_numbers(each, is_literal) for each in schema]
    if is_literal and _is_inexact(schema):
        raise ValueError(f"{schema} is beyond ±{MAX_EXACT}, and would be rounded. Write it as a string")
    if not isinstance(schema, dict):
        return schema
    exact = {}
    for key, value in schema.items():
        if is_literal or key in ("const", "enum"):
            value = with_exact_numbers(value, is_literal=True)
        elif key in BOUNDS and _is_inexact(value):
            with_exact_numbers(value, is_literal=not BOUNDS[key](0, value))
            value = math.nextafter(max(-1e308, min(value, 1e308)), 0)
            value = int(value) if abs(value) < 2**63 else value  # it parses a float's last digit loosely
        elif key in _BY_NAME and isinstance(value, dict):
            value = {name: with_exact_numbers(each) for name, each in value.items()}
        elif key not in _ANNOTATIONS:
            value = with_exact_numbers(value)
        exact[key] = value
    return exact


def _is_inexact(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > MAX_EXACT


def _source(options: Options) -> str:
    if options.json_schema is not None:
        _check_schema(options.json_schema)
        # Given free whitespace, a small model can write it for ever.
        style: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return LLMatcher.grammar_from_json_schema(
            _within_limit(json.dumps(with_exact_numbers(options.json_schema))),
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
