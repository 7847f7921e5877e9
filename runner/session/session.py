"""A conversation and its cache. Whatever has happened, the next token is that of a fresh prefill."""

import copy
import os
from collections.abc import Generator, Iterable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Self

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.files import user_path
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.prefiller import Prefiller
from qnn_llama.runner.engines.sequence import Stepper, common_prefix
from qnn_llama.runner.engines.stats import Tally
from qnn_llama.runner.images.store import Album, Photo
from qnn_llama.runner.images.tiles import Picture
from qnn_llama.runner.sampling.logprobs import Logprob, logprob_of
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.conversation import Conversation, slide_tokens
from qnn_llama.runner.session.generation import Turn
from qnn_llama.runner.session.reply import Options, Piece, Reply
from qnn_llama.runner.session.turn_setup import TurnSetup, overflow_error
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.runner.speculation.drafts import Drafter
from qnn_llama.text.messages import Message, Tools, checked_messages, text_of
from qnn_llama.text.tokenizer import TemplateArgs, check_template_args

if TYPE_CHECKING:
    from qnn_llama.runner.session.model import Model

Stream = Generator[Piece, None, None]


class Session:
    """A call that fails leaves it as it was. Only cancel is safe from other threads."""

    def __init__(
        self,
        model: "Model",
        system: str | None,
        slides: bool,
        prefiller: Prefiller,
        adapter: str | None = None,
        template_args: TemplateArgs = None,
    ) -> None:
        check_template_args(template_args)
        self.adapter, self.template_args = adapter, dict(template_args or {})
        self._model, self._slides, self._prefiller = model, slides, prefiller
        self._system = [] if system is None else checked_messages([{"role": "system", "content": system}])
        self._messages = self._system
        # The stepper may hold more after an undo, or fewer after a failure. The next call mends that.
        self._ids: list[int] = []
        self._dropped, self._album = 0, Album(model.engine.plan.images)
        self._stepper = Stepper(model.engine, model.policy, adapter)
        if model.opening and not adapter:
            self._stepper.write(model.opening.ids, model.opening.entries)
        self._drafter: Drafter | None = None
        draft, cost = model.drafting.engine, model.drafting.cost
        self._draft_model = DraftModel(Stepper(draft, model.policy), cost) if draft else None
        self._stream: Stream | None = None
        self._cancelled = self._closed = False

    @property
    def tokens(self) -> list[int]:
        """The ids in the cache."""
        return self._ids.copy()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation, which may be edited and given back to chat."""
        return copy.deepcopy(self._messages)

    @messages.setter
    def messages(self, messages: Sequence[Message]) -> None:
        self._begin()
        self._messages, self._ids = checked_messages(self._album.attach(messages)) if messages else [], []
        self._system = self._leading_system()

    @property
    def dropped_tokens(self) -> int:
        """How many tokens sliding has dropped so far."""
        return self._dropped

    def feed(self, ids: Iterable[int]) -> Floats:
        """Append ids to the cache. Returns the logits [vocab] after the last."""
        self._begin()
        new, capacity = self._without_images(self._model.checked_ids(ids)), self._stepper.capacity
        whole = kept = self._ids + new
        self._stepper.show(photos := self._album.of(self._messages))
        if len(whole) > capacity and self._slides and not photos:
            kept = slide_tokens(whole, capacity, newest=len(new))
        if len(kept) > capacity:
            raise ContextOverflow(
                f"{len(new)} tokens after {len(kept) - len(new)} make {len(kept)}, and the context holds "
                f"{capacity}. Feed fewer, or export a larger --context."
            )
        *_, result = self._prefiller.run(self._stepper, kept, read=1)
        assert result.logits is not None
        self._ids, self._dropped = kept, self._dropped + len(whole) - len(kept)
        return result.logits[0]

    def score(self, prompt: str | Iterable[int], top: int = 0) -> list[Logprob]:
        """How likely each token of a text is, from the second on, with `top` alternatives. It replaces the cache."""
        self._begin()
        Options.parse({"logprobs": top})
        ids, scores = self._without_images(self._model.prompt_ids(prompt)), list[Logprob]()
        if len(ids) > self._stepper.capacity:
            raise overflow_error(len(ids), self._stepper.capacity, [])
        for result in self._prefiller.run(self._stepper, ids, read=len(ids)):
            assert result.logits is not None
            following = zip(ids[len(scores) + 1 :], result.logits, strict=False)
            scores += [logprob_of(token, logits, top, self._model.tokenizer) for token, logits in following]
        self._ids = ids
        return scores

    def chat(self, message: str | Sequence[Message], **options: Any) -> Reply:
        """Answer the user's next message, or a list of messages that replaces the conversation."""
        return _reply(self.stream(message, **options))

    def stream(
        self,
        message: str | Sequence[Message],
        *,
        images: Picture | Sequence[Picture] | None = None,
        tools: Tools = None,
        template_args: TemplateArgs = None,
        continue_final_message: bool = False,
        **options: Any,
    ) -> Stream:
        """Like chat, piece by piece. Leaving the stream early cancels the reply."""
        self._begin()
        check_template_args(template_args)
        given = images if isinstance(images, list | tuple) else [] if images is None else [images]
        if isinstance(message, str):
            parts = [*({"type": "image", "image": each} for each in given), {"type": "text", "text": message}]
            message = [*self._messages, {"role": "user", "content": parts}]
        elif given:
            raise UsageError(
                'In a list of messages, give an image as a part: {"type": "image", "image": FILE}.'
            )
        arguments = self.template_args | dict(template_args or {})
        conversation = self._model.conversation(
            message, tools, arguments, continue_final_message, self._album
        )
        self._album.keep_only([*self._messages, *conversation.messages])
        return self._start(conversation, options)

    def complete(self, prompt: str | Iterable[int], **options: Any) -> Reply:
        """Continue text or ids with no chat template. The messages aren't used or changed."""
        return _reply(self.stream_completion(prompt, **options))

    def stream_completion(self, prompt: str | Iterable[int], **options: Any) -> Stream:
        """Like complete, piece by piece."""
        self._begin()
        return self._start(self._without_images(self._model.prompt_ids(prompt)), options)

    def cancel(self) -> None:
        """End the reply that is being generated, keeping what it has said."""
        self._cancelled = True

    def undo(self) -> str:
        """Take back the user's last message and all after it. Returns that message, to edit or ask again."""
        self._begin()
        asked = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        if not asked:
            raise UsageError("There is no turn to undo.")
        kept, message = self._messages[: asked[-1]], self._messages[asked[-1]]
        ids = self._model.tokenizer.encode_chat(kept, False, None, self.template_args) if asked[1:] else []
        ids = self._album.expand(ids, kept) if ids else ids
        self._messages, self._ids = kept, ids[: common_prefix(ids, self._ids)]
        return text_of(message)

    def reset(self) -> None:
        """Forget everything but the system prompt: the conversation's, or else the latest that there was."""
        self._begin()
        self._messages, self._ids = self._system, []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the conversation and its cache to a file."""
        self._begin()
        saved.check_writable(file := user_path(path))
        saved.save(file, self._snapshot(), self._model.engine, self.adapter)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Become a saved session, with no prefill."""
        self._begin()
        session = saved.load(user_path(path), self._model.engine, self.adapter)
        capacity = self._stepper.capacity
        if len(session.ids) > capacity:
            raise ContextOverflow(
                f"{path} has {len(session.ids)} tokens, and the context holds {capacity}. Load a larger one."
            )
        self._become(session)

    def copy_from(self, other: "Session") -> None:
        """Take another session's conversation and, if it has the same adapter, its cache."""
        if other._model is not self._model:
            raise UsageError("The other session belongs to another model. Assign its messages instead.")
        self._begin()
        other._begin()
        if other.adapter == self.adapter:
            self._become(other._snapshot())
        else:
            self._album.add(other._album.of(other._messages))
            self.messages = other._messages

    def close(self) -> None:
        """Free the cache."""
        if not self._closed:
            self._begin()
            self._closed = True
            self._stepper.close()
            if self._draft_model:
                self._draft_model.stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(self) -> None:
        if self._closed:
            raise UsageError("The session is closed. Open another with model.session().")
        if self._stream:
            self._stream.close()
        self._stream, self._cancelled, self._stepper.tally = None, False, Tally()
        self._system = self._leading_system() or self._system

    def _snapshot(self) -> saved.SavedSession:
        self._stepper.show(photos := self._album.of(self._messages))
        self._stepper.forget_scattered()
        list(self._prefiller.run(self._stepper, self._ids, read=0))
        images = {(photo.key, photo.grid): photo.embeddings(self._stepper.encode_tile) for photo in photos}
        return saved.SavedSession(self.tokens, self.messages, self._stepper.read(), images)

    def _become(self, session: saved.SavedSession) -> None:
        self._album.add(Photo(key, grid, rows=[rows]) for (key, grid), rows in session.images.items())
        self._stepper.show(self._album.of(session.messages))
        self._stepper.write(session.ids, session.entries)
        self._ids, self._messages = session.ids, session.messages
        self._system = self._leading_system()

    def _without_images(self, ids: list[int]) -> list[int]:
        if (format := self._model.engine.plan.images) and format.token in ids:
            raise UsageError(
                f"The token {format.token} stands for an image. Give images to chat, and leave it out."
            )
        return ids

    def _leading_system(self) -> list[dict[str, Any]]:
        return list(takewhile(lambda message: message["role"] in ("system", "developer"), self._messages))

    def _start(self, prompt: Conversation | list[int], options: dict[str, Any]) -> Stream:
        self._drafter = self._drafter or Drafter(self._model.tokenizer.stop_ids, self._model.drafting.table)
        setup = TurnSetup(
            self._model,
            self._stepper,
            self._prefiller,
            self._drafter,
            self._slides,
            lambda: self._cancelled,
            self._draft_model,
        )
        self._stream = self._pieces(setup.begin(prompt, options))
        return self._stream

    def _pieces(self, turn: Turn) -> Stream:
        before, prompt_tokens = (self._ids, self._messages, self._dropped), len(turn.ids)
        said, conversation = turn.transcript, None
        try:
            for piece in turn.run():
                # The turn is closed after every token, so a reader may walk away at any of them.
                self._ids, self._dropped = turn.ids[: turn.fed], before[2] + turn.dropped
                if conversation := turn.conversation:
                    self._messages = conversation.with_answer(said.text, said.reasoning)
                if piece:
                    yield piece
            stats = self._stepper.tally.stats(self._model.load_seconds, prompt_tokens, len(turn.tokens))
            reply = turn.reply(self._model.engine.name, stats)
            if conversation and reply.tool_calls:
                self._messages = conversation.with_answer(reply.content, reply.reasoning, reply.tool_calls)
        except (Exception, KeyboardInterrupt):
            self._ids, self._messages, self._dropped = before
            raise
        yield Piece("", reply, logprobs=turn.unsent_logprobs())


def _reply(stream: Stream) -> Reply:
    return next(piece.reply for piece in stream if piece.reply)
