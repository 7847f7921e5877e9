"""The agent's messages as bytes. docs/agent.md describes them, and runner/native/src/agent.rs reads them."""

import json
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Any

from qnn_llama.bundle.manifest import Binary
from qnn_llama.model.plan import Plan
from qnn_llama.model.steps import Step

MAGIC = b"QLAG"
VERSION = 2
# magic, serial, the size of a request's JSON or a reply's Status, the size of the body
HEADER = struct.Struct("<4sIII")
MAX_BODY = 1 << 30


class Status(IntEnum):
    OK = 0
    REFUSED = 1  # the agent and its caches are still good
    FAILED = 2


@dataclass(frozen=True)
class Description:
    """A model as the agent loads it. Files are named from the agent's working folder."""

    fingerprint: str
    plan: Plan
    binaries: tuple[Binary, ...]
    embedding: tuple[str, ...]
    tables: str


@dataclass(frozen=True)
class Request:
    kind: str
    fields: dict[str, Any]
    data: bytes = b""  # what would be too bulky as JSON

    def frame(self, serial: int) -> bytes:
        text = json.dumps({self.kind: self.fields}, separators=(",", ":"), default=_plain).encode()
        return HEADER.pack(MAGIC, serial, len(text), len(text) + len(self.data)) + text + self.data


def step_request(cache: int, step: Step) -> Request:
    parents = range(-1, len(step.tokens) - 1) if step.parents is None else step.parents
    fields = {
        "width": step.shape.width,
        "view": step.view,
        "tokens": step.tokens,
        "parents": [None if parent < 0 else parent for parent in parents],
        "rows": step.rows,
        "moves": step.moves,
        "long_positions": step.long_rope,
        "pick": None,
        "embeddings": None if step.embeddings is None else step.embeddings.ravel(),
    }
    return Request("step", {"cache": cache, "step": fields})


def _plain(value: Any) -> Any:
    """numpy's numbers and arrays, and dataclasses."""
    return value.tolist() if hasattr(value, "tolist") else asdict(value)
