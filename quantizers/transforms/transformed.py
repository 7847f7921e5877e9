"""The checkpoint after rotation and balancing: the same function in float, and far easier to round."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.numpy import load_file

from qnn_llama.checkpoint import Checkpoint
from qnn_llama.model.blocks.attention import attention_caches
from qnn_llama.model.config import EMBEDDING, FINAL_NORM, HEAD, WRITERS, ModelConfig
from qnn_llama.model.decoder import layer_regions
from qnn_llama.model.pooling import dense_names
from qnn_llama.model.pytorch.interpreter import Interpreter, Values
from qnn_llama.model.pytorch.samples import Sample, embed_samples, sample_graph, stream_after, stream_inputs
from qnn_llama.model.steps import Floats
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.recipes.methods import Methods
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.transforms.balancing import ChannelStatistics, apply_scales, choose_scales
from qnn_llama.quantizers.transforms.rotation import Rotation

_NORM_BEFORE = {"qkv": "attn_norm", "gate_up": "mlp_norm"}  # by region


class TransformedModel:
    """`settings` may hold `peak` for a rotated residual stream, `heads` for rotated values, `keys` for
    rotated keys, and each layer's balancing scales.
    The bundle keeps them, so that verify can rebuild these weights."""

    def __init__(self, checkpoint: Checkpoint, settings: Values) -> None:
        self.checkpoint, self.settings = checkpoint, settings
        self.config = replace(checkpoint.config, rotated_keys="keys" in settings)
        self.rotation = Rotation(self.config.hidden_size, settings["peak"]) if "peak" in settings else None

    def embedding(self, rows: slice) -> torch.Tensor:
        embedding = self.checkpoint.tensor(EMBEDDING, rows)
        for index in range(len(self.config.layers)):
            if (scale := self.settings.get(f"layers.{index}.embedding")) is not None:
                embedding[:, slice(*self.config.per_layer_columns(index))] /= scale
        return self.rotation(embedding) if self.rotation else embedding

    def final_norm(self) -> torch.Tensor:
        return torch.ones(self.config.hidden_size) if self.rotation else self.checkpoint.tensor(FINAL_NORM)

    def head(self, rows: slice) -> torch.Tensor:
        head = self.checkpoint.tensor(HEAD, rows)
        return self.rotation(head.mul_(self.checkpoint.tensor(FINAL_NORM))) if self.rotation else head

    def dense_layers(self) -> dict[str, Floats]:
        layers, (first, _) = self.checkpoint.dense_layers(), dense_names(0)
        return layers | (
            {first: self.rotation(torch.from_numpy(layers[first])).numpy()} if self.rotation else {}
        )

    def layer(self, index: int) -> Values:
        at = f"layers.{index}."
        weights = {name: self.checkpoint.tensor(name) for name in self.config.layer_shapes(index)}
        scales = {name.removeprefix(at): v for name, v in self.settings.items() if name.startswith(at)}
        if scales:
            apply_scales(self.config, index, weights, scales)

        def change(owner: str, function: Callable[[torch.Tensor], torch.Tensor], *parts: str) -> None:
            for name in {f"{at}{owner}.{part}" for part in parts} & weights.keys():
                weights[name] = function(weights[name])

        if "heads" in self.settings:
            within_heads = Rotation(self.config.at(index).head_dim)
            change("v_proj", within_heads.rows, "weight", "bias")
            change("o_proj", within_heads.columns, "weight")
        if self.rotation:
            for region, norm in _NORM_BEFORE.items():
                for reader in layer_regions(self.config, index)[region]:
                    weights[f"{at}{reader}.weight"] *= weights[f"{at}{norm}.weight"]
                    change(reader, self.rotation.columns, "weight")
                change(norm, torch.ones_like, "weight")
            for writer in WRITERS:
                change(writer, self.rotation.rows, "weight", "bias")
        return weights


def load_settings(path: Path) -> Values:
    return {name: torch.from_numpy(array) for name, array in load_file(path).items()}


def measure_transforms(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    methods: Methods,
    recipe: Recipe,
    advance: Callable[[], None],
) -> Values:
    """One pass of the float model, which yields a TransformedModel's settings."""
    config = checkpoint.config
    settings: Values = {}
    hidden = embed_samples(config, samples, lambda rows: checkpoint.tensor(EMBEDDING, rows))
    keeps_columns = bool(recipe.kept or config.limits)
    if methods.balancing and config.per_layer_size and not keeps_columns:
        settings |= _embedding_scales(config, torch.cat(hidden, 2)[0, 0])
    peak = torch.full((config.hidden_size,), 1e-12)
    for index in range(len(config.layers)):
        weights = {name: checkpoint.tensor(name) for name in config.layer_shapes(index)}
        seen, quick, layer = ChannelStatistics(), QuickWeights(weights), config.layers[index]
        for number, sample in enumerate(samples):
            values = stream_inputs(config, index, hidden[number]) | sample.position_inputs(config)
            values |= Interpreter(sample_graph(config, index, sample), quick)(values, seen)
            if layer.mixer == "attention" and layer.shares is None:
                keys = values[attention_caches(config, index)[0].port("out").name]
                seen.record("key", keys.transpose(2, 3))
            hidden[number] = stream_after(config, index, values)
        first_tokens = torch.stack([rows[0, 0, 0, : config.hidden_size] for rows in hidden]).mean(0)
        peak = max(peak, first_tokens, key=lambda direction: float(direction.norm()))
        if methods.balancing:
            scales = choose_scales(
                config, index, weights, seen, recipe=recipe, rotated_keys=methods.key_rotation
            )
            if keeps_columns:  # the keys' scales go into whole rows, or after any clipping into a norm
                scales = {
                    k: v for k, v in scales.items() if k == "key" and (config.qk_norm or not config.limits)
                }
            if f"layers.{layer.shares}.key" in settings:  # its queries must undo what was done to those keys
                scales["key"] = settings[f"layers.{layer.shares}.key"].clone()
            settings |= {f"layers.{index}.{name}": value for name, value in scales.items()}
        advance()
    # A gate multiplies attention's result channel by channel, so the channels must stay as they are.
    if methods.rotation and not config.attention_gate:
        settings["heads"] = torch.ones(1)
    if methods.key_rotation:
        settings["keys"] = torch.ones(1)
    # A norm on a block's output has a weight that no later matrix can absorb.
    if methods.rotation and not (config.output_norms or config.post_norms):
        settings["peak"] = peak
    return settings


def _embedding_scales(config: ModelConfig, rows: torch.Tensor) -> Values:
    """A row of the embedding has one quantization scale, so each layer's columns are made as large as the first."""

    def size(start: int, stop: int) -> torch.Tensor:
        return rows[:, start:stop].abs().amax(1).median().clamp(min=1e-12)[None]

    first, layers = size(0, config.hidden_size), range(len(config.layers))
    return {f"layers.{index}.embedding": size(*config.per_layer_columns(index)) / first for index in layers}
