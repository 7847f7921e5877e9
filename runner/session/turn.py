"""One reply: the prefill, then a decode step or a verified tree of drafts for each call, until something ends it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.runner.engines.stats import Stats
from qnn_llama.runner.sampling.calls import Calls
from qnn_llama.runner.sampling.constraint import Constraint
from qnn_llama.runner.sampling.grammar import Grammar, Guesses
from qnn_llama.runner.sampling.hold import Hold
from qnn_llama.runner.sampling.logprobs import Logprob, logprob_of
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.sampling.sampler import Sampler
from qnn_llama.runner.session.conversation import Conversation, slide_tokens
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.reply import FinishReason, Piece, Reply
from qnn_llama.runner.session.reply_text import ReplyText
from qnn_llama.runner.session.state import Messages, State
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.runner.speculation.drafts import Drafter, predicted_by
from qnn_llama.text.messages import image_keys
from qnn_llama.text.reasoning import Phase
from qnn_llama.text.tool_calls import split_calls

Sampled = tuple[int, Logprob | None]


@dataclass(frozen=True)
class Speculation:
    """Where a session's drafts come from. Both learn from one turn to the next."""

    drafter: Drafter
    draft_model: DraftModel | None


class Setup:
    """A prompt that fits, and what reads and writes its reply. Making it finds every mistake, with no engine."""

    def __init__(
        self, model: Model, prompt: Conversation | list[int], given: dict[str, Any], slides: bool
    ) -> None:
        tokenizer, defaults = model.tokenizer, model.tokenizer.spec.generation
        self.model, self.slides = model, slides
        self.options = options = Options.parse(given, defaults)
        if biased := options.logit_bias.keys() - defaults.logit_bias.keys():
            model.checked_ids(biased)
        self.conversation = conversation = prompt if isinstance(prompt, Conversation) else None
        ids = prompt.ids if isinstance(prompt, Conversation) else prompt
        capacity = max(shape.context for shape in model.plan.shapes)
        self.limit = options.max_new_tokens or _default_limit(len(ids), capacity, defaults.max_length)

        phase = self._first_phase()
        self.schemas = schemas = options.callable(conversation.tools if conversation else None)
        # A grammar needs an end token. Without one, a call that isn't required is only checked.
        is_held = schemas and (tokenizer.stop_ids or options.must_call)
        calls = Calls(tokenizer, lambda: model.token_trie, schemas) if is_held else None
        if not (hold := calls.hold(options) if calls else None) and options.constrained:
            hold = Hold([Grammar.of(model.token_trie, options)])
        self.constraint = Constraint(tokenizer, hold, calls, options.reasoning_budget, phase)
        self.sampler = Sampler.of(options, min(tokenizer.size, model.plan.vocabulary), self.constraint)
        preceding = [] if conversation and not conversation.continues else ids.copy()
        self.text = ReplyText(tokenizer, options, phase, bool(schemas), preceding)

        if conversation and slides and len(ids) > capacity:
            self.conversation = conversation.slid(capacity, reply_length=0)
        kept = self.conversation.ids if self.conversation else ids
        if len(kept) > capacity:
            raise overflow_error(
                len(kept), capacity, self.conversation.state.window if self.conversation else []
            )
        self.ids, self.dropped = model.checked_ids(kept), len(ids) - len(kept)

    def _first_phase(self) -> Phase:
        if not self.conversation:
            if self.options.reasoning_budget is not None:
                raise UsageError("Plain text has no reasoning, so leave out reasoning_budget, or use chat.")
            return "answer"
        phase, reasons = self.conversation.first_phase, self.model.tokenizer.conventions.reasoning.expected
        # Or any model could escape its constraint by writing the tag.
        is_held = self.options.constrained or self.options.must_call
        return "answer" if phase == "start" and is_held and not reasons else phase


