"""What the model tends to say after a few tokens: a table that export fills, and drafts are guessed from.

The file has `ngrams`, sorted, and for the n-th of them the `tokens` and `weights` from starts[n] to starts[n + 1],
heaviest first. `totals` has the weight of all that followed it, including the tokens that weren't kept.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from safetensors.numpy import load_file

LONGEST_KEY = 3
_ID_BITS = 21
MAX_VOCABULARY = (1 << _ID_BITS) - 1


def ngram_key(ngram: Sequence[int]) -> int:
    """Up to LONGEST_KEY ids as one number: the digits are the ids plus one, in base 2**21."""
    return sum((token + 1) << _ID_BITS * place for place, token in enumerate(reversed(ngram)))


class Continuations:
    def __init__(self, path: Path) -> None:
        arrays = load_file(path)
        self._ngrams, self._starts, self._totals = arrays["ngrams"], arrays["starts"], arrays["totals"]
        self._tokens, self._weights = arrays["tokens"], arrays["weights"]

    def interpolate(
        self,
        ngram: Sequence[int],
        chances: defaultdict[int, float],
        count: int,
        mass: float,
        smoothing: float,
    ) -> float:
        """Share the trusted part of `mass` among the `count` likeliest tokens. Returns the rest."""
        key = ngram_key(ngram)
        at = int(self._ngrams.searchsorted(key))
        if at == len(self._ngrams) or self._ngrams[at] != key:
            return mass
        total, start = float(self._totals[at]), int(self._starts[at])
        kept, unit = slice(start, min(start + count, int(self._starts[at + 1]))), mass / (total + smoothing)
        for token, weight in zip(self._tokens[kept].tolist(), self._weights[kept].tolist(), strict=True):
            chances[token] += unit * weight
        return mass - unit * total
