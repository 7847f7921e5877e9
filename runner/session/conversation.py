"""What a reply continues, a conversation or plain ids, and how each slides when the context is full.

What is kept is prefilled again, so a slid session is as exact as any other.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qnn_llama.errors import QnnLlamaError, UsageError
from qnn_llama.runner.engines.sequence import common_prefix
from qnn_llama.runner.images.store import ImageStore, StoredImage
from qnn_llama.runner.session.state import State
from qnn_llama.text.messages import Tools, check_length, checked_messages, image_keys, text_of
from qnn_llama.text.reasoning import Phase, phase_after
from qnn_llama.text.template import as_datetime
from qnn_llama.text.tokenizer import TemplateArgs, Tokenizer

# Models park attention on the first tokens, and ramble once those are gone.
SINK_TOKENS = 4


@dataclass(frozen=True)
class Conversation:
    tokenizer: Tokenizer
    store: ImageStore
    state: State
    tools: Tools = None
    template_args: TemplateArgs = None
    continues: bool = False  # the reply goes on with the last message, which is the assistant's

    def __post_init__(self) -> None:
        if self.continues and self.state.messages[-1]["role"] != "assistant":
            raise UsageError("Only the assistant's message can be continued. End the list with one.")

    @cached_property
    def ids(self) -> list[int]:
        return self.encode(add_generation_prompt=True)

    @cached_property
    def images(self) -> list[StoredImage]:
        return self.store.of(self.state.window)

    def encode(self, add_generation_prompt: bool) -> list[int]:
        window = self.state.window
        check_length(*map(text_of, window))
        marked = self.tokenizer.encode_chat(
            window,
            add_generation_prompt,
            self.tools,
            self.template_args,
            continue_final_message=self.continues,
            now=None if self.state.date is None else as_datetime(self.state.date),
        )
        return self.store.expand(marked, window)

    @property
    def shared_length(self) -> int:
        """How many of its ids every conversation with this system prompt and these tools starts with."""
        system = self.state.system
        if not (system or self.tools) or image_keys(system):
            return 0

        def shared(text: str) -> int:
            state = State([*system, {"role": "user", "content": text}], date=self.state.date)
            try:
                return common_prefix(replace(self, state=state, continues=False).ids, self.ids)
            except QnnLlamaError:  # a template may refuse any conversation
                return 0

        return min(shared("A"), shared("b"), len(self.ids) - 1)

    @property
    def first_phase(self) -> Phase:
        """Where the reply starts: before, in or after its reasoning."""
        end = self.tokenizer.decode(self.ids[-32:], shown=self.tokenizer.hidden)
        begun = self.state.messages[-1]["content"] if self.continues else ""
        return phase_after(self.tokenizer.conventions.reasoning, end, begun)

    def with_answer(self, text: str, reasoning: str, calls: Sequence[Any] = ()) -> State:
        """Once the reply has joined the messages."""
        earlier, answer = self.state.messages, {"role": "assistant", "content": ""}
        if self.continues:
            *earlier, answer = earlier
            form = self.tokenizer.conventions.reasoning
            if phase_after(form, "", answer["content"]) == "reasoning":
                reasoning = answer["content"].lstrip().removeprefix(form.opening).lstrip() + reasoning
                answer = answer | {"content": ""}
        answer = answer | {"content": answer["content"] + text}
        answer |= {"reasoning_content": reasoning} if reasoning else {}
        last = checked_messages([{**answer, "tool_calls": calls}]) if calls else [answer]
        return replace(self.state, messages=earlier + last)

    def slid(self, capacity: int, reply_length: int) -> "Conversation":
        """With its oldest turns out of the window: enough to free half of what older turns can take, or all."""
        first, last = self.state.dropped_turns + 1, len(self.state.turns) - 1
        if last < first:
            return self

        def from_turn(turn: int) -> Conversation:
            return replace(self, state=replace(self.state, dropped_turns=turn))

        target = (len(from_turn(last).ids) + capacity - reply_length) // 2
        return from_turn(bisect_left(range(last), True, first, key=lambda n: len(from_turn(n).ids) <= target))


def slide_tokens(ids: list[int], capacity: int, newest: int) -> list[int]:
    """The sink and the latest ids, at least `newest` of them, in three quarters of the context."""
    sink = min(SINK_TOKENS, capacity // 4)
    return ids[:sink] + ids[sink:][-max(newest, capacity * 3 // 4 - sink) :]
