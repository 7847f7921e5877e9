"""A session whose cache lies on this machine."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.files import user_path
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.sequence import CachedSequence, common_prefix
from qnn_llama.runner.images.store import ImageStore, StoredImage
from qnn_llama.runner.sampling.logprobs import Logprob, logprob_of
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.conversation import Conversation, slide_tokens
from qnn_llama.runner.session.interface import File, Model, Session, SessionOptions
from qnn_llama.runner.session.reply import Stream
from qnn_llama.runner.session.state import State
from qnn_llama.runner.session.turn import Setup, Speculation, Turn, overflow_error
from qnn_llama.runner.speculation.continuations import Continuations
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.runner.speculation.drafts import Drafter
from qnn_llama.text.messages import Message, checked_messages, text_of


class HostSession(Session):
    def __init__(
        self,
        model: Model,
        options: SessionOptions,
        sequence: CachedSequence,
        continuations: Continuations | None,
        draft_model: DraftModel | None,
    ) -> None:
        super().__init__(model, options, ImageStore(model.plan.images))
        self._sequence, self._continuations, self._draft_model = sequence, continuations, draft_model
        self._speculation: Speculation | None = None  # it needs a tokenizer, which feed doesn't

    def feed(self, ids: Iterable[int]) -> Floats:
        self._begin()
        state, capacity = self._state, self._sequence.capacity
        new = self._without_images(self._model.checked_ids(ids))
        whole = kept = state.tokens + new
        self._sequence.set_images(images := self._images.of(state.window))
        if len(whole) > capacity and self._slides and not images:
            kept = slide_tokens(whole, capacity, newest=len(new))
        if len(kept) > capacity:
            raise ContextOverflow(
                f"{len(new)} tokens after {len(kept) - len(new)} make {len(kept)}, and the context holds "
                f"{capacity}. Feed fewer, or export a larger --context."
            )
        *_, (logits,) = self._sequence.prefill(kept, read=1)
        dropped = state.dropped_tokens + len(whole) - len(kept)
        self._state = replace(state, tokens=kept, dropped_tokens=dropped)
        return logits

    def score(self, prompt: str | Iterable[int], top: int = 0) -> list[Logprob]:
        self._begin()
        Options.parse({"logprobs": top})
        ids = self._without_images(self._model.prompt_ids(prompt))
        if len(ids) > self._sequence.capacity:
            raise overflow_error(len(ids), self._sequence.capacity, [])
        rows = (row for logits in self._sequence.prefill(ids, read=len(ids)) for row in logits)
        tokenizer = self._model.tokenizer
        scores = [logprob_of(token, row, top, tokenizer) for row, token in zip(rows, ids[1:], strict=False)]
        self._state = replace(self._state, tokens=ids)
        return scores

    def undo(self) -> str:
        self._begin()
        if not (turns := self._state.turns):
            raise UsageError("There is no turn to undo.")
        message = self._state.messages[turns[-1]]
        state = self._state.with_messages(self._state.messages[: turns[-1]])
        kept = Conversation(self._model.tokenizer, self._images, state, template_args=self.template_args)
        ids = kept.encode(add_generation_prompt=False) if turns[1:] else []
        self._state = replace(state, tokens=ids[: common_prefix(ids, state.tokens)])
        return text_of(message)

    def reset(self) -> None:
        self._begin()
        self._state = State(self._system, dropped_tokens=self.dropped_tokens)

    def save(self, path: File) -> None:
        self._check_idle()
        self._begin()
        saved.check_writable(file := user_path(path))
        saved.save(file, self._snapshot(), self._sequence.engine, self.adapter)

    def restore(self, path: File) -> None:
        self._begin()
        session = saved.load(user_path(path), self._sequence.engine, self.adapter)
        if (length := len(session.state.tokens)) > self._sequence.capacity:
            raise ContextOverflow(
                f"{path} has {length} tokens, and the context holds {self._sequence.capacity}. Load a larger one."
            )
        self._become(session)

    def copy_from(self, other: Session) -> None:
        if not (isinstance(other, HostSession) and other._model is self._model):
            raise UsageError("The other session belongs to another model. Assign its messages instead.")
        self._check_idle()
        other._check_idle()
        self._begin()
        other._begin()
        if other.adapter == self.adapter:
            self._become(other._snapshot())
        else:
            images = other._images.of(other._state.messages)
            if images and (self._sequence.adapts_images or other._sequence.adapts_images):
                raise UsageError(
                    "The two adapters see images differently, and a session keeps only what it saw. "
                    "Give the new session the messages, with their images."
                )
            self._images.add(images)
            self._state, self._system = replace(other._state, tokens=[]), other._state.system

    def _set_messages(self, messages: Sequence[Message]) -> None:
        checked = checked_messages(self._images.attach(messages)) if messages else []
        self._state = replace(self._state.with_messages(checked), tokens=[])
        self._system = self._state.system

    def _chat(self, conversation: Conversation, appends: bool, options: dict[str, Any]) -> Stream:
        return self._pieces(self._turn(conversation, options))

    def _complete(self, prompt: str | Iterable[int], options: dict[str, Any]) -> Stream:
        return self._pieces(self._turn(self._without_images(self._model.prompt_ids(prompt)), options))

    def _turn(self, prompt: Conversation | list[int], options: dict[str, Any]) -> Turn:
        if not self._speculation:
            plan = self._model.plan
            drafter = Drafter(
                self._model.tokenizer.stop_ids, self._continuations, plan.row_cost, plan.can_rewind
            )
            self._speculation = Speculation(drafter, self._draft_model)
        setup = Setup(self._model, prompt, options, self._slides)
        return Turn(setup, self._sequence, self._speculation, lambda: self._cancelled)

    def _pieces(self, turn: Turn) -> Stream:
        before = self._state
        try:
            for piece in turn.run():
                # The state follows every token, so a reader may walk away at any of them.
                self._state = turn.state_after(before, piece.reply if piece else None)
                if piece:
                    yield piece
        except (Exception, KeyboardInterrupt):
            self._state = before
            raise

    def _snapshot(self) -> saved.SavedSession:
        state, sequence = self._state, self._sequence
        sequence.set_images(self._images.of(state.window))
        entries, images = sequence.read(state.tokens), self._images.of(state.messages)
        rows = {(image.key, image.grid): image.embeddings(sequence.encode_tile) for image in images}
        return saved.SavedSession(state, entries, rows)

    def _become(self, session: saved.SavedSession) -> None:
        self._images.add(StoredImage(key, grid, rows=[rows]) for (key, grid), rows in session.images.items())
        self._sequence.set_images(self._images.of(session.state.window))
        if session.entries is not None:
            self._sequence.write(session.state.tokens, session.entries)
        self._state, self._system = session.state, session.state.system

    def _without_images(self, ids: list[int]) -> list[int]:
        if (format := self._model.plan.images) and format.token in ids:
            raise UsageError(
                f"The token {format.token} stands for an image. Give images to chat, and leave it out."
            )
        return ids

    def _free(self) -> None:
        self._sequence.close()
        if self._draft_model:
            self._draft_model.sequence.close()
