"""A tokenizer and its chat conventions as plain data, which a runtime in any language can follow."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Literal

from pydantic import Field


@dataclass(frozen=True)
class Generation:
    """What a checkpoint's generation_config.json asks of replies."""

    stop: tuple[str, ...] = ()  # these two are added to a reply's own
    logit_bias: dict[int, float] = field(default_factory=dict)
    sampling: dict[str, int | float] = field(default_factory=dict)  # defaults for a reply's options, by name
    max_length: int | None = None  # of the prompt and the reply together, unless max_new_tokens is set


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around a reply's reasoning, and the tokens that spell them."""

    opening: str
    closing: str
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()
    expected: bool = False  # the template or the vocabulary has the tags, so the model is one that reasons


@dataclass(frozen=True)
class CallFormat:
    """How a model writes a tool call. text/tool_calls.py shows each syntax."""

    syntax: Literal["json", "json_list", "named", "python", "xml", "braces"] = "json"
    opening: str = ""
    closing: str = ""
    quote: str = ""  # stands on both sides of a string in the braces syntax, and may begin one in XML
    # XML's: before and after the name, before and after a key, after a value, and after the last.
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notation:
    """How values are written, as pieces of Lark with $holes. A piece with $n defines the rule v$n."""

    # $n: a string that fits a JSON $schema, or whose $characters match a terminal. With escapes, which hide its
    # characters, it has this $length: {0} unless nothing else is asked of it.
    text: str
    any_text: str  # $n
    other: str  # any other $value, as a member has it
    member: str  # $n: a $key and its $value
    any_key: str  # a terminal
    comma: str  # between members
    array: str  # around $items
    object: str  # around $members


@dataclass(frozen=True)
class CallGrammar:
    """A format's grammar, but for what depends on the tools. text/call_grammars.py writes it."""

    opens: str  # a regular expression for the start of a call of one of the $names
    # Either defines `start` and all else but `call`: one call as the template writes it, or any that can be read.
    tight: str
    loose: str
    call: str  # of a tool's $name, with its $arguments
    arguments: Notation
    values: Notation  # inside an argument


@dataclass(frozen=True)
class Conventions:
    """What text/conventions.py finds out by trying the template."""

    turn_marks: tuple[int, ...]  # the end tokens, and the added tokens that frame turns, special or not
    reasoning: ReasoningFormat
    reasoning_marks: tuple[int, ...]  # the special tokens in its tags
    # Where the template reads tools: its `tools` variable, or JSON text under that key of the system message.
    # None too if its calls can't be read back.
    tools_in: Literal["variable", "system"] | None
    calls: CallFormat
    call_marks: tuple[int, ...]  # the special tokens without which a call can't be read
    writes_calls: bool  # the template prints a message's tool_calls. If not, they must be in its content
    call_grammars: tuple[CallGrammar, ...] = ()  # the format's own comes first


@dataclass(frozen=True, kw_only=True)
class Chat:
    """What a manifest holds: all but the tokenizer's own file."""

    chat_template: Annotated[str | None, Field(alias="template")] = None
    tool_template: str | None = None  # replaces the chat template when there are tools
    special_tokens: dict[str, str] = field(default_factory=dict)  # a template's variables: bos_token, ...
    stop_ids: tuple[int, ...] = ()
    generation: Generation = field(default_factory=Generation)
    embedding_rows: int | None = None  # the model can't read a token whose id is this or higher
    # A pack has these two filled in. Otherwise they are worked out when needed.
    content_as_parts: bool = False  # the template reads no plain text
    conventions: Conventions | None = None

    def with_tokenizer(self, tokenizer_json: str) -> "TokenizerSpec":
        return TokenizerSpec(tokenizer_json, **vars(self))


@dataclass(frozen=True)
class TokenizerSpec(Chat):
    """A tokenizer and its chat conventions, whatever file they came from."""

    tokenizer_json: str  # in the format of the tokenizers library

    @property
    def chat(self) -> Chat:
        return Chat(**{each.name: getattr(self, each.name) for each in fields(Chat)})
