"""What a reply continues, a conversation or plain ids, and how each slides when the context is full.

What is kept is prefilled again, so a slid session is as exact as any other.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from qnn_llama.runner.images.store import Album, Photo
from qnn_llama.text.messages import Tools, checked_messages
from qnn_llama.text.reasoning import Phase, phase_after
from qnn_llama.text.tokenizer import TemplateArgs, Tokenizer

# Models park attention on the first tokens, and ramble once those are gone.
SINK_TOKENS = 4


@dataclass(frozen=True)
class Conversation:
    tokenizer: Tokenizer
    album: Album
    messages: list[dict[str, Any]]
    tools: Tools = None
    template_args: TemplateArgs = None
    continues: bool = False  # the reply goes on with the last message, which is the assistant's

    @cached_property
    def ids(self) -> list[int]:
        marked = self.tokenizer.encode_chat(
            self.messages, True, self.tools, self.template_args, continue_final_message=self.continues
        )
        return self.album.expand(marked, self.messages)

    @cached_property
    def photos(self) -> list[Photo]:
        return self.album.of(self.messages)

    @property
    def first_phase(self) -> Phase:
        """Where the reply starts: before, in or after its reasoning."""
        end = self.tokenizer.decode(self.ids[-32:], shown=self.tokenizer.hidden)
        return phase_after(
            self.tokenizer.conventions.reasoning, end, self.messages[-1]["content"] if self.continues else ""
        )

    def with_answer(self, text: str, reasoning: str, calls: Sequence[Any] = ()) -> list[dict[str, Any]]:
        """The messages once the reply has joined them."""
        earlier, answer = self.messages, {"role": "assistant", "content": ""}
        if self.continues:
            *earlier, answer = earlier
            form = self.tokenizer.conventions.reasoning
            if phase_after(form, "", answer["content"]) == "reasoning":
                reasoning = answer["content"].lstrip().removeprefix(form.opening).lstrip() + reasoning
                answer = answer | {"content": ""}
        answer = (
            answer
            | {"content": answer["content"] + text}
            | ({"reasoning_content": reasoning} if reasoning else {})
        )
        return [*earlier, *(checked_messages([{**answer, "tool_calls": calls}]) if calls else [answer])]

    def slid(self, capacity: int, reply_length: int) -> "Conversation":
        """Without its oldest turns: enough to free half of what older turns can take, or else all of them."""
        starts = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        if len(starts) < 2:
            return self

        def from_turn(start: int) -> Conversation:
            system = [message for message in self.messages[:start] if message["role"] == "system"]
            return replace(self, messages=system + self.messages[start:])

        target = (len(from_turn(starts[-1]).ids) + capacity - reply_length) // 2
        turn = bisect_left(starts, True, 1, len(starts) - 1, key=lambda s: len(from_turn(s).ids) <= target)
        return from_turn(starts[turn])


def slide_tokens(ids: list[int], capacity: int, newest: int) -> list[int]:
    """The sink and the latest ids, at least `newest` of them, in three quarters of the context."""
    sink = min(SINK_TOKENS, capacity // 4)
    return ids[:sink] + ids[sink:][-max(newest, capacity * 3 // 4 - sink) :]
