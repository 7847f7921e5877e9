"""The images of a session on a device. The host keeps a copy of each, for when the agent is lost."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from safetensors import safe_open

from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.base import Engine
from qnn_llama.runner.images.store import ImageStore, image_source
from qnn_llama.runner.images.tiles import read_image
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.state import State
from qnn_llama.text.messages import Message, image_keys


class DeviceImages(ImageStore):
    """The device's session holds at least these. A restored image has only its embeddings.

    `send` hands an image to the device, and gives its key. `owner` has what saving reads of an engine.
    """

    def __init__(self, owner: Engine, send: Callable[[Image], str]) -> None:
        super().__init__(owner.plan.images)
        self._owner, self._send = owner, send
        self.pixels: dict[str, Image] = {}
        self.embeddings: dict[tuple[str, str], Floats] = {}  # by key and grid

    def _keyed(self, part: Mapping[str, Any]) -> dict[str, str]:
        if not (part["type"] == "image" and isinstance(key := part.get("id"), str)):
            image = read_image(image_source(part))
            key = next((key for key, held in self.pixels.items() if held == image), None) or self._send(image)
            self.pixels[key] = image
        return {"type": "image", "id": key}

    def keep_only(self, messages: Sequence[Message]) -> None:
        keys = image_keys(messages)
        self.pixels = {key: image for key, image in self.pixels.items() if key in keys}
        self.embeddings = {name: rows for name, rows in self.embeddings.items() if name[0] in keys}

    def copy_from(self, other: "DeviceImages") -> None:
        self.pixels, self.embeddings = dict(other.pixels), dict(other.embeddings)

    def read(self, saved_session: Path) -> None:
        with safe_open(saved_session, "numpy") as file:
            names = [name.split(":") for name in file.offset_keys() if name.startswith("image:")]
            self.embeddings |= {(key, grid): file.get_tensor(f"image:{key}:{grid}") for _, key, grid in names}

    def write(self, saved_session: Path, adapter: str | None) -> None:
        """A session with the embeddings and an empty cache, which is how the runtime takes embeddings."""
        plan = self._owner.plan
        shapes: dict[str, tuple[int, ...]] = {each.name: (each.heads, 0, each.size) for each in plan.caches}
        shapes |= {each.name: each.shape for each in plan.states}
        entries = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        saved.save(saved_session, saved.SavedSession(State(), entries, self.embeddings), self._owner, adapter)
