"""Whatever happens to a session, it goes on as transformers does from the same ids."""

import os
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from qnn_llama import ContextOverflow, EngineError
from support import tiny
from support.families import FAMILIES
from support.spy import UPDATERS, assert_close, assert_greedy, spied

# Short markers, so that several turns fit a small context.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a{% endif %}"
)
texts = st.text("ab", max_size=20) | st.just("c" * 100)


class Sessions(RuleBasedStateMachine):
    def __init__(self, models, reference, folder):
        super().__init__()
        self.models, self.reference, self.path = models, reference, folder / "session"
        self.saved = None

    @initialize(updater=st.sampled_from(UPDATERS), overflow=st.sampled_from(["error", "slide"]))
    def open(self, updater, overflow):
        self.model = self.models[updater]
        self.session = self.model.session("sys", overflow)

    def teardown(self):
        for model in self.models.values():
            model.engine.fail(None)

    def state(self):
        return self.session.tokens, self.session.messages

    def attempt(self, action):
        before = self.state()
        with suppress(ContextOverflow, EngineError, KeyboardInterrupt):
            return action()
        assert self.state() == before
        return None

    @rule(ids=st.lists(st.integers(0, 287), min_size=1, max_size=40))
    def feed(self, ids):
        if (logits := self.attempt(lambda: self.session.feed(ids))) is not None:
            assert self.session.tokens[-len(ids) :] == ids
            assert_close(logits, tiny.reference_logits(self.reference, self.session.tokens)[-1])

    @rule(text=texts, limit=st.integers(1, 25), speculate=st.booleans(), cancel_at=st.integers(0, 12))
    def chat(self, text, limit, speculate, cancel_at):
        def talk():
            for index, piece in enumerate(
                self.session.stream(text, max_new_tokens=limit, speculate=speculate)
            ):
                if piece.reply:
                    return piece.reply
                if index == cancel_at:
                    self.session.cancel()

        if reply := self.attempt(talk):
            *asked, answer = self.session.messages
            assert (asked[0]["content"], asked[-1]["content"], answer["content"]) == ("sys", text, reply.text)
            windows = (asked[:1] + asked[start:] for start in range(1, len(asked), 2))
            prompts = map(self.model.tokenizer.encode_chat, windows)
            fed = reply.tokens[: None if reply.finish_reason == "stop" else -1]
            (prompt,) = [each for each in prompts if self.session.tokens == each + fed]
            if not reply.dropped_tokens:  # a slide may come in the middle of a reply
                assert_greedy(self.reference, prompt, reply.tokens)

    @rule(text=texts, pieces=st.integers(1, 6))
    def walk_away(self, text, pieces):
        self.attempt(lambda: list(zip(range(pieces), self.session.stream(text), strict=False)))

    @precondition(lambda self: len(self.session.messages) > 1)
    @rule()
    def undo(self):
        *earlier, asked, _ = self.session.messages
        assert (self.session.undo(), self.session.messages) == (asked["content"], earlier)

    @rule()
    def reset(self):
        self.session.reset()

    @rule(kind=st.sampled_from([EngineError, KeyboardInterrupt]), after=st.integers(0, 6))
    def break_the_engine(self, kind, after):
        self.model.engine.fail(kind("broke"), after)

    @rule()
    def save(self):
        if self.attempt(lambda: self.session.save(self.path) or True):
            self.saved = self.state()

    @precondition(lambda self: self.saved)
    @rule(elsewhere=st.none() | st.sampled_from(UPDATERS))
    def restore(self, elsewhere):
        if elsewhere:
            self.open(elsewhere, "slide")
        self.session.restore(self.path)
        assert self.state() == self.saved


@pytest.mark.parametrize("prefill", [8, 24])
def test_a_session_always_equals_a_fresh_prefill(checkpoint, reference, tmp_path, prefill):
    models = {name: spied(checkpoint, name, (32, 96), prefill, chat_template=TEMPLATE) for name in UPDATERS}
    run_state_machine_as_test(
        lambda: Sessions(models, reference, tmp_path),
        settings=settings(max_examples=int(os.getenv("SESSION_EXAMPLES", "40")), stateful_step_count=30),
    )


@pytest.mark.parametrize("family", ["lfm2", "qwen3.5", "gemma4"])
def test_so_does_one_with_states_or_a_ring(family, tmp_path):
    reference = FAMILIES[family]()
    folder = tiny.save_checkpoint(tmp_path / "model", reference)
    models = {name: spied(folder, name, (32, 96), 24, chat_template=TEMPLATE) for name in UPDATERS}
    run_state_machine_as_test(
        lambda: Sessions(models, reference, tmp_path),
        settings=settings(max_examples=int(os.getenv("SESSION_EXAMPLES", "10")), stateful_step_count=30),
    )
