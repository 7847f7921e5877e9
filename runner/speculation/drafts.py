"""Guesses the next tokens, as a tree for one call to verify.

The guesses come from n-grams: those of the bundle's table of continuations, and those of the session. The conversation
fills the latter, and so does the model: each row of a tree, right or wrong, comes back with the token that the model
would put after it. Those picks also look ahead, as in Jacobi decoding: what follows a wrong guess often follows the
right token too. A draft model's predictions, if there are any, are mixed in.

A tree takes the rows that are likeliest to come true. On an NPU it fills its graph, and on a CPU each row must pay
for its own time.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.sequence import common_prefix
from qnn_llama.runner.sampling.distribution import likeliest
from qnn_llama.runner.sampling.grammar import Guesses
from qnn_llama.runner.sampling.sampler import Sampler
from qnn_llama.runner.speculation.continuations import Continuations

# Witten-Bell smoothing: for each length of n-gram, the weight per follower that it leaves to shorter ones.
SMOOTHING = {6: 0.5, 3: 1.5, 2: 2.0, 1: 3.0, 0: 0.0}
LONGEST = max(SMOOTHING)
STORED_SMOOTHING = {3: 3.0, 2: 4.0, 1: 4.0}  # the same for the bundle's, but for all followers together
STORED_SHARE = 0.8  # of what is left for single tokens' frequencies
MODEL_SHARE = 0.8  # of a draft model's predictions, against the n-grams'
FOLLOWERS = 8  # the most guesses after a guess
PICK_WEIGHT = 0.5  # of a row's pick, against a token of the conversation
LEARNED = 3  # of the likeliest tokens after each row
LOOKAHEAD_SHARE = 0.15
MAX_NGRAMS = 16_000  # beyond those of the conversation; the counts then start afresh
# Drafting pauses while fewer than this share of recent drafts had a right token.
WORTHWHILE = 0.1
CONFIDENT = 0.6
SOFTNESS = 0.6  # the temperature at which chances tell how often a guess is a greedy reply's token

Ngram = tuple[int, ...]
# Corrects the guesses that follow a branch of drafts, by what a grammar allows there.
Narrow = Callable[[list[int], Guesses], Guesses]
Predictions = Mapping[Ngram, Guesses]  # a draft model's, by the branch of drafts that they follow


def predicted_by(logits: Floats, sampler: Sampler) -> Guesses:
    """The likeliest few tokens of a row, with chances that are good enough to draft by."""
    logits = logits[: sampler.vocabulary]
    if not math.isfinite(best := float(logits.max())):
        return []
    ids, softness = likeliest(logits, FOLLOWERS), SOFTNESS + sampler.sampling.temperature / 2
    weights = [math.exp((value - best) / softness) for value in logits[ids].tolist()]
    return [(token, weight / sum(weights)) for token, weight in zip(ids, weights, strict=True)]


@dataclass
class Tree:
    """Row 0 is the last token that is certain. Every other row guesses what follows its parent."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    ngrams: list[Ngram] = field(default_factory=list)  # the tokens up to and including each row
    chances: list[float] = field(default_factory=list)  # that each row comes true

    def add(self, parent: int, ngram: Ngram, chance: float) -> None:
        self.chances.append(chance)
        self.tokens.append(ngram[-1])
        self.parents.append(parent)
        self.ngrams.append(ngram)

    def branch(self, row: int) -> list[int]:
        """The guesses from the root down to `row`."""
        return [*self.branch(self.parents[row]), self.tokens[row]] if row else []

    def child(self, parent: int, token: int) -> int | None:
        rows = range(parent + 1, len(self.tokens))
        return next((row for row in rows if (self.parents[row], self.tokens[row]) == (parent, token)), None)


class Followers:
    """The tokens seen after one n-gram."""

    __slots__ = ("_ranked", "_ranked_at", "_total", "_weights")

    def __init__(self) -> None:
        self._weights: dict[int, float] = {}
        self._ranked: Sequence[int] = ()
        self._total = self._ranked_at = 0.0

    def add(self, token: int, weight: float) -> None:
        self._weights[token] = self._weights.get(token, 0) + weight
        self._total += weight

    def interpolate(
        self, chances: defaultdict[int, float], count: int, mass: float, smoothing: float = 0
    ) -> float:
        """Share the trusted part of `mass` among the `count` likeliest tokens. Returns the rest."""
        if not self._total:
            return mass
        if self._total > 1.03 * self._ranked_at:  # a long list's order hardly changes with one more token
            self._ranked = sorted(self._weights, key=self._weights.__getitem__, reverse=True)
            self._ranked_at = self._total
        unit = mass / (self._total + smoothing * len(self._weights))
        for token in self._ranked[:count]:
            chances[token] += unit * self._weights[token]
        return mass - unit * self._total


