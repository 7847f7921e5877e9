"""Guesses the next tokens, as a tree for one call to verify.

The guesses come from n-grams: those of the bundle's table of continuations, and those of the session. The conversation
fills the latter, and so does the model: each row of a tree, right or wrong, comes back with the token that the model
would put after it. Those picks also look ahead, as in Jacobi decoding: what follows a wrong guess often follows the
right token too. A draft model's predictions, if there are any, are mixed in.

Every row costs the same bytes, so a tree takes the rows that are likeliest to come true.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from qnn_llama.runner.engines.sequence import common_prefix
from qnn_llama.runner.speculation.continuations import Continuations

# For each length of n-gram, the weight per follower at which it is trusted as much as all shorter ones.
DOUBT = {6: 0.5, 3: 1.5, 2: 2.0, 1: 3.0, 0: 0.0}
LONGEST = max(DOUBT)
TABLE_DOUBT = {3: 3.0, 2: 4.0, 1: 4.0}  # the same for the table, but as a weight for all followers together
TABLE_SHARE = 0.8  # of what is left for single tokens' frequencies
MODEL_SHARE = 0.8  # of a draft model's predictions, against the n-grams'
FOLLOWERS = 8  # the most guesses after a guess
PICK_WEIGHT = 0.5  # of a row's pick, against a token of the conversation
LEARNED = 3  # of the likeliest tokens after each row
LOOKAHEAD_SHARE = 0.15
MAX_NGRAMS = 16_000  # beyond those of the conversation; the table then starts afresh
# Drafting pauses while fewer than this share of recent drafts had a right token.
WORTHWHILE = 0.1
CONFIDENT = 0.6

Ngram = tuple[int, ...]
Guesses = list[tuple[int, float]]  # tokens and their chances, likeliest first
# Corrects the guesses that follow a branch of drafts, by what a grammar allows there.
Narrow = Callable[[list[int], Guesses], Guesses]
Predictions = Mapping[Ngram, Guesses]  # a draft model's, by the branch of drafts that they follow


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

    def accepted(self, picks: Sequence[int]) -> list[int]:
        """The rows of the branch on which every guess is what the model picked."""
        rows = [0]
        for row in range(1, len(self.tokens)):
            if self.parents[row] == rows[-1] and self.tokens[row] == picks[rows[-1]]:
                rows.append(row)
        return rows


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

    def vote(self, chances: defaultdict[int, float], count: int, stake: float, doubt: float = 0) -> float:
        """Share the trusted part of `stake` among the `count` likeliest tokens. Returns the rest."""
        if not self._total:
            return stake
        if self._total > 1.03 * self._ranked_at:  # a long list's order hardly changes with one more token
            self._ranked = sorted(self._weights, key=self._weights.__getitem__, reverse=True)
            self._ranked_at = self._total
        unit = stake / (self._total + doubt * len(self._weights))
        for token in self._ranked[:count]:
            chances[token] += unit * self._weights[token]
        return stake - unit * self._total


class Drafter:
    def __init__(self, stop_ids: frozenset[int], table: Continuations | None = None) -> None:
        self._stop_ids, self._table = stop_ids, table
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
        frontier = [(-chance, 0, token, 1) for token, chance in guesses]
        heapq.heapify(frontier)
        while frontier and len(tree.tokens) < rows:
            cost, parent, token, level = heapq.heappop(frontier)
            row = len(tree.tokens)
            tree.add(parent, (*tree.ngrams[parent], token)[-LONGEST:], -cost)
            if level < depth and row + 1 < rows:
                branch, count = tree.branch(row), min(FOLLOWERS, rows - row - 1)
                guesses = self._guesses(tree.ngrams[row], count, predictions.get(tuple(branch)))
                for follower, chance in narrow(branch, guesses) if narrow else guesses:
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
                if (
                    tree.parents[row] == accepted[-1]
                ):  # a wrong guess at the place of the token that is now known
                    self._lookahead.add(token, chance)

    def _read_conversation(self, ids: list[int]) -> None:
        if len(self._followers) > MAX_NGRAMS + len(DOUBT) * len(ids):
            self._followers, self._read = defaultdict(Followers), []
        for position in range(common_prefix(self._read, ids), len(ids)):
            self._count(tuple(ids[max(0, position - LONGEST) : position]), ids[position], 1.0)
        self._read = ids.copy()

    def _count(self, ngram: Ngram, token: int, weight: float) -> None:
        for length in DOUBT:
            if length <= len(ngram):
                self._followers[ngram[len(ngram) - length :]].add(token, weight)

    def _guesses(
        self, ngram: Ngram, count: int, predicted: Guesses | None, lookahead: Followers | None = None
    ) -> Guesses:
        """The likeliest followers and their chances. Each length of n-gram gets what longer ones leave."""
        chances: defaultdict[int, float] = defaultdict(float)
        stake = 1.0 if predicted is None else 1.0 - MODEL_SHARE
        for token, chance in predicted or ():
            chances[token] += MODEL_SHARE * chance
        for length, doubt in DOUBT.items():
            if length > len(ngram):
                continue
            ending = ngram[len(ngram) - length :]
            if length == 0 and lookahead:
                lookahead.vote(chances, count, stake * LOOKAHEAD_SHARE)
            if length == 0 and self._table:
                stake = (1 - TABLE_SHARE) * stake + self._table.vote(
                    (), chances, count, TABLE_SHARE * stake, 0.0
                )
            if followers := self._followers.get(ending):
                stake = followers.vote(chances, count, stake, doubt)
            if self._table and length in TABLE_DOUBT:
                stake = self._table.vote(ending, chances, count, stake, TABLE_DOUBT[length])
        # Nothing is read after an end token, so a row for one would be wasted.
        likeliest = sorted(chances.keys() - self._stop_ids, key=lambda token: (-chances[token], token))
        return [(token, chances[token]) for token in likeliest[:count]]
