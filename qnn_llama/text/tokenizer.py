"""Text and conversations to ids and back. What a user writes never becomes a control token."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

import tokenizers

from qnn_llama.errors import UsageError
from qnn_llama.text import template
from qnn_llama.text.conventions import find_conventions
from qnn_llama.text.messages import Message, Tools
from qnn_llama.text.spec import Chat, Conventions, TokenizerSpec
from qnn_llama.text.tool_calls import write_calls
from qnn_llama.text.vocabulary import Vocabulary

TemplateArgs = Mapping[str, Any] | None

# Digits pass unchanged through whatever a template does to a message: trim, tojson, upper.
_SECRET = f"{secrets.randbelow(10**30):030}"
_ESCAPED = re.compile(_SECRET + r"(\d{7})")
_END = _SECRET[::-1]  # marks the end of a message that is to be continued
_NO_TEMPLATE = "This model has no chat template. Give it plain text: --raw, or complete()."
NO_TOOLS = "This model's chat template has no tools, or writes calls in a format that can't be read back."
_SET_BY_THE_CALL = ("messages", "tools", "add_generation_prompt")
# Templates read a message's reasoning under the first two names, and clients also send the third.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Tokenizer(Vocabulary):
    """Safe to use from several threads."""

    def __init__(self, spec: TokenizerSpec) -> None:
        super().__init__(spec)
        self.has_template = bool(spec.chat_template)
        self._hidden_text = self._pattern(self.hidden)
        probe = self._backend.encode("a")  # shows what the tokenizer puts around any text, such as BOS
        added = probe.special_tokens_mask
        self._prefix: list[int] = probe.ids[: len(list(takewhile(bool, added)))]
        self._suffix: list[int] = probe.ids[len(added) - len(list(takewhile(bool, added[::-1]))) :]

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """Plain text, after BOS if the tokenizer adds one. Only `special` reads special tokens' text."""
        ids = self._encode(text if special else self._escape(text, self._hidden_text))
        return ids if ids[: len(self._prefix)] == self._prefix else self._prefix + ids

    def encode_prompt(self, text: str) -> list[int]:
        """A prompt to complete. It ends with EOS if the tokenizer is set to add one, as in transformers."""
        return self.encode(text, special=True) + self._suffix

    def encode_rendered(self, text: str) -> list[int]:
        """Text that is already in the chat template: special tokens are read, and no BOS is added."""
        return self._encode(text)

    def encode_chat(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        tools: Tools = None,
        template_args: TemplateArgs = None,
        *,
        continue_final_message: bool = False,
        now: datetime | None = None,
    ) -> list[int]:
        """A conversation in the model's chat template, which alone decides on BOS, as in transformers."""
        if not self.has_template:
            raise UsageError(_NO_TEMPLATE)
        # A reply may hold markers that the template has to see, such as the end of its reasoning.
        safe = []
        for message in self._with_tools(messages, tools):
            marks = self._in_replies if message["role"] == "assistant" else self._marks
            safe.append(self._with_calls(self._escape(message, marks)))
        arguments = {
            name: value if name in self.spec.special_tokens else self._escape(value, self._marks)
            for name, value in (template_args or {}).items()
        }
        if continue_final_message:
            safe[-1]["content"] += _END + " "
        prompts = add_generation_prompt and not continue_final_message
        text = self.render(safe, prompts, self._escape(tools, self._marks), arguments, now)
        return self._encode(_cut_at_end(text) if continue_final_message else text)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        tools: Tools = None,
        template_args: TemplateArgs = None,
        now: datetime | None = None,
    ) -> str:
        """The template's text, in which a message's words can't be told from control tokens."""
        source = (self.spec.tool_template if tools else None) or self.spec.chat_template
        if not source:
            raise UsageError(_NO_TEMPLATE)
        check_template_args(template_args)
        variables = {"documents": None, **self.spec.special_tokens, **(template_args or {})} | {
            "messages": [_for_template(message, self._content_as_parts) for message in messages],
            "tools": list(tools) if tools else None,
            "add_generation_prompt": add_generation_prompt,
        }
        return template.render(source, variables, now)

    def template_reads(self, variable: str) -> bool:
        sources = filter(None, (self.spec.chat_template, self.spec.tool_template))
        return any(variable in template.variables_of(source) for source in sources)

    @cached_property
    def conventions(self) -> Conventions:
        return self.spec.conventions or find_conventions(self, self.render)

    @property
    def chat(self) -> Chat:
        """Everything that a runtime needs beside the tokenizer's file."""
        return replace(self.spec.chat, conventions=self.conventions, content_as_parts=self._content_as_parts)

    @property
    def has_tools(self) -> bool:
        """Whether the template tells the model about tools, and its calls can be read."""
        return self.conventions.tools_in is not None

    @cached_property
    def control(self) -> frozenset[int]:
        """The tokens that a user's text never becomes."""
        return self.hidden | set(self.conventions.turn_marks)

    @cached_property
    def _content_as_parts(self) -> bool:
        """The templates of some models that see images read only lists of parts, and silently drop plain text."""

        def shows(as_parts: bool) -> bool:
            messages = [_for_template({"role": "user", "content": _SECRET}, as_parts)]
            variables = {**self.spec.special_tokens, "messages": messages}
            try:
                return _SECRET in template.render(self.spec.chat_template or "", variables)
            except template.RunawayTemplate:
                raise
            except UsageError:
                return False

        return not shows(as_parts=False) and shows(as_parts=True)

    def _with_tools(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """Puts the tools in the system message, for a template that reads them there."""
        conventions, placed = self.conventions, list(messages)
        if tools and not self.has_tools:
            raise UsageError(f"{NO_TOOLS} Leave the tools out.")
        if tools and conventions.tools_in == "system":
            first = placed.pop(0) if placed[0]["role"] == "system" else {"role": "system", "content": ""}
            listed = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
            placed.insert(0, {**first, "tools": listed})
        return placed

    def _with_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        """For a template that would drop a message's tool_calls."""
        if not message.get("tool_calls") or self.conventions.writes_calls:
            return message
        calls = write_calls(message.pop("tool_calls"), self.conventions.calls)
        return message | {"content": "\n".join(filter(None, [message.get("content"), calls]))}

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        return self._pattern(self.control)

    @cached_property
    def _in_replies(self) -> re.Pattern[str]:
        return self._pattern(self.hidden - {*self.conventions.reasoning_marks, *self.conventions.call_marks})

    def _escape(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """Replace control tokens' text, in every string of a JSON value, with a number that stands for it."""
        if isinstance(value, str):
            return pattern.sub(lambda found: f"{_SECRET}{self.added_ids[found[0]]:07}", value)
        if isinstance(value, Mapping):
            return {self._escape(key, pattern): self._escape(item, pattern) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item, pattern) for item in value]
        return value

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UsageError(f"The text isn't valid Unicode ({error.reason}). Give it as UTF-8.") from None
        if _SECRET in text:
            ids = self._encode_escaped(text)
        else:
            ids = self._backend.encode(text, add_special_tokens=False).ids
        rows = self.spec.embedding_rows
        if rows and ids and max(ids) >= rows:
            raise UsageError(
                f"The text or its chat template uses the token {self.token_text(max(ids))!r}, whose id is "
                f"{max(ids)}, but the model's embedding has only {rows} rows. Use the tokenizer that the model "
                "was trained with, or call resize_token_embeddings() before training."
            )
        return ids

    def _encode_escaped(self, text: str) -> list[int]:
        """Encodes text that has both real control tokens and escaped ones, which must stay text.

        The real ones are renamed to secret aliases, for a tokenizer that knows only those. Encoding the
        text between them piece by piece would be wrong, since SentencePiece starts each piece with a space.
        """
        backend, real_ids = self._aliased
        text = self._marks.sub(lambda found: _alias(self.added_ids[found[0]]), text)
        text = _ESCAPED.sub(lambda found: self._added[int(found[1])].content, text)
        ids = []
        for token in backend.encode(text, add_special_tokens=False).ids:
            spelling = self._added[token].content if token in self.control and token in self._added else ""
            if spelling and spelling in text:  # the vocabulary's own merges led to a control token
                ids += [piece.id for letter in spelling for piece in backend.model.tokenize(letter)]
            else:
                ids.append(real_ids.get(token, token))
        return ids

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by secret aliases, and the real id of each alias."""
        backend = self._new_backend()
        control = {index: token for index, token in self._added.items() if index in self.control}
        backend.add_special_tokens([token.content for token in control.values() if not token.special])
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(_alias(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for i, token in control.items()
            ]
        )
        return backend, {backend.encode(_alias(i), add_special_tokens=False).ids[0]: i for i in control}


def check_template_args(arguments: TemplateArgs) -> None:
    if arguments is not None and not isinstance(arguments, Mapping):
        raise UsageError('Give template arguments as a dictionary, such as {"enable_thinking": False}.')
    if taken := [name for name in _SET_BY_THE_CALL if name in (arguments or {})]:
        raise UsageError(f"{taken[0]} can't be a template argument, since each call sets it. Leave it out.")


def _for_template(message: Message, as_parts: bool) -> dict[str, Any]:
    """Templates test whether a key is there, so one whose value is None must not be."""
    fields = {key: value for key, value in message.items() if value is not None}
    if as_parts and isinstance(fields.get("content"), str):
        fields["content"] = [{"type": "text", "text": fields["content"]}]
    reasoning = next((fields[key] for key in _REASONING_KEYS if key in fields), None)
    if reasoning is None:
        return fields
    return {"thinking": reasoning} | fields | {"reasoning_content": reasoning}


def _cut_at_end(text: str) -> str:
    """Leaves the last message open. If the template trimmed the space after _END, it trims messages."""
    before, found, after = text.rpartition(_END)
    if not found:
        raise UsageError("The model's chat template drops the last message, so it can't be continued.")
    return before if after.startswith(" ") else before.rstrip()


def _alias(token: int) -> str:
    return f"<{token}:{_SECRET}>"
