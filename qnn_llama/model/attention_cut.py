"""How attention is cut to fit the NPU's own memory. The shares are from scripts/bench_spills.py."""

from dataclasses import dataclass

_VALUE_SHARE = (
    8  # the compiler joins a head's cached and new values in main memory if they take more than this
)
_SCORE_SHARE = 4  # scores are held three times: as they are, masked, and after the softmax
_SCORE_BYTES = 2
_USUAL_ROWS = 128  # of a prefill


@dataclass(frozen=True)
class AttentionCut:
    """A context of more than `slots` takes the form of blocks/long_attention.py, in layers with no window."""

    slots: int  # of a piece of the cache
    scores: int  # the most that one op should have
    entries: int  # the tokens whose keys and values, of one head, would fill the memory

    @classmethod
    def fitting(cls, memory_bytes: int, entry_bytes: int) -> "AttentionCut":
        """`entry_bytes` are those of one head's value for one token."""
        slots = 1 << (memory_bytes // _VALUE_SHARE // entry_bytes).bit_length() - 1
        scores = memory_bytes // _SCORE_SHARE // _SCORE_BYTES
        return cls(slots, scores, memory_bytes // (2 * entry_bytes))

    @property
    def roomy_context(self) -> int:
        """The longest that is neither cut nor needs a narrower prefill."""
        return min(self.slots, self.scores // _USUAL_ROWS)

    def piece_sizes(self, context: int) -> list[int]:
        return [min(self.slots, context - start) for start in range(0, context, self.slots)]

    def stacked_heads(self, group: int, width: int, context: int) -> int:
        """How many of the query heads that share a key head go through one op: the most that fit, or crowd least."""
        divisors = (count for count in range(group, 0, -1) if group % count == 0)
        return min(divisors, key=lambda count: max(1.0, self._crowding(count, group, width, context)))

    def crowding(self, group: int, width: int, context: int) -> float:
        """What a key head's attention holds at once, over the NPU's memory. Above 1 it spills."""
        return self._crowding(self.stacked_heads(group, width, context), group, width, context)

    def _crowding(self, stacked: int, group: int, width: int, context: int) -> float:
        scores = stacked * width * context / self.scores * 3 / _SCORE_SHARE
        # The keys and values must stay for the group's other heads.
        return scores + (context / self.entries if stacked < group else 0)
