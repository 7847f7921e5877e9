"""The one place where a token is picked: a chain of links changes a row of logits, and a draw ends it.

Every sum is in float32, and the native runtime has the same links in the same order. A link sees only the tokens that
come true, each once and in order, so it needs no undo when drafts are rejected.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qnn_llama.model.steps import Floats
from qnn_llama.runner.sampling.distribution import Sampling, draw
from qnn_llama.runner.sampling.options import Options


class Link:
    def apply(self, scores: Floats, ids: list[int]) -> None:
        """Change, in place, the scores [vocab] of the token that follows `ids`."""

    def accept(self, token: int) -> None:
        """Take note of the token that was drawn."""


@dataclass
class Bias(Link):
    amounts: Mapping[int, float]

    def apply(self, scores: Floats, ids: list[int]) -> None:
        scores[list(self.amounts)] += np.array(list(self.amounts.values()), np.float32)


@dataclass
class RepetitionPenalty(Link):
    """As in transformers: once for each id that the sequence has, the prompt included."""

    penalty: float

    def apply(self, scores: Floats, ids: list[int]) -> None:
        seen, penalty = np.array(ids), np.float32(self.penalty)
        before = scores[seen := seen[seen < len(scores)]]
        scores[seen] = np.where(before > 0, before / penalty, before * penalty)


@dataclass
class FrequencyPenalty(Link):
    """As OpenAI's: on the reply's own tokens."""

    frequency: float
    presence: float
    said: Counter[int] = field(default_factory=Counter)

    def apply(self, scores: Floats, ids: list[int]) -> None:
        amounts = [count * self.frequency + self.presence for count in self.said.values()]
        scores[list(self.said)] -= np.array(amounts, np.float32)

    def accept(self, token: int) -> None:
        self.said[token] += 1


@dataclass(frozen=True)
class Sampler:
    links: list[Link]
    sampling: Sampling
    vocabulary: int  # ids from here up pad the embedding, and are never picked

    @classmethod
    def of(cls, options: Options, vocabulary: int, constraint: Link | None = None) -> "Sampler":
        links: list[Link] = []
        if bias := {token: amount for token, amount in options.logit_bias.items() if token < vocabulary}:
            links.append(Bias(bias))
        if options.repetition_penalty != 1:
            links.append(RepetitionPenalty(options.repetition_penalty))
        if options.frequency_penalty or options.presence_penalty:
            links.append(FrequencyPenalty(options.frequency_penalty, options.presence_penalty))
        return cls([*links, constraint] if constraint else links, options.sampling(), vocabulary)

    def sample(self, logits: Floats, ids: list[int]) -> int:
        """The token that follows `ids`."""
        scores = logits[: self.vocabulary].copy()
        for link in self.links:
            link.apply(scores, ids)
        token = draw(scores, self.sampling, position=len(ids))
        for link in self.links:
            link.accept(token)
        return token
