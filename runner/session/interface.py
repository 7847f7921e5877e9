"""What qnn_llama.load returns, and its sessions, wherever they run. docs/chat.md is their manual."""

import copy
import operator
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self
from weakref import WeakSet, ref

from qnn_llama.errors import UsageError
from qnn_llama.model.plan import Plan
from qnn_llama.model.steps import Floats
from qnn_llama.runner.embedding.embedder import Encoded, cut_note
from qnn_llama.runner.images.store import ImageStore
from qnn_llama.runner.images.tiles import ImageSource
from qnn_llama.runner.sampling.grammar import TokenTrie
from qnn_llama.runner.sampling.logprobs import Logprob
from qnn_llama.runner.session.conversation import Conversation
from qnn_llama.runner.session.open_stream import OpenStream
from qnn_llama.runner.session.reply import Reply, Stream
from qnn_llama.runner.session.state import Messages, State
from qnn_llama.text.messages import Message, Tools, check_length, checked_messages, checked_tools
from qnn_llama.text.spec import TokenizerSpec
from qnn_llama.text.template import wall_clock
from qnn_llama.text.tokenizer import TemplateArgs, Tokenizer, check_template_args

File = str | os.PathLike[str]


@dataclass(frozen=True)
class SessionOptions:
    """The arguments of Model.session, which the native runtime takes under the same names."""

    system: str | None
    overflow: Literal["error", "slide"]
    adapter: str | None
    template_args: TemplateArgs
    token_by_token: bool
    isolated: bool


