"""Holds tool calls to their schemas: from the start of an answer that must be one, or else from where one opens.

The tight grammar leads a model that has nothing fitting to say to the end of one call. The loose one is its spare, so
that a model may go its own way: with other white space, Python's literals, or more calls.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.call_rules import CallRules, fill
from qnn_llama.runner.sampling.grammar import Grammar, TokenTrie
from qnn_llama.runner.sampling.hold import Hold
from qnn_llama.runner.sampling.options import Options
from qnn_llama.text.spec import CallGrammar
from qnn_llama.text.tokenizer import Tokenizer
from qnn_llama.text.tool_calls import Json, split_calls

MAX_OPENING_TOKENS = 128  # a tool's name may be part of what opens a call


class Calls:
    """`trie` takes a while, so it is only asked for once there is a call."""

    def __init__(self, tokenizer: Tokenizer, trie: Callable[[], TokenTrie], schemas: Json) -> None:
        self._tokenizer, self._trie, self._schemas = tokenizer, trie, schemas
        self._forms = tokenizer.conventions.call_grammars
        names = "|".join(map(re.escape, self._schemas))
        self._opens = [re.compile(fill(form.opens, names=names)) for form in self._forms]
        self._tokens: list[int] = []  # since the last call ended, or since this one opened

    def hold(self, options: Options) -> Hold | None:
        """What holds the whole answer, if it is or may be a call."""
        if options.must_call:
            tight = [self._grammar(self._forms[0], loose=False)]
        elif options.tool_choice and options.json_schema is not None:
            # The schema is for the final answer, which may need calls first.
            tight = [Grammar.of(self._trie(), options), *(self._grammar(f, loose=False) for f in self._forms)]
        else:
            return None
        return Hold(tight, [self._grammar(form, loose=True) for form in self._forms])

    def watch(self, token: int) -> Hold | None:
        """Takes a token of free text. Returns what holds the rest of the call that it opens."""
        self._tokens = tokens = [*self._tokens, token][-MAX_OPENING_TOKENS:]
        texts = list(map(self._tokenizer.token_text, tokens))
        for form, opens in zip(self._forms, self._opens, strict=True):
            if not (found := opens.search("".join(texts))):
                continue
            first, skipped, self._tokens = 0, found.start(), []
            while skipped >= len(texts[first]):
                first, skipped = first + 1, skipped - len(texts[first])
            with suppress(UsageError):  # the call is still checked when it ends
                loose = self._grammar(form, loose=True, other_keys=True)
                hold = Hold([self._grammar(form, loose=False)], [loose])
                start = self._trie()(texts[first][skipped:]) if skipped else [tokens[first]]
                for each in (opening := start + tokens[first + 1 :]):
                    hold.advance(each)
                self._tokens = opening
                return hold
            break
        return None

    def follow(self, token: int) -> None:
        """Takes a token of the open call."""
        self._tokens.append(token)

    def end(self) -> None:
        self._tokens = []

    def may_stop(self, is_whole: bool) -> bool:
        """Whether the reply could end here, with a slip that the grammar lacks, such as a missing tag."""
        content, calls = self._split(self._text(self._tokens))
        return bool(calls) and not (is_whole and content)

    def is_closed_by(self, token: int) -> bool:
        """Whether the token is part of the last tag of a call in XML that fits, though it lacks another tag."""
        text, tags = self._text([*self._tokens, token]), self._tokenizer.conventions.calls.tags
        end = tags[-1].strip() if tags else ""
        rests = [end[size:] for size in range(1, len(end) + 1) if text.rstrip().endswith(end[:size])]
        if not rests or self.may_stop(is_whole=False):
            return False
        return bool(self._split(text.rstrip() + rests[-1])[1])

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._tokenizer.conventions.call_marks)

    def _split(self, text: str) -> tuple[str, list[Json]]:
        return split_calls(text, self._schemas, self._tokenizer.conventions.calls)

    def _grammar(self, form: CallGrammar, *, loose: bool, other_keys: bool = False) -> Grammar:
        rules = CallRules(form, other_keys, self._compiles).of(self._schemas)
        return Grammar.of_calls(self._trie(), (form.loose if loose else form.tight) + rules)

    def _compiles(self, lark: str) -> bool:
        with suppress(UsageError):
            return bool(Grammar.of_calls(self._trie(), lark))
        return False
