"""A loaded model: what qnn_llama.load returns."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self
from weakref import WeakSet

import numpy as np

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.base import Engine
from qnn_llama.runner.engines.policies import POLICIES
from qnn_llama.runner.engines.prefiller import Prefiller
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.images.store import Album
from qnn_llama.runner.sampling.grammar import TokenTrie
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.conversation import Conversation
from qnn_llama.runner.session.session import Session
from qnn_llama.runner.speculation.continuations import Continuations
from qnn_llama.text.messages import Message, Tools, check_length, checked_messages, checked_tools
from qnn_llama.text.spec import TokenizerSpec
from qnn_llama.text.tokenizer import TemplateArgs, Tokenizer


@dataclass(frozen=True)
class Drafting:
    """What a bundle has for drafts to come from, beside the conversation."""

    table: Continuations | None = None
    engine: Engine | None = None  # of a draft model
    cost: float = 0.0  # the bytes of one of its calls, over those of one of the model's


class Model:
    """Each thread may use a session of its own. Their calls of the engine take turns.

    `opening` is a saved session that holds the default system prompt and its cache.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: TokenizerSpec | None,
        kv_updater: str = "smart_mask",
        load_seconds: float = 0.0,
        opening: Path | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self.engine, self.drafting = engine, drafting or Drafting()
        self._sessions: WeakSet[Session] = WeakSet()
        self._closed = False
        if kv_updater not in POLICIES:
            self.close()
            raise UsageError(f"There is no KV updater {kv_updater!r}. Use {' or '.join(POLICIES)}.")
        self.policy, self.load_seconds = POLICIES[kv_updater], load_seconds
        self._spec, self._opening_file = tokenizer, opening

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._spec is None:
            raise UsageError("This model has no tokenizer, so it takes only ids. Export it with --tokenizer.")
        return Tokenizer(self._spec)

    @cached_property
    def token_trie(self) -> TokenTrie:
        return TokenTrie(self.tokenizer)

    @cached_property
    def opening(self) -> saved.SavedSession | None:
        return saved.load(self._opening_file, self.engine) if self._opening_file else None

    @property
    def system(self) -> str | None:
        """The system prompt of a session that isn't given one."""
        return self.opening.messages[0]["content"] if self.opening else None

    def logits(self, ids: Iterable[int], adapter: str | None = None) -> Floats:
        """float32 [len(ids), vocab], from an empty cache."""
        self._check_open()
        ids = self.checked_ids(ids)
        with closing(Stepper(self.engine, self.policy, adapter)) as stepper:
            if len(ids) > stepper.capacity:
                raise ContextOverflow(
                    f"There are {len(ids)} tokens, and the context holds {stepper.capacity}. "
                    "Give fewer, or export a larger --context."
                )
            logits, done = np.empty((len(ids), self.engine.plan.vocabulary), np.float32), 0
            for result in Prefiller().run(stepper, ids, read=len(ids)):
                logits[done : len(stepper.ids)] = result.logits
                done = len(stepper.ids)
        return logits

    def session(
        self,
        system: str | None = None,
        overflow: Literal["error", "slide"] = "error",
        *,
        adapter: str | None = None,
        template_args: TemplateArgs = None,
        token_by_token: bool = False,
    ) -> Session:
        """A conversation with a cache of its own. `token_by_token` prefills on the decode graph alone."""
        self._check_open()
        if overflow not in ("error", "slide"):
            raise UsageError(f"overflow can't be {overflow!r}. Use error or slide.")
        system = self.system if system is None else system
        session = Session(
            self, system, overflow == "slide", Prefiller(token_by_token), adapter, template_args
        )
        self._sessions.add(session)
        return session

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Tools,
        template_args: TemplateArgs,
        continue_final_message: bool,
        album: Album | None = None,
    ) -> Conversation:
        """A prompt that has a chat template."""
        album = album or Album(self.engine.plan.images)
        checked = checked_messages(album.attach(messages))
        if continue_final_message and checked[-1]["role"] != "assistant":
            raise UsageError("Only the assistant's message can be continued. End the list with one.")
        return Conversation(
            self.tokenizer, album, checked, checked_tools(tools), template_args, continue_final_message
        )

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
        size = self.engine.plan.vocabulary
        if (stray := next((token for token in checked if not 0 <= token < size), None)) is not None:
            raise UsageError(f"The model has no token {stray}. Its ids run from 0 to {size - 1}.")
        return checked

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with ExitStack() as stack:
                for engine in filter(None, (self.engine, self.drafting.engine)):
                    stack.callback(engine.close)
                for session in self._sessions:
                    stack.callback(session.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("The model is closed. Load it again with qnn_llama.load.")