class Session(ABC):
    """A conversation and its cache. Whatever has happened, the next token is that of a fresh prefill.

    A call that fails leaves it as it was. Only cancel and close are safe from other threads.
    """

    def __init__(self, model: "Model", options: SessionOptions, images: ImageStore) -> None:
        check_template_args(options.template_args)
        self.adapter, self.template_args = options.adapter, dict(options.template_args or {})
        self._model, self._images, self._slides = model, images, options.overflow == "slide"
        system = {"role": "system", "content": options.system}
        self._state = State([] if options.system is None else checked_messages([system]))
        check_length(options.system or "")
        self._system = self._state.system  # what reset goes back to
        self._stream: Callable[[], OpenStream | None] = lambda: None
        self._cancelled = self._closed = False

    @property
    def tokens(self) -> list[int]:
        """The ids in the cache."""
        return self._state.tokens.copy()

    @property
    def messages(self) -> Messages:
        """A copy of the whole conversation, which may be edited and given back to chat."""
        return copy.deepcopy(self._state.messages)

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        self._begin()
        self._set_messages(messages)

    @property
    def dropped_tokens(self) -> int:
        """How many tokens have slid out of the model's window so far."""
        return self._state.dropped_tokens

    def chat(self, message: str | Sequence[Message], **options: Any) -> Reply:
        """Answer the user's next message, or a list of messages that replaces the conversation."""
        return _reply(self.stream(message, **options))

    def stream(
        self,
        message: str | Sequence[Message],
        *,
        images: ImageSource | Sequence[ImageSource] | None = None,
        tools: Tools = None,
        template_args: TemplateArgs = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Stream:
        """Like chat, piece by piece. Leaving the stream early cancels the reply."""
        self._begin()
        tools = None if options.get("tool_choice") == "none" else tools
        whole = self._conversation(message, images, tools, template_args, continue_final_message)
        return self._share(self._chat(whole, isinstance(message, str), options))

    def count_tokens(
        self,
        message: str | Sequence[Message],
        *,
        images: ImageSource | Sequence[ImageSource] | None = None,
        tools: Tools = None,
        template_args: TemplateArgs = None,
        continue_final_message: bool = False,
    ) -> int:
        """Of the prompt that chat would read, before any sliding. The session stays as it is."""
        self._check_idle()
        self._begin()
        return len(self._conversation(message, images, tools, template_args, continue_final_message).ids)

    def _conversation(
        self,
        message: str | Sequence[Message],
        images: ImageSource | Sequence[ImageSource] | None,
        tools: Tools,
        template_args: TemplateArgs,
        continues: bool,
    ) -> Conversation:
        check_template_args(template_args)
        given = images if isinstance(images, list | tuple) else [] if images is None else [images]
        if appends := isinstance(message, str):
            parts = [*({"type": "image", "image": each} for each in given), {"type": "text", "text": message}]
            message = [{"role": "user", "content": parts}]
        elif given:
            raise UsageError(
                'In a list of messages, give an image as a part: {"type": "image", "image": FILE}.'
            )
        tools, arguments = checked_tools(tools), self.template_args | dict(template_args or {})
        self._prepare()
        earlier, new = self._state.messages, checked_messages(self._images.attach(message))
        self._images.keep_only(earlier + new)
        state = self._model.dated(self._state.with_messages(earlier + new if appends else new), self.adapter)
        return Conversation(self._model.tokenizer, self._images, state, tools, arguments, continues)

    def complete(self, prompt: str | Iterable[int], **options: Any) -> Reply:
        """Continue text or ids with no chat template. The messages aren't used or changed."""
        return _reply(self.stream_completion(prompt, **options))

    def stream_completion(self, prompt: str | Iterable[int], **options: Any) -> Stream:
        """Like complete, piece by piece."""
        self._begin()
        return self._share(self._complete(prompt, options))

    @abstractmethod
    def feed(self, ids: Iterable[int]) -> Floats:
        """Append ids to the cache. Returns the logits [vocab] after the last."""

    @abstractmethod
    def score(self, prompt: str | Iterable[int], top: int = 0) -> list[Logprob]:
        """How likely each token of a text is, from the second on, with `top` alternatives. It replaces the cache."""

    def cancel(self) -> None:
        """End the reply that is being generated, keeping what it has said."""
        self._cancelled = True

    def forget_date(self) -> None:
        """The next reply is dated as a new conversation's is. The messages and the cache stay."""
        self._begin()
        self._prepare()
        self._state = replace(self._state, date=None)

    @abstractmethod
    def undo(self) -> str:
        """Take back the user's last message and all after it. Returns that message, to edit or ask again."""

    @abstractmethod
    def reset(self) -> None:
        """Forget everything but the system prompt: the conversation's, or else the latest that there was."""

    @abstractmethod
    def save(self, path: File) -> None:
        """Write the conversation and its cache to a file."""

    @abstractmethod
    def restore(self, path: File) -> None:
        """Become a saved session. That takes no prefill, unless the model has been updated since."""

    @abstractmethod
    def copy_from(self, other: "Session") -> None:
        """Take another session's conversation and, if it has the same adapter, its cache."""

    def close(self) -> None:
        """Free the cache. A reply that is under way, in any thread, ends as cancelled."""
        if not self._closed:
            if stream := self._stream():
                self.cancel()
                stream.finish()
            self._begin()
            self._closed = True
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _share(self, pieces: Stream) -> Stream:
        self._stream = ref(stream := OpenStream(pieces))
        return stream.read()

    def _check_idle(self) -> None:
        """For a call that copies a conversation, which is no reason to cut a reply short."""
        if (stream := self._stream()) and stream.unfinished and not self._cancelled:
            raise UsageError(
                "The session is in the middle of a reply. Read its stream to the end, or cancel it."
            )

    def _begin(self) -> None:
        """Every call starts with this, which ends a stream that was left unfinished."""
        if self._closed:
            raise UsageError("The session is closed. Open another with model.session().")
        if stream := self._stream():
            stream.leave()
        self._cancelled, self._system = False, self._state.system or self._system

    def _prepare(self) -> None:  # noqa: B027 - a session on this machine is always ready
        """Comes before a call reads the state or attaches images."""

    @abstractmethod
    def _chat(self, conversation: Conversation, appends: bool, options: dict[str, Any]) -> Stream:
        """If it `appends`, only the last message is new. A mistake raises at once."""

    @abstractmethod
    def _complete(self, prompt: str | Iterable[int], options: dict[str, Any]) -> Stream: ...

    @abstractmethod
    def _set_messages(self, messages: Sequence[Message]) -> None: ...

    @abstractmethod
    def _free(self) -> None: ...


def _reply(stream: Stream) -> Reply:
    return next(piece.reply for piece in stream if piece.reply)


def _with_warning(result: Encoded) -> Floats:
    if note := cut_note(result):
        warnings.warn(note, stacklevel=3)
    return result.vectors


class Model(ABC):
    """Each thread may use a session of its own. Their calls of the engine take turns."""

    def __init__(
        self,
        *,
        engine_name: str,
        plan: Plan,
        tokenizer: TokenizerSpec | None,
        adapters: Mapping[str, str],
        system: str | None,
        system_date: int | None,
        load_seconds: float,
    ) -> None:
        self.engine_name, self.plan, self.adapters = engine_name, plan, adapters
        self.system = system  # the system prompt of a session that isn't given one
        self._system_date = system_date  # that its cache was computed with
        self.load_seconds, self._spec = load_seconds, tokenizer
        self._sessions: WeakSet[Session] = WeakSet()
        self._closed = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._spec is None:
            raise UsageError("This model has no tokenizer, so it takes only ids. Export it with --tokenizer.")
        return Tokenizer(self._spec)

    @cached_property
    def token_trie(self) -> TokenTrie:
        return TokenTrie(self.tokenizer)

    @abstractmethod
    def logits(self, ids: Iterable[int], adapter: str | None = None) -> Floats:
        """float32 [len(ids), vocab], from an empty cache."""

    def embed(self, texts: Iterable[str], *, prompt_name: str | None = None) -> Floats:
        """float32 [len(texts), dimensions], from an embedding model. It warns if a text was cut."""
        return _with_warning(self.encode(texts, prompt_name=prompt_name))

    def rerank(self, query: str, documents: Iterable[str], *, prompt_name: str | None = None) -> Floats:
        """A reranker's score for each document, float32 [len(documents)]. It warns if a pair was cut."""
        if query is None:
            raise UsageError("The query is None. Give a text.")
        return _with_warning(self.encode(documents, query=query, prompt_name=prompt_name))[:, 0]

    def encode(
        self, texts: Iterable[str], *, query: str | None = None, prompt_name: str | None = None
    ) -> Encoded:
        """embed or, with a query, rerank, with each text's counts of tokens in place of a warning."""
        raise UsageError(
            "This model generates text. To embed or rerank, export a model for that: see docs/embeddings.md."
        )

    def session(
        self,
        system: str | None = None,
        overflow: Literal["error", "slide"] = "error",
        *,
        adapter: str | None = None,
        template_args: TemplateArgs = None,
        token_by_token: bool = False,
        isolated: bool = False,
    ) -> Session:
        """A conversation with a cache of its own. `token_by_token` prefills on the decode graph alone.

        An `isolated` one shares no system prompt's cache, so that its speed tells nothing of other sessions.
        """
        self._check_open()
        self.plan.check_generates("A session")
        if overflow not in ("error", "slide"):
            raise UsageError(f"overflow can't be {overflow!r}. Use error or slide.")
        system = self.system if system is None else system
        session = self._open_session(
            SessionOptions(system, overflow, adapter, template_args, token_by_token, isolated)
        )
        self._sessions.add(session)
        return session

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        template_args: TemplateArgs = None,
        continue_final_message: bool = False,
        adapter: str | None = None,
    ) -> Conversation:
        """The messages in the chat template, as a new session would have them."""
        store = ImageStore(self.plan.images)
        state = self.dated(State(checked_messages(store.attach(messages))), adapter)
        tools = checked_tools(tools)
        return Conversation(self.tokenizer, store, state, tools, template_args, continue_final_message)

    def dated(self, state: State, adapter: str | None) -> State:
        """With the date to print. A pack's own system prompt keeps that of its cache, which no adapter can use."""
        if state.date is not None:
            return state
        is_cached = not adapter and state.messages[:1] == [{"role": "system", "content": self.system}]
        date = self._system_date if is_cached else None
        return replace(state, date=wall_clock() if date is None else date)

    def prompt_ids(self, prompt: str | Iterable[int]) -> list[int]:
        """The ids of a prompt that has no chat template."""
        if isinstance(prompt, str):
            check_length(prompt)
            return self.checked_ids(self.tokenizer.encode_prompt(prompt))
        return self.checked_ids(prompt)

    def checked_ids(self, ids: Iterable[int]) -> list[int]:
        """`ids` as a list of ints that the model can read."""
        try:
            checked = [operator.index(token) for token in ids]
        except TypeError:
            raise UsageError("Token ids must be a flat sequence of integers.") from None
        if not checked:
            raise UsageError("The prompt is empty. Give at least one token.")
        size = self.plan.vocabulary
        if (stray := next((token for token in checked if not 0 <= token < size), None)) is not None:
            raise UsageError(f"The model has no token {stray}. Its ids run from 0 to {size - 1}.")
        return checked

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with ExitStack() as stack:
                stack.callback(self._free)
                for session in list(self._sessions):
                    stack.callback(session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("The model is closed. Load it again with qnn_llama.load.")

    @abstractmethod
    def _open_session(self, options: SessionOptions) -> Session: ...

    @abstractmethod
    def _free(self) -> None: ...