class Drafter:
    def __init__(
        self,
        stop_ids: frozenset[int],
        stored: Continuations | None = None,
        row_cost: float = 0.0,
        branches: bool = True,
    ) -> None:
        self._most_children = None if branches else 1
        self._stop_ids, self._stored, self._row_cost = stop_ids, stored, row_cost
        self._followers: defaultdict[Ngram, Followers] = defaultdict(Followers)
        self._read: list[int] = []
        self._lookahead = Followers()
        self._first_guesses: set[int] = set()
        self._hit_rate = 4 * WORTHWHILE

    def draft(
        self,
        ids: list[int],
        rows: int,
        depth: int,
        narrow: Narrow | None = None,
        predictions: Predictions | None = None,
    ) -> Tree:
        """The likeliest tree after `ids`, of at most `rows` rows and `depth` guesses in a branch."""
        self._read_conversation(ids)
        tree, predictions = Tree(), predictions or {}
        tree.add(-1, tuple(ids[-LONGEST:]), 1.0)
        guesses = self._guesses(tree.ngrams[0], rows - 1, predictions.get(()), self._lookahead)
        guesses = narrow([], guesses) if narrow else guesses
        self._first_guesses = {token for token, _ in guesses}
        if depth < 1 or not guesses or (self._hit_rate < WORTHWHILE and guesses[0][1] < CONFIDENT):
            return tree
        frontier = [(-chance, 0, token, 1) for token, chance in guesses[: self._most_children]]
        heapq.heapify(frontier)
        while frontier and len(tree.tokens) < rows:
            cost, parent, token, level = heapq.heappop(frontier)
            row = len(tree.tokens)
            # A row must add a larger share to the expected tokens than to the time.
            if -cost * (1 + self._row_cost * (row - 1)) < self._row_cost * sum(tree.chances):
                break
            tree.add(parent, (*tree.ngrams[parent], token)[-LONGEST:], -cost)
            if level < depth and row + 1 < rows:
                branch, count = tree.branch(row), min(FOLLOWERS, rows - row - 1)
                guesses = self._guesses(tree.ngrams[row], count, predictions.get(tuple(branch)))
                for follower, chance in (narrow(branch, guesses) if narrow else guesses)[
                    : self._most_children
                ]:
                    heapq.heappush(frontier, (cost * chance, row, follower, level + 1))
        return tree

    def learn(self, tree: Tree, picks: Sequence[Guesses], accepted: list[int]) -> None:
        """Take in what the model picked after each row, or found likely there."""
        # Guesses are scored even while drafting pauses, which is how it resumes.
        self._hit_rate += ((picks[0][0][0] in self._first_guesses) - self._hit_rate) / 8
        self._lookahead = Followers()
        for row, ngram in enumerate(tree.ngrams):
            for token, chance in picks[row][:LEARNED]:
                if row not in accepted:
                    self._count(ngram[-3:], token, PICK_WEIGHT * chance)
                if tree.parents[row] == accepted[-1]:  # a wrong guess at the token that is now known
                    self._lookahead.add(token, chance)

    def _read_conversation(self, ids: list[int]) -> None:
        if len(self._followers) > MAX_NGRAMS + len(SMOOTHING) * len(ids):
            self._followers, self._read = defaultdict(Followers), []
        for position in range(common_prefix(self._read, ids), len(ids)):
            self._count(tuple(ids[max(0, position - LONGEST) : position]), ids[position], 1.0)
        self._read = ids.copy()

    def _count(self, ngram: Ngram, token: int, weight: float) -> None:
        for length in SMOOTHING:
            if length <= len(ngram):
                self._followers[ngram[len(ngram) - length :]].add(token, weight)

    def _guesses(
        self, ngram: Ngram, count: int, predicted: Guesses | None, lookahead: Followers | None = None
    ) -> Guesses:
        """The likeliest followers and their chances. Each length of n-gram gets what longer ones leave."""
        chances: defaultdict[int, float] = defaultdict(float)
        mass = 1.0 if predicted is None else 1.0 - MODEL_SHARE
        for token, chance in predicted or ():
            chances[token] += MODEL_SHARE * chance
        for length, smoothing in SMOOTHING.items():
            if length > len(ngram):
                continue
            ending = ngram[len(ngram) - length :]
            if length == 0 and lookahead:
                lookahead.interpolate(chances, count, mass * LOOKAHEAD_SHARE)
            if length == 0 and self._stored:
                mass = (1 - STORED_SHARE) * mass + self._stored.interpolate(
                    (), chances, count, STORED_SHARE * mass, 0.0
                )
            if followers := self._followers.get(ending):
                mass = followers.interpolate(chances, count, mass, smoothing)
            if self._stored and length in STORED_SMOOTHING:
                mass = self._stored.interpolate(ending, chances, count, mass, STORED_SMOOTHING[length])
        # Nothing is read after an end token, so a row for one would be wasted.
        ranked = sorted(chances.keys() - self._stop_ids, key=lambda token: (-chances[token], token))
        return [(token, chances[token]) for token in ranked[:count]]