class Turn:
    """Continues a conversation, or plain ids."""

    def __init__(
        self, setup: Setup, sequence: CachedSequence, speculation: Speculation, cancelled: Callable[[], bool]
    ) -> None:
        self._model, self._options, self._slides = setup.model, setup.options, setup.slides
        self._conversation, self._ids, self._limit = setup.conversation, setup.ids, setup.limit
        self._constraint, self._sampler, self._text = setup.constraint, setup.sampler, setup.text
        self._sequence, self._cancelled, self._dropped = sequence, cancelled, setup.dropped
        # Linear attention rounds a chunk differently from single tokens, so it takes the same calls with no drafts.
        in_chunks = any(state.update == "replace" for state in sequence.engine.plan.states)
        speculates = (setup.options.speculate or in_chunks) and sequence.draft_width
        self._speculation = speculation if speculates else None
        self._schemas = setup.schemas
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._end_logprob: Logprob | None = None
        self._fed = self._logprobs_sent = 0  # `_fed` counts the ids that the model has read
        self._stats = sequence.stats = Stats(
            load_seconds=setup.model.load_seconds,
            prompt_tokens=len(self._ids),
            timed_on_device=sequence.engine.timed_on_device,
        )
        if speculation.draft_model:
            speculation.draft_model.sequence.stats = self._stats

    def run(self) -> Iterator[Piece | None]:
        """After each token, what there is to show. The last piece has the whole reply."""
        reason: FinishReason | None = None
        while not reason:
            if not (sampled := self._next_tokens()):
                self._fed, reason = len(self._sequence.ids), "cancelled"
            for number, (token, logprob) in enumerate(sampled, 1):
                self._fed = len(self._ids)
                if token in self._model.tokenizer.stop_ids:
                    reason, self._end_logprob = "stop", logprob
                    break
                self._ids.append(token)
                self._tokens.append(token)
                self._logprobs += [logprob] if logprob else []
                self._stats.generated_tokens += 1
                yield self._piece(*self._text.push(token))
                if reason := self._reason_to_end(is_last=number == len(sampled)):
                    break
        yield self._piece(*self._text.finish())
        reply = self._reply("stop_string" if self._text.stopped else reason)
        yield Piece("", reply, "", self._unsent_logprobs())

    def state_after(self, before: State, reply: Reply | None) -> State:
        """The session's, if the turn ended here."""
        state, text = before, self._text
        if self._conversation and reply:
            state = self._conversation.with_answer(reply.content, reply.reasoning, reply.tool_calls)
        elif self._conversation:
            state = self._conversation.with_answer(text.text, text.reasoning)
        dropped = before.dropped_tokens + self._dropped
        return replace(state, tokens=self._ids[: self._fed], dropped_tokens=dropped)

    def _next_tokens(self) -> list[Sampled]:
        """One or more tokens, or none if cancelled in the middle of a prefill."""
        sequence, ids, speculation = self._sequence, self._ids, self._speculation
        sequence.set_images(self._conversation.images if self._conversation else [])
        sequence.rewind(ids, at_most=len(ids) - 1)
        if speculation and self._tokens and (behind := sequence.open_block(ids)) is not None:
            return self._speculate(speculation, behind)
        unshared = self._borrow_prefix()
        if unshared and not (sequence.keeps_prefixes or sequence.is_long(len(ids))):
            for _ in sequence.prefill(ids[:unshared], read=0):
                if self._cancelled() and len(sequence.ids) < unshared:
                    return []
            sequence.share_prefix(unshared)
            unshared = 0
        if not sequence.encode_images(self._cancelled):
            return []
        # The draft model reads the prompt now, or the reply would stall after its first token.
        if speculation and speculation.draft_model and self._limit - len(self._tokens) > 2:
            speculation.draft_model.catch_up(ids, self._cancelled)
        for logits in sequence.prefill(ids, read=1):
            if len(logits):
                if unshared:
                    sequence.share_prefix(unshared)
                return [self._sample(logits[0], ids)]
            if self._cancelled():
                break
        return []

    def _borrow_prefix(self) -> int:
        """Takes the system prompt's cache from another session. Returns its length if none had it, and else 0."""
        sequence, conversation = self._sequence, self._conversation
        if self._tokens or not conversation or sequence.is_isolated:
            return 0
        sequence.borrow_prefix(self._ids)
        is_new = not sequence.ids or len(conversation.state.turns) == 1
        return length if is_new and (length := conversation.shared_length) > len(sequence.ids) else 0

    def _speculate(self, speculation: Speculation, behind: list[int]) -> list[Sampled]:
        """Runs a tree of drafts, and samples down it for as long as they come true."""
        sequence, ids, grammar = self._sequence, self._ids, self._constraint.active_grammar
        width = min((sequence.draft_width or 1) - len(behind), 1 + sequence.room_after(len(ids)))
        depth = self._limit - len(self._tokens) - 1 if self._options.speculate else 0
        grow = partial(speculation.drafter.draft, ids, width, depth, grammar.narrow if grammar else None)
        draft_model = speculation.draft_model
        tree = (
            draft_model.improve(grow, ids, depth, self._sampler, self._cancelled) if draft_model else grow()
        )

        sampled: dict[int, Sampled] = {}  # by row
        predicted: list[Guesses] = []
        true_row: int | None = 0
        tokens, root = behind + tree.tokens, len(behind)
        parents = [*range(-1, root - 1), *(root + parent for parent in tree.parents)]
        for row, logits in enumerate(sequence.run(tokens, range(root, len(tokens)), parents)):
            if row == true_row:  # a row comes after its parent, so one pass finds the whole branch
                token, _ = sampled[row] = self._sample(logits, ids + tree.branch(row))
                true_row = None if self._constraint.finished else tree.child(row, token)
                predicted.append([(token, 1.0)])
            else:
                predicted.append(predicted_by(logits, self._sampler))
        sequence.accept(tokens, [*range(root), *(root + row for row in sampled)])
        speculation.drafter.learn(tree, predicted, list(sampled))
        return list(sampled.values())

    def _sample(self, logits: Floats, ids: list[int]) -> Sampled:
        token, top = self._sampler.sample(logits, ids), self._options.logprobs
        return token, None if top is None else logprob_of(token, logits, top, self._model.tokenizer)

    def _reason_to_end(self, is_last: bool) -> FinishReason | None:
        """`is_last` is for the last token of its call, which is the one that the sampler has got to."""
        if self._text.stopped:
            return "stop_string"
        if is_last and self._constraint.finished:
            return "stop"
        if len(self._tokens) >= self._limit:
            return "length"
        if self._cancelled():
            return "cancelled"
        return None if self._make_room() else "context_full"

    def _make_room(self) -> bool:
        """Slide if that is needed and allowed. False if the ids still don't fit."""
        before, capacity, tokens = len(self._ids), self._sequence.capacity, self._tokens
        if before > capacity and self._slides:
            if self._conversation:
                slid = self._conversation.slid(capacity, len(tokens))
                if len(slid.ids) + len(tokens) > capacity:
                    return False
                self._conversation, self._ids = slid, slid.ids + tokens
            else:
                self._ids = slide_tokens(self._ids, capacity, newest=1)
            self._dropped += before - len(self._ids)
        return len(self._ids) <= capacity

    def _piece(self, reasoning: str, text: str) -> Piece | None:
        return Piece(text, None, reasoning, self._unsent_logprobs()) if reasoning or text else None

    def _unsent_logprobs(self) -> tuple[Logprob, ...]:
        unsent, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return tuple(unsent)

    def _reply(self, reason: FinishReason) -> Reply:
        content, calls = self._text.text, list[dict[str, Any]]()
        if self._schemas:
            content, calls = split_calls(content, self._schemas, self._model.tokenizer.conventions.calls)
        self._sequence.stats = Stats()  # later calls aren't this reply's
        return Reply(
            text=self._text.text,
            tokens=self._tokens,
            finish_reason=reason,
            engine=self._model.engine_name,
            stats=self._stats,
            dropped_tokens=self._dropped,
            reasoning=self._text.reasoning,
            tool_calls=calls[: self._options.most_calls],
            logprobs=None if self._options.logprobs is None else self._logprobs,
            end_logprob=self._end_logprob,
            content=content,
        )


def _default_limit(prompt_tokens: int, capacity: int, max_length: int | None) -> int:
    if not max_length or max_length >= capacity:
        return capacity
    if prompt_tokens >= max_length:
        raise UsageError(
            f"The prompt comes to {prompt_tokens} tokens, and the model's generation_config.json sets "
            f"max_length to {max_length}. Give max_new_tokens, which overrides it."
        )
    return max_length - prompt_tokens


def overflow_error(tokens: int, capacity: int, messages: Messages) -> ContextOverflow:
    roles = [message["role"] for message in messages]
    remedy = "Shorten the message or the system prompt" if "system" in roles else "Shorten it"
    if image_keys(messages):
        remedy = "Give fewer images, export with a smaller --image-size"
    elif roles.count("user") > 1:
        remedy = "Shorten the message, drop earlier turns (overflow slide does that)"
    return ContextOverflow(
        f"The prompt comes to {tokens} tokens, and the context holds {capacity}. "
        f"{remedy}, or export a larger --context."
    )
