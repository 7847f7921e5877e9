"""A format of tool calls as pieces of a grammar, in llguidance's Lark. A runner only fills them in from the tools.

The lexer is greedy and never goes back. So a string with no escapes is one terminal together with the text that
ends it, and white space is always a terminal of its own.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from qnn_llama.text import python_calls
from qnn_llama.text.spec import CallFormat, CallGrammar, Notation

_ANY = "/(?s:.*)/"
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\(["\\\x2fbfnrt]|u[0-9a-fA-F]{4}))*"/'
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[-+][01][0-9]:[0-5][0-9])"
_SHARED = {
    "WHITE": r"/ |\n{1,2}[ \t]{0,20}/",
    "INTEGER": "/-?(0|[1-9][0-9]*)/",
    "NUMBER": r"INTEGER /(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?/",
    "STRING": _JSON_STRING,
    "TRUE": '"true"',
    "FALSE": '"false"',
    "NULL": '"null"',
    "comma": 'pad "," space',
    # For strings that llguidance's own formats don't reach, since they aren't JSON's.
    "FORMAT_DATE": f"/{_DATE}/",
    "FORMAT_TIME": f"/{_TIME}/",
    "FORMAT_DATE_TIME": f"/{_DATE}T{_TIME}/",
    "FORMAT_UUID": "/[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}/",
}
_TIGHT = {"pad": '""', "space": '" "', "line": r'"\n"', "last_comma": '""', "start": "block"}
_LOOSE = dict.fromkeys(("pad", "space", "line"), "WHITE?")
_LOOSE |= {"last_comma": '("," pad)?', "start": "pad (block pad)+"}
_PYTHON_WORDS = {"TRUE": "/[Tt]rue/", "FALSE": "/[Ff]alse/", "NULL": "/None|null/"}
_PYTHON_LITERALS = {
    "INTEGER": f"/{python_calls.INTEGER}/",
    "NUMBER": f"INTEGER | /{python_calls.FLOAT}/",
    "STRING": f"/{python_calls.STRING} ?/",
}

_JSON = Notation(
    text="v$n: %json $schema",
    any_text="v$n: STRING",
    other="$value",
    member='v$n: V$n pad ":" space $value\nV$n: "\\"" ($key) "\\""',
    any_key=r'/[^"\\\x00-\x1f]*/',
    comma="comma",
    array='"[" pad $items pad "]"',
    object='"{" pad $members pad "}"',
)
_UNESCAPED = r"(($characters) & /([^'\\]|' ?[A-Za-z])*/)"
_ESCAPED = r"""(/([^'\\]|\\['"\\nrt])$length/ & /(?s:.*\\.*)/)"""
_PYTHON = replace(
    _JSON,
    text=f"""v$n: V$n | %json $schema\nV$n: "'" ({_UNESCAPED} | {_ESCAPED}) "'" """,
    member="""v$n: V$n pad ":" space $value\nV$n: "\\"" ($key) "\\"" | "'" ($key) "'" """,
    any_key=r"""/[^"'\\\x00-\x1f]*/""",
    array='"[" pad $items pad "]" | "(" pad $items pad "," pad ")"',
)
_JSON_CALL = (
    r'"{" pad ("\"name\"" pad ":" space "\"" $name "\"" comma KEYWORD pad ":" space $arguments'
    r' | KEYWORD pad ":" space $arguments comma "\"name\"" pad ":" space "\"" $name "\"") call_id pad "}"'
)
_OPENS_JSON = r'\{\s*"name"\s*:\s*"(?:$names)"\s*,\s*"(?:arguments|parameters)"'


def call_grammars(form: CallFormat, special: Mapping[str, int | None]) -> tuple[CallGrammar, ...]:
    """The format's own, and then bare JSON, which any model may write.

    `special` has the id of each token that a grammar can't spell, or None for an end token.
    """
    marks, bare = _Marks(special), CallFormat()
    build = {"python": _python, "xml": _xml, "braces": _braces, "named": _named}.get(form.syntax, _json)
    return (build(form, marks),) if form == bare else (build(form, marks), _json(bare, marks))


@dataclass(frozen=True)
class _Marks:
    special: Mapping[str, int | None]

    def __call__(self, text: str) -> str:
        """A format's own text, in a rule. Its line breaks may be left out."""
        longest_first = sorted((each for each in self.special if each in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, [*longest_first, chr(10)]))})", text)
        return " ".join(map(self._part, parts))

    def _part(self, text: str) -> str:
        if text in self.special:
            # It may be spelled too: llguidance fails if nothing but a special token can end a terminal.
            return '""' if self.special[text] is None else f"(<[{self.special[text]}]> | {json.dumps(text)})"
        return "line" if text == "\n" else json.dumps(text)

    def unescaped(self, before: str, body: str, end: str) -> str:
        """The rule of a string that runs up to `end`, and so can't hold it."""
        body = f"({body}) & ~({_ANY} {json.dumps(end)} {_ANY})"
        if any(text in end for text in self.special):
            return f"v$n: {self(before)} V$n {self(end)}\nV$n: {body}"
        return f"v$n: {self(before)} V$n\nV$n: ({body}) {json.dumps(end)}"


def _grammar(
    opens: str,
    call: str,
    arguments: Notation,
    values: Notation,
    rules: dict[str, str],
    loose: dict[str, str],
) -> CallGrammar:
    """`rules` have `block`, which is from an opening to its closing. The loose grammar has `loose` in their place."""

    def lark(definitions: dict[str, str]) -> str:
        return "".join(f"{name}: {body}\n" for name, body in definitions.items())

    tight = lark(_SHARED | _TIGHT | rules)
    return CallGrammar(opens, tight, lark(_SHARED | _LOOSE | rules | loose), call, arguments, values)


def _raw(notation: Notation, text: str) -> Notation:
    return replace(notation, text=text, any_text=text.replace("$characters", _ANY))


def _json(form: CallFormat, marks: _Marks) -> CallGrammar:
    is_list = form.syntax == "json_list"
    calls = '"[" pad call more pad "]"' if is_list else "call"
    rules = {"block": f"{marks(form.opening)} pad {calls} pad {marks(form.closing)}"}
    rules |= {"more": '""', "call_id": '""', "KEYWORD": r'/"(arguments|parameters)"/'}
    loose = {"more": "(comma call)*", "call_id": r'(comma "\"id\"" pad ":" space /"[0-9A-Za-z_-]{1,40}"/)?'}
    if not form.opening:
        loose["start"] = 'pad block ((pad ";")? pad block)* pad'
    opens = re.escape(form.opening.strip()) or _OPENS_JSON
    return _grammar(opens, _JSON_CALL, _JSON, _JSON, rules, loose)


def _named(form: CallFormat, marks: _Marks) -> CallGrammar:
    rules = {"block": f"{marks(form.opening)} pad call", "call_id": '""'}
    loose = {"call_id": f"({marks('[CALL_ID]')} /[0-9A-Za-z]{{1,16}}/)?"}
    call = f"$name call_id {marks(form.closing)} pad $arguments"
    return _grammar(re.escape(form.opening), call, _JSON, _JSON, rules, loose)


def _python(form: CallFormat, marks: _Marks) -> CallGrammar:
    calls = '"[" pad call more pad last_comma "]"' + " | call more" * bool(form.opening)
    rules = {"block": f"{marks(form.opening)} pad ({calls}) pad {marks(form.closing)}", "more": '""'}
    arguments = replace(
        _PYTHON,
        member='v$n: V$n pad "=" pad $value\nV$n: $key',
        any_key=f"/{python_calls.KEY}/",
        object='"(" pad $members pad last_comma ")"',
    )
    loose = {"more": "((comma | WHITE) call)*"} | _PYTHON_LITERALS
    opens = re.escape(form.opening) or r"\[(?:$names)\("
    return _grammar(opens, "$name $arguments", arguments, _PYTHON, rules | _PYTHON_WORDS, loose)


def _braces(form: CallFormat, marks: _Marks) -> CallGrammar:
    values = replace(
        _raw(_JSON, marks.unescaped(form.quote, "$characters", form.quote)),
        member='v$n: V$n ":" pad $value\nV$n: $key',
        any_key=f"/{python_calls.KEY}/",
        comma='pad "," pad',
    )
    rules = {"block": f'{marks(form.opening)} pad "call:" call pad {marks(form.closing)}'}
    return _grammar(re.escape(form.opening), "$name $arguments", values, values, rules, _PYTHON_WORDS)


def _xml(form: CallFormat, marks: _Marks) -> CallGrammar:
    function, after_name, parameter, after_key, value_end, end = form.tags
    # Where values have lines of their own, the first break isn't free white space: what follows it is the value's.
    newline = r'"\n"' if after_key.endswith("\n") else '""'
    body = f"($characters) {newline}?" if value_end.startswith("\n") else "$characters"
    if form.quote:
        quoted = f'"<![CDATA[" (($characters) & ~({_ANY} "]]>" {_ANY})) "]]>"'
        body = f'(({body}) & ~("<![CDATA[" {_ANY})) | {quoted}'
    keyed = r' "\n"? '.join(map(marks, after_key.rstrip().split("\n"))) + " first_break"
    arguments = replace(
        _raw(_PYTHON, marks.unescaped("", body, value_end.strip())),
        other="$value value_end",
        member=f"v$n: pad {marks(parameter)} V$n {keyed} $value\nV$n: $key",
        any_key=r"""/[^<>"'\n]+/""",
        comma='""',
        object="$members",
    )
    opening, closing = (marks(form.opening + "\n"), marks("\n" + form.closing)) if form.opening else ("", "")
    rules = {"block": f"{opening} call {closing}", "first_break": newline, "value_end": marks(value_end)}
    rules |= _PYTHON_WORDS
    loose = {"first_break": f"{newline}?", "value_end": f"({marks(value_end)})?"} | _PYTHON_LITERALS
    opens = rf"{re.escape(function)}(?:$names)[^\w.-]"
    if form.opening:  # which models sometimes forget
        opens = rf"{re.escape(form.opening)}\s*{re.escape(function)}|{opens}"
        loose["block"] = f"({opening})? call {closing}"
    call = f"{marks(function)} $name {marks(after_name)} $arguments pad {marks(end)}"
    return _grammar(opens, call, arguments, _PYTHON, rules, loose)
