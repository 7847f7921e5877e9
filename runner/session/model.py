"""A model whose engine runs on this machine."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qnn_llama.errors import ContextOverflow
from qnn_llama.model.steps import Floats
from qnn_llama.runner.embedding.embedder import Embedder, Encoded
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.engines.policies import find_policy
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.interface import Model, SessionOptions
from qnn_llama.runner.session.session import HostSession
from qnn_llama.runner.session.state import State
from qnn_llama.runner.speculation.continuations import Continuations
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.text.spec import TokenizerSpec


@dataclass(frozen=True)
class Drafting:
    """What a bundle has for drafts to come from, beside the conversation."""

    continuations: Continuations | None = None
    engine: Engine | None = None  # of a draft model
    cost: float = 0.0  # the bytes of one of its calls, over those of one of the model's


class HostModel(Model):
    """`system_session` is a saved session that holds the default system prompt and its cache."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: TokenizerSpec | None,
        kv_updater: str = "smart_mask",
        load_seconds: float = 0.0,
        system_session: Path | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self.engine, self._drafting = engine, drafting or Drafting()
        with ExitStack() as unless_opened:
            unless_opened.callback(self._free)
            self.policy = find_policy(kv_updater)
            self._prefilled = saved.load(system_session, engine) if system_session else None
            self._embedder = Embedder(engine, tokenizer) if engine.plan.pooling and tokenizer else None
            unless_opened.pop_all()
        super().__init__(
            engine_name=engine.name,
            plan=engine.plan,
            tokenizer=tokenizer,
            adapters=engine.adapters,
            system=self._prefilled.state.messages[0]["content"] if self._prefilled else None,
            system_date=self._prefilled.state.date if self._prefilled else None,
            load_seconds=load_seconds,
        )

    def logits(self, ids: Iterable[int], adapter: str | None = None) -> Floats:
        self._check_open()
        self.plan.check_generates("logits")
        ids = self.checked_ids(ids)
        with closing(CachedSequence(self.engine, self.policy, adapter)) as sequence:
            if len(ids) > sequence.capacity:
                raise ContextOverflow(
                    f"There are {len(ids)} tokens, and the context holds {sequence.capacity}. "
                    "Give fewer, or export a larger --context."
                )
            logits = np.empty((len(ids), self.plan.vocabulary), np.float32)
            for rows in sequence.prefill(ids, read=len(ids)):
                logits[len(sequence.ids) - len(rows) : len(sequence.ids)] = rows
        return logits

    def encode(
        self, texts: Iterable[str], *, query: str | None = None, prompt_name: str | None = None
    ) -> Encoded:
        self._check_open()
        return self._embedder.encode(texts, query, prompt_name) if self._embedder else super().encode(texts)

    def save_system_prompt(self, text: str, ids: list[int], date: int, path: Path) -> None:
        """Writes a `system_session`. Every conversation with that system prompt and date starts with `ids`."""
        with closing(CachedSequence(self.engine, self.policy)) as sequence:
            state = State([{"role": "system", "content": text}], ids, date=date)
            saved.save(path, saved.SavedSession(state, sequence.read(ids)), self.engine)

    def _open_session(self, options: SessionOptions) -> HostSession:
        adapter, drafting = options.adapter, self._drafting
        sequence = CachedSequence(self.engine, self.policy, adapter, token_by_token=options.token_by_token)
        sequence.is_isolated = options.isolated or options.token_by_token
        # With another system prompt, the template's start is still of use.
        if self._prefilled and self._prefilled.entries and not adapter:
            sequence.write(self._prefilled.state.tokens, self._prefilled.entries)
        draft = CachedSequence(drafting.engine, self.policy, is_draft=True) if drafting.engine else None
        draft_model = DraftModel(draft, drafting.cost) if draft else None
        return HostSession(self, options, sequence, drafting.continuations, draft_model)

    def _free(self) -> None:
        with closing(self.engine):
            if self._drafting.engine:
                self._drafting.engine.close()
