"""A model that the native runtime runs on a device."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import cast

import numpy as np

from qnn_llama.bundle.pack import Pack
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.remote.connection import Connection
from qnn_llama.runner.remote.session import RemoteSession
from qnn_llama.runner.session.interface import Model
from qnn_llama.text.tokenizer import TemplateArgs


class RemoteModel(Model):
    """`adapters` has the checksum of each that is on the device. `load_seconds` leaves out pushing."""

    def __init__(self, pack: Pack, adapters: Mapping[str, str], connection: Connection) -> None:
        # As much of an engine as checking a turn and saving images read.
        facts = SimpleNamespace(
            plan=pack.plan,
            fingerprint=pack.manifest.fingerprint,
            adapters=adapters,
            settings="",
            timed_on_device=False,
            open_cache=lambda adapter: None,
        )
        self._connection, self._engine = connection, cast(Engine, facts)
        super().__init__(
            engine_name="adb",
            plan=pack.plan,
            tokenizer=pack.tokenizer,
            adapters=adapters,
            system=pack.manifest.system,
            load_seconds=connection.info["load_seconds"],
        )

    def logits(self, ids: Iterable[int], adapter: str | None = None) -> Floats:
        ids, data = self.checked_ids(ids), bytearray()
        agent, model = self._connection.current()
        agent.start("logits", {"model": model, "ids": ids, "adapter": adapter}).answer(output=data.extend)
        return np.frombuffer(data, "<f4").reshape(len(ids), -1)

    def _open_session(
        self,
        system: str | None,
        slides: bool,
        adapter: str | None,
        template_args: TemplateArgs,
        token_by_token: bool,
    ) -> RemoteSession:
        return RemoteSession(
            self,
            self._connection,
            self._engine,
            system=system,
            adapter=adapter,
            template_args=template_args,
            options={"overflow": "slide" if slides else "error", "token_by_token": token_by_token},
        )

    def _free(self) -> None:
        self._connection.close()
