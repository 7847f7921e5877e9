"""A model that the native runtime runs on a device."""

from collections.abc import Iterable, Mapping

import numpy as np

from qnn_llama.bundle.pack import Pack
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import Floats
from qnn_llama.runner.remote.connection import Connection
from qnn_llama.runner.remote.session import RemoteSession
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.interface import Model, SessionOptions


class RemoteModel(Model):
    """`adapters` has the checksum of each that is on the device. `load_seconds` leaves out pushing."""

    def __init__(self, pack: Pack, adapters: Mapping[str, str], connection: Connection) -> None:
        self._connection, self.fingerprint, self.settings = connection, pack.manifest.fingerprint, ""
        self.stored: dict[str, Encoding] = {}  # only the device saves caches
        super().__init__(
            engine_name="adb",
            plan=pack.plan_for(connection.info["soc"]),
            tokenizer=pack.tokenizer,
            adapters=adapters,
            system=pack.manifest.system,
            system_date=saved.date_of(pack.system_session) if pack.system_session else None,
            load_seconds=connection.info["load_seconds"],
        )

    def logits(self, ids: Iterable[int], adapter: str | None = None) -> Floats:
        ids, data = self.checked_ids(ids), bytearray()
        agent, model = self._connection.current()
        agent.start("logits", {"model": model, "ids": ids, "adapter": adapter}).answer(output=data.extend)
        return np.frombuffer(data, "<f4").reshape(len(ids), -1)

    def _open_session(self, options: SessionOptions) -> RemoteSession:
        return RemoteSession(self, options, self._connection, owner=self)

    def _free(self) -> None:
        self._connection.close()
