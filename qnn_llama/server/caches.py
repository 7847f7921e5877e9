"""Several KV caches, so that clients who take turns each find their conversation still there."""

import math
from dataclasses import dataclass, field

import psutil

from qnn_llama.runner.engines.sequence import common_prefix
from qnn_llama.runner.session.interface import Model, Session

DEFAULT_COUNT = 4
_DEVICE_BYTES = 2**31  # for the caches of an engine whose memory isn't this machine's
_GENERATION_PROMPT_TOKENS = 32
# Copying a cache pays if it saves prefilling this many tokens, and this share of those that it copies.
_COPY_TOKENS, _COPY_SHARE = 8, 1 / 16


def default_count(model: Model) -> int:
    """As many as fit half of the free memory, if each holds floats in a buffer of twice the context."""
    plan = model.plan
    context = max(shape.context for shape in plan.shapes)
    size = 4 * 2 * sum(math.prod(cache.shape(context)) for cache in plan.caches)
    room = _DEVICE_BYTES if model.engine_name == "adb" else psutil.virtual_memory().available // 2
    return max(1, min(DEFAULT_COUNT, room // max(size, 1)))


@dataclass
class _Slot:
    session: Session
    salt: str | None
    # Of its last request, as far as a next turn would repeat it.
    prompt: list[int] = field(default_factory=list)


class Caches:
    """A cache is shared only by requests with the same adapter and the same salt."""

    def __init__(self, model: Model, count: int) -> None:
        self._model, self._count = model, count
        self._slots: list[_Slot] = []  # the least recently used first

    def take(self, ids: list[int], adapter: str | None, salt: str | None) -> Session:
        """The session for a prompt. Another conversation is overwritten only if it is the oldest."""

        def is_usable(slot: _Slot) -> bool:
            return (slot.session.adapter, slot.salt) == (adapter, salt)

        def shared(slot: _Slot) -> int:
            return common_prefix(slot.session.tokens, ids) if is_usable(slot) else -1

        best = max(self._slots, key=shared, default=None)
        if best and is_usable(best) and common_prefix(best.prompt, ids) == len(best.prompt):
            slot = best  # the same conversation goes on
        elif len(self._slots) == self._count and is_usable(self._slots[0]):
            slot = self._slots[0]
        else:
            slot = _Slot(self._model.session(adapter=adapter, isolated=salt is not None), salt)
        saves = shared(best) - shared(slot) if best else 0
        pays = best and saves >= max(_COPY_TOKENS, len(best.session.tokens) * _COPY_SHARE)
        if best and pays and self._model.plan.can_rewind:  # a copied state is of use only at its end
            slot.session.copy_from(best.session)
        slot.prompt = self._without_generation_prompt(ids)
        self._slots = [*(other for other in self._slots if other is not slot), slot]
        if len(self._slots) > self._count:
            self._slots.pop(0).session.close()
        return slot.session

    def _without_generation_prompt(self, ids: list[int]) -> list[int]:
        """Cuts off what opens the reply. A template may write that otherwise later, without an empty <think>."""
        recent = range(len(ids), max(0, len(ids) - _GENERATION_PROMPT_TOKENS), -1)
        return ids[: next((end for end in recent if ids[end - 1] in self._model.tokenizer.stop_ids), None)]

    def cancel(self) -> None:
        """Safe from any thread."""
        for slot in self._slots.copy():
            slot.session.cancel()
