"""An image encoder's weights, with its norms' weights and the pixels' normalization folded into its matrices."""

import re
from collections.abc import Mapping

import torch

from qnn_llama.checkpoint.config.image_settings import Normalization
from qnn_llama.checkpoint.folding import Folded
from qnn_llama.checkpoint.weights import LazyTensor
from qnn_llama.errors import CheckpointError
from qnn_llama.model.images import EncoderConfig

Affine = tuple[torch.Tensor, torch.Tensor]  # a matrix [out, in], and a bias [out] or [rows, out]
_TOWER = re.compile(r"^vision_(tower|model)\.")


class EncoderWeights:
    def __init__(
        self, config: EncoderConfig, stored: Mapping[str, LazyTensor], pixels: Normalization, scale: float
    ) -> None:
        """`scale` is what the text model multiplies its input by, which is folded into its own embedding too."""
        self.config, self.pixels, self.scale = config, pixels, scale
        self._stored = {_TOWER.sub("", name): tensor for name, tensor in stored.items()}

    def block(self, index: int) -> dict[str, Affine]:
        """By the names that model/encoder.py gives its matrices, without their block."""
        if index == 0:
            return self._stem()
        if index <= self.config.num_layers:
            return self._layer(f"encoder.layers.{index - 1}")
        return self._connector()

    def tensors(self) -> dict[str, torch.Tensor]:
        blocks = (named_weights(index, self.block(index)) for index in range(self.config.blocks))
        return {name: tensor for block in blocks for name, tensor in block.items()}

    def _stem(self) -> dict[str, Affine]:
        config, format, size = self.config, self.config.format, self.config.hidden_size
        kernel = self._read("embeddings.patch_embedding.weight", size, 3, format.patch, format.patch)
        # The graph gets byte / 127.5 - 1, in the order y, x, colour.
        half, deviation = 127.5 * self.pixels.factor, torch.tensor(self.pixels.deviation)
        kernel = kernel.permute(0, 2, 3, 1) / deviation
        offset = (kernel * (half - torch.tensor(self.pixels.mean))).sum((1, 2, 3))
        bias = self._read("embeddings.position_embedding.weight", format.rows, size)
        bias[format.blank_rows :] += offset + self._bias("embeddings.patch_embedding", size)
        if format.blank_rows:
            bias[0] += self._read("embeddings.class_embedding", size)
        matrices = {"patches": (kernel.reshape(size, -1) * half, bias)}
        if config.first_norm:  # its output is the residual stream, so it stays a matrix of its own
            matrices["first_norm"] = self._after_norm("pre_layrnorm", (torch.eye(size), torch.zeros(size)))
        return matrices

    def _layer(self, at: str) -> dict[str, Affine]:
        size, inner = self.config.hidden_size, self.config.intermediate_size
        matrices = {
            name: self._after_norm(f"{at}.layer_norm1", self._affine(f"{at}.self_attn.{name}", size, size))
            for name in ("q_proj", "k_proj", "v_proj")
        }
        return matrices | {
            "q_proj": _scaled(matrices["q_proj"], (size // self.config.num_heads) ** -0.5),
            "o_proj": self._affine(f"{at}.self_attn.out_proj", size, size),
            "up_proj": self._after_norm(f"{at}.layer_norm2", self._affine(f"{at}.mlp.fc1", inner, size)),
            "down_proj": self._affine(f"{at}.mlp.fc2", size, inner),
        }

    def _connector(self) -> dict[str, Affine]:
        size, joined = self.config.output_size, self.config.hidden_size * self.config.merge**2
        if self.config.connector_activation:
            first = self._affine("multi_modal_projector.linear_1", size, joined)
            second = self._affine("multi_modal_projector.linear_2", size, size)
            return {"up_proj": first, "down_proj": _scaled(second, self.scale)}
        only = self._affine("connector.modality_projection.proj", size, joined)
        return {"down_proj": _scaled(self._after_norm("post_layernorm", only), self.scale)}

    def _after_norm(self, norm: str, affine: Affine) -> Affine:
        """The matrix may read several normalized patches, side by side."""
        (matrix, bias), size = affine, self.config.hidden_size
        patches = matrix.shape[1] // size
        gain, shift = (self._read(f"{norm}.{part}", size).repeat(patches) for part in ("weight", "bias"))
        return matrix * gain, bias + matrix @ shift

    def _affine(self, module: str, outputs: int, inputs: int) -> Affine:
        return self._read(f"{module}.weight", outputs, inputs), self._bias(module, outputs)

    def _bias(self, module: str, size: int) -> torch.Tensor:
        return self._read(f"{module}.bias", size) if f"{module}.bias" in self._stored else torch.zeros(size)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        stored = self._stored.get(name)
        if stored is None or stored.shape != shape:
            found = list(stored.shape) if stored else "missing"
            raise CheckpointError(
                f"The image encoder's {name} should be {list(shape)}, and is {found}. "
                "Save the whole model again, or export its text model alone with --image-size 0."
            )
        return Folded(stored, 0, shape, 0.0, 1.0).read(0, shape[0])


def named_weights(index: int, matrices: Mapping[str, Affine]) -> dict[str, torch.Tensor]:
    return {
        f"encoder.{index}.{name}.{part}": tensor
        for name, affine in matrices.items()
        for part, tensor in zip(("weight", "bias"), affine, strict=True)
    }


def _scaled(affine: Affine, factor: float) -> Affine:
    return affine[0] * factor, affine[1] * factor
