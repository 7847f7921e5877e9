"""The text that a pack stores for its self-test, with what the simulation predicts after each of its tokens."""

from contextlib import closing
from importlib.util import find_spec

import numpy as np

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.pack import Expectation
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.policies import find_policy
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.targets.engines import open_engine
from qnn_llama.text.tokenizer import Tokenizer

# After its first words, a model that works is sure of most of it.
_TEXT = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. The months are "
    "January, February, March, April, May, June, July, August, September, October, November and December."
)
_TOKENS = 44  # what runner/native/src/engines/trial.rs feeds to three widths
# A device rounds a little differently, so a token passes if it is one of the likeliest, and within this many nats.
_CANDIDATES, _MARGIN = 5, 1.0


def expectation(bundle: Bundle, progress: Progress) -> Expectation | None:
    """None on a host without torch."""
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    count = min(_TOKENS, bundle.plan.shapes[-1].context)
    ids = Tokenizer(bundle.tokenizer).encode(_TEXT)[:count]
    advance = progress.stage("Predicting the self-test's text", 1)
    with closing(open_engine(bundle, "sim")) as engine:
        logits = np.concatenate(
            list(CachedSequence(engine, find_policy("smart_mask")).prefill(ids, len(ids)))
        )
    advance()
    likeliest = np.argsort(-logits, axis=1, kind="stable")[:, :_CANDIDATES]
    near = (
        best[row[best] >= row.max() - _MARGIN].tolist() for row, best in zip(logits, likeliest, strict=True)
    )
    return Expectation(tuple(ids), tuple(map(tuple, near)))
