"""Weights that the decoder has, and that a checkpoint holds in another form or only implies."""

from collections.abc import Callable, Mapping
from functools import cache
from operator import methodcaller

import torch

from qnn_llama.checkpoint.config.architecture import Architecture
from qnn_llama.checkpoint.weights import Computed, LazyTensor
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import EMBEDDING

STORED_EMBEDDING = "embed_tokens.weight"
TOKEN_PROJECTION, _PROJECTION_NORM = "per_layer_model_projection.weight", "per_layer_projection_norm.weight"
Shape = tuple[int, ...]


def check_shape(tensor: LazyTensor, expected: Shape, where: str) -> None:
    if tensor.shape != expected:
        raise CheckpointError(
            f"{tensor.label} has the shape {list(tensor.shape)}, but the settings in "
            f"{where} need {list(expected)}. Use the settings that were saved with these weights."
        )


class Derivation:
    """Moves the stored tensors that need work from `stored` to `derived`, which goes by the decoder's names."""

    def __init__(self, architecture: Architecture, weights: Mapping[str, LazyTensor], where: str) -> None:
        self._architecture, self._config, self._where = architecture, architecture.config, where
        unused = architecture.family.unused
        self.stored = {name: tensor for name, tensor in weights.items() if not name.startswith(unused)}
        self.derived: dict[str, LazyTensor] = {}
        by_mixer = {"attention": self._attention, "convolution": self._taps, "delta": self._delta}
        for index, layer in enumerate(self._config.layers):
            by_mixer[layer.mixer](index)
            if self._config.layer_scales:
                scalar = self._take(f"layers.{index}.layer_scalar", (1,))
                self.derived[f"layers.{index}.scale.weight"] = scalar
        if self._config.per_layer_size:
            self._per_layer_embedding()

    def _take(self, name: str, shape: Shape) -> LazyTensor:
        if name not in self.stored:
            raise CheckpointError(
                f"The tensors don't match {self._where}. Missing: model.{name}. "
                "Save the whole language model again, beside its own settings."
            )
        check_shape(self.stored[name], shape, self._where)
        return self.stored.pop(name)

    def _add(
        self, name: str, source: LazyTensor, shape: Shape, change: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        self.derived[name] = Computed(
            source.label, shape, lambda a, b: change(_whole(source)).reshape(shape)[a:b].clone()
        )

    def _add_constant(self, name: str, size: int, value: float) -> None:
        self.derived[name] = Computed(name, (size,), lambda start, stop: torch.full((stop - start,), value))

    def _attention(self, index: int) -> None:
        config, at, shapes = self._config.at(index), f"layers.{index}", self._config.layer_shapes(index)
        if config.layers[index].shares is not None:
            # Published checkpoints have these, and nothing reads them.
            spare = (f"{at}.self_attn.k_", f"{at}.self_attn.v_")
            self.stored = {name: tensor for name, tensor in self.stored.items() if not name.startswith(spare)}
        elif config.value_norm:
            self._add_constant(f"{at}.v_norm.weight", config.head_dim, 1.0)
        for part in ("weight", "bias") if config.attention_gate else ():
            if shape := shapes.get(f"{at}.q_proj.{part}"):
                # Each head has its query's rows, and then its gate's.
                both = self._take(f"{at}.self_attn.q_proj.{part}", (2 * shape[0], *shape[1:]))
                self._add(f"{at}.q_proj.{part}", both, shape, lambda t: t.view(config.num_heads, 2, -1)[:, 0])
                self._add(f"{at}.g_proj.{part}", both, shape, lambda t: t.view(config.num_heads, 2, -1)[:, 1])

    def _taps(self, index: int) -> None:
        at, taps = f"layers.{index}", self._config.conv_taps
        channels = self._config.projection_shapes(index)["x_proj"][0]
        kernel = self._take(f"{at}.{self._architecture.family.modules['conv']}.weight", (channels, 1, taps))
        for tap in range(taps):
            self._add(f"{at}.tap_{tap}.weight", kernel, (channels,), methodcaller("select", 2, tap))

    def _delta(self, index: int) -> None:
        sizes = self._config.delta
        assert sizes
        at, heads = f"layers.{index}", (sizes.value_heads,)
        self._taps(index)
        log_decay = self._take(f"{at}.linear_attn.A_log", heads)
        self._add(f"{at}.decay.weight", log_decay, heads, lambda t: -t.exp())
        self.derived[f"{at}.a_proj.bias"] = self._take(f"{at}.linear_attn.dt_bias", heads)
        # An RMS norm with this weight gives vectors of length 1.
        self._add_constant(f"{at}.l2.weight", sizes.key_size, sizes.key_size**-0.5)

    def _per_layer_embedding(self) -> None:
        """A layer's input mixes its own embedding's row with a projection of the token's embedding.

        Both depend on the token alone, so the mix becomes more columns of the embedding, and costs the NPU nothing.
        """
        config, scale = self._config, self._architecture.embedding_scale
        size, columns = config.per_layer_size, config.embedding_size - config.hidden_size
        embedding = self._take(STORED_EMBEDDING, (config.vocab_size, config.hidden_size))
        per_layer = self._take("embed_tokens_per_layer.weight", (config.vocab_size, columns))
        projection = self._take(TOKEN_PROJECTION, (columns, config.hidden_size))
        norm = self._take(_PROJECTION_NORM, (size,))
        small_ones = cache(lambda: (_whole(projection) * scale * config.hidden_size**-0.5, _whole(norm)))

        def rows(start: int, stop: int) -> torch.Tensor:
            own, (matrix, gain) = embedding.read(start, stop), small_ones()
            projected = (own @ matrix.T).unflatten(1, (-1, size))
            mixed = torch.rms_norm(projected, (size,), gain, config.norm_eps).flatten(1)
            mixed.add_(per_layer.read(start, stop), alpha=size**0.5)
            mixed *= 0.5**0.5 / scale  # folding multiplies all of it by the scale
            return torch.cat([own, mixed], 1)

        self.derived[EMBEDDING] = Computed(per_layer.label, (config.vocab_size, config.embedding_size), rows)


def token_projection(weights: Mapping[str, LazyTensor], columns: range) -> tuple[torch.Tensor, torch.Tensor]:
    """W [len(columns), E] and the gain, by which a layer's embedding holds gain * rms_norm(token @ W.T)."""
    matrix = weights[TOKEN_PROJECTION].read(columns.start, columns.stop)
    return matrix * matrix.shape[1] ** -0.5, _whole(weights[_PROJECTION_NORM]) * 0.5**0.5


def _whole(tensor: LazyTensor) -> torch.Tensor:
    return tensor.read(0, tensor.shape[0])
