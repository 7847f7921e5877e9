"""How an image becomes tiles of pixels, and what the image encoder that reads them is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from qnn_llama.errors import UsageError


@dataclass(frozen=True)
class ImageFormat:
    """All that a runtime needs to prepare an image as the model's own processor does."""

    side: int  # of a square tile, in pixels
    patch: int  # the side of the square of pixels that one row of the encoder's input holds
    blank_rows: int  # rows of zeros before the patches, where the encoder adds its class token
    resample: Literal["bilinear", "bicubic", "lanczos"]
    # tiles:   the longer side is resized to `edge`, and the result is cut into tiles, plus one of the whole image.
    # stretch: one tile of the whole image. If `edge` isn't 0, the longer side is first resized to it.
    # crop:    the shorter side is resized to `edge`, and the middle is the one tile.
    fit: Literal["tiles", "stretch", "crop"]
    edge: int
    padding: tuple[int, int, int] | None  # if given, the image is first made square with this colour
    tile_tokens: int  # the rows that the encoder gives for one tile
    token: int  # the id that marks an image in the chat template's output
    # By "ROWSxCOLUMNS" of tiles, "0x0" for a single one: the ids that replace the mark. In them, `token`
    # stands for the tile_tokens rows of the next tile.
    prompts: dict[str, tuple[int, ...]]

    @property
    def rows(self) -> int:
        """Of the encoder's input."""
        return self.blank_rows + (self.side // self.patch) ** 2

    def expand(self, ids: Sequence[int], grids: Sequence[str]) -> list[int]:
        """Replaces the marks of images with those grids. The result has `token` once for each row of each tile."""
        if ids.count(self.token) != len(grids):
            raise UsageError(
                f"The model's chat template marks {ids.count(self.token)} images where there are {len(grids)}. Put "
                "images in the user's messages, and see that the model has its processor's own template."
            )
        prompts = (self.prompts[grid] for grid in grids)
        prompted = [each for token in ids for each in (next(prompts) if token == self.token else [token])]
        repeats = {self.token: self.tile_tokens}
        return [token for token in prompted for _ in range(repeats.get(token, 1))]

    def image_rows(self, grid: str) -> int:
        return self.prompts[grid].count(self.token) * self.tile_tokens

    @property
    def most_tokens(self) -> int:
        """What the largest image takes of the context."""
        return max(len(self.expand([self.token], [grid])) for grid in self.prompts)


@dataclass(frozen=True)
class EncoderConfig:
    """A vision transformer, and the connector that turns its output into the decoder's embeddings."""

    format: ImageFormat
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_layers: int  # those that are run: LLaVA reads the output of the last but one
    norm_eps: float
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"]
    first_norm: bool  # CLIP normalizes its embeddings
    last_norm: bool
    dropped_rows: int  # at the start of its output: the class token
    merge: int  # the connector joins squares of merge x merge patches into one row
    connector_activation: Literal["gelu", "gelu_tanh", "quick_gelu"] | None  # None: one matrix, not two
    output_size: int

    def matrix_weights(self, block: int) -> int:
        size, format = self.hidden_size, self.format
        if block == 0:
            return size * (3 * format.patch**2 + size * self.first_norm)
        if block <= self.num_layers:
            return size * (4 * size + 2 * self.intermediate_size)
        return self.output_size * (size * self.merge**2 + self.output_size * bool(self.connector_activation))

    @property
    def blocks(self) -> int:
        """The patch embedding is block 0, then come the layers, then the connector."""
        return self.num_layers + 2
