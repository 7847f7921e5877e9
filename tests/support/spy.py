"""A real engine that a test can watch, break, or put words into."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from qnn_llama.api import load
from qnn_llama.model.positions import ancestry
from qnn_llama.runner.session.model import HostModel
from support import tiny

UPDATERS = ["smart_mask", "shift_pointer"]
END = 258


class Spy:
    def __init__(self, engine):
        self._engine = engine
        self.steps = []
        self.before_step = lambda: None
        self._failure = self._script = self._script_start = None

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def open_cache(self, adapter=None):
        return SpyCache(self, partial(self._engine.open_cache, adapter))

    def fail(self, error, after=0):
        """Raise `error` in one step, once `after` more have run. None calls that off."""
        self._failure = error and (error, len(self.steps) + after)

    def say(self, tokens):
        """Make `tokens` the next reply, as far as its options allow."""
        self._script, self._script_start = list(tokens), None

    def due_failure(self):
        if self._failure and self._failure[1] == len(self.steps):
            (error, _), self._failure = self._failure, None
            return error
        return None

    def scripted(self, step, result):
        if not (self._script and step.rows):
            return result
        self._script_start = self._script_start or step.view.length + len(step.tokens)

        def word(position):
            return self._script[max(0, min(position - self._script_start, len(self._script) - 1))]

        depths = ancestry(step).sum(axis=1)
        for logits, row in zip(result, step.rows, strict=True):
            position = step.view.length + depths[row]
            if not (
                step.parents and row and step.tokens[row] != word(position - 1)
            ):  # not after a wrong guess
                logits[word(position)] += 100
        return result


class SpyCache:
    def __init__(self, spy, open_cache):
        self._spy, self._open, self._cache = spy, open_cache, open_cache()
        self._slots = None

    def __getattr__(self, name):
        return getattr(self._cache, name)

    def run(self, step):
        self._spy.before_step()
        assert not step.moves or step.view.slots == self._slots, "a new layout drops what hasn't moved yet"
        self._slots = step.view.slots
        if error := self._spy.due_failure():
            # The worst that the contract allows: junk after the view's entries, or no entries at all.
            self._cache.run(replace(step, tokens=(7,) * len(step.tokens)))
            if isinstance(error, KeyboardInterrupt):
                self._cache = self._open()
            raise error
        self._spy.steps.append(step)
        return self._spy.scripted(step, self._cache.run(step))


def spied(checkpoint, kv_updater="smart_mask", context=(64, 256), prefill=32, **tokenizer_changes):
    """The checkpoint on the float engine. Its `engine` is a Spy."""
    model = load(checkpoint, engine="float", context=context, prefill=prefill)
    return HostModel(Spy(model.engine), replace(model.tokenizer.spec, **tokenizer_changes), kv_updater)


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def assert_close(logits, expected):
    assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()


def assert_exact(session, reference):
    """The session's next logits are those that transformers gives for the same ids."""
    with patch.object(Spy, "scripted", lambda self, step, result: result):
        logits = session.feed([5])
    assert_close(logits, tiny.reference_logits(reference, session.tokens)[-1])


def assert_greedy(reference, prompt, tokens):
    """Each token is, to within rounding, the one that transformers finds likeliest."""
    logits = tiny.reference_logits(reference, [*prompt, *tokens[:-1]])[len(prompt) - 1 :][
        : len(tokens), : END + 1
    ]
    assert np.all(logits[np.arange(len(tokens)), tokens] >= logits.max(axis=1) - 1e-4)
