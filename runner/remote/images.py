"""The images of a session on a device. The host keeps a copy of each, for when the agent is lost."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL.Image import Image
from safetensors import safe_open

from qnn_llama.runner.images.store import ImageStore, StoredImage, image_source
from qnn_llama.runner.images.tiles import read_image
from qnn_llama.runner.session import saved
from qnn_llama.runner.session.state import State
from qnn_llama.text.messages import Message


class DeviceImages(ImageStore):
    """The device's session holds at least these. A restored image has no pixels, but only its embeddings."""

    def __init__(self, owner: saved.Owner, send: Callable[[Image], None]) -> None:
        super().__init__(owner.plan.images)
        self._owner, self._send = owner, send
        self._pixels: dict[str, Image] = {}

    def keep_only(self, messages: Sequence[Message]) -> None:
        super().keep_only(messages)
        self._pixels = {key: image for key, image in self._pixels.items() if key in self._images}

    def add_from(self, other: "DeviceImages") -> None:
        self._images |= other._images
        self._pixels |= other._pixels

    def add_saved(self, saved_session: Path) -> None:
        with safe_open(saved_session, "numpy") as file:
            for name in file.offset_keys():
                if name.startswith("image:"):
                    _, key, grid = name.split(":")
                    self.add([StoredImage(key, grid, rows=[file.get_tensor(name)])])

    def send_again(self, upload: Callable[[Path], None], adapter: str | None) -> None:
        """The runtime takes embeddings only from a saved session, so they go in one with an empty cache."""
        for image in self._pixels.values():
            self._send(image)
        restored = {(each.key, each.grid): each.rows[0] for each in self._images.values() if each.rows}
        if not restored:
            return
        plan = self._owner.plan
        shapes: dict[str, tuple[int, ...]] = {each.name: (each.heads, 0, each.size) for each in plan.caches}
        shapes |= {each.name: each.shape for each in plan.states}
        entries = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        with TemporaryDirectory() as folder:
            file = Path(folder, "images")
            saved.save(file, saved.SavedSession(State(), entries, restored), self._owner, adapter)
            upload(file)

    def _keyed(self, part: Mapping[str, Any]) -> dict[str, str]:
        """Both runners cut the same tiles from the same pixels, and so give an image the same key."""
        if self._format is None or (part["type"] == "image" and isinstance(part.get("id"), str)):
            return super()._keyed(part)
        image = read_image(image_source(part))
        keyed = super()._keyed({"type": "image", "image": image})
        if keyed["id"] not in self._pixels:
            self._send(image)
            self._pixels[keyed["id"]] = image
        return keyed
