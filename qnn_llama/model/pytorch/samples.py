"""Whole sequences carried through a model one layer at a time, so that memory doesn't grow with its depth.

What passes between two layers is a sample's stream, [1, 1, T, columns]. That is the hidden state, and after it
whatever else later layers will read: shared keys and values, and per-layer embeddings. The head gets only the first.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.model.blocks import Scope
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import layers_graph, model_caches
from qnn_llama.model.graph import Graph
from qnn_llama.model.ports import (
    FIRST_TOKEN,
    HIDDEN_IN,
    HIDDEN_OUT,
    VALID,
    KvCache,
    embedding_port,
    mask_port,
    token_port,
)
from qnn_llama.model.positions import FIRST_TOKEN_GAIN, attention_mask, position_rows, text_mask
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import Interpreter, Observer, Values, Weights
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import CacheView

# The embedding and the head can be gigabytes, so they are handled this many elements at a time.
_TABLE_BLOCK_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]
    first_position: int = 0  # RoPE is relative, so a short sample can stand for late positions
    isolated: bool = False  # every token is the first of a sequence of its own
    image_rows: torch.Tensor | None = field(default=None, compare=False)  # [n, E], for its n image tokens
    types: tuple[int, ...] = ()  # of its tokens, for a model that has token types

    def first_token_gains(self) -> torch.Tensor:
        """[1, 1, T, 1]"""
        gains = torch.ones(1, 1, len(self.ids), 1)
        gains[:, :, : None if self.isolated else 1] = FIRST_TOKEN_GAIN
        return gains

    def position_inputs(self, config: ModelConfig) -> Values:
        """The tables and masks of a graph with no cache and no padding."""
        follows = (np.eye if self.isolated else np.tri)(len(self.ids), dtype=bool)
        positions = self.first_position + follows.sum(axis=1) - 1
        rows = position_rows(config, positions, positions[-1] >= (config.long_rope_after or np.inf))
        inputs = {port.name: table[None, None] for port, table in rows.items()}
        for port in {mask_port(layer.window) for layer in config.layers}:
            inputs[port.name] = attention_mask(follows, port, CacheView(0, 0, 0, 0), tokens=0)
            if config.both_ways:
                inputs[port.name] = text_mask([len(self.ids)], port.window, both_ways=True)
        inputs[VALID.name] = np.ones((1, 1, len(self.ids), 1), np.float32)
        return {name: torch.from_numpy(value) for name, value in inputs.items()}


def vocabulary_blocks(config: ModelConfig) -> Iterator[slice]:
    rows = max(1, _TABLE_BLOCK_ELEMENTS // config.hidden_size)
    return (slice(start, min(start + rows, config.vocab_size)) for start in range(0, config.vocab_size, rows))


def embed_samples(
    config: ModelConfig, samples: Sequence[Sample], table_rows: Callable[[slice], torch.Tensor]
) -> list[torch.Tensor]:
    """Each sample's stream, as it enters the first layer."""
    pooling = config.pooling
    summed = [pooling.embedding_rows(s.ids, s.types) if pooling else [s.ids] for s in samples]
    ids = torch.tensor([token for part in zip(*summed, strict=True) for rows in part for token in rows])
    hidden = torch.empty(len(ids), config.embedding_size)
    # Per-layer embeddings take a matrix product for each row, so only the rows that occur are read.
    single_rows = (slice(token, token + 1) for token in ids.unique().tolist())
    for block in single_rows if config.per_layer_size else vocabulary_blocks(config):
        inside = (ids >= block.start) & (ids < block.stop)
        if inside.any():
            hidden[inside] = table_rows(block)[ids[inside] - block.start]
    if len(summed[0]) > 1:
        hidden = hidden.unflatten(0, (len(summed[0]), -1)).sum(0)
    if config.encoder and (rows := [s.image_rows for s in samples if s.image_rows is not None]):
        has_images = torch.tensor([s.image_rows is not None for s in samples for _ in s.ids])
        hidden[has_images & (ids == config.encoder.format.token)] = torch.cat(rows)
    return [part[None, None].clone() for part in hidden.split([len(sample.ids) for sample in samples])]


def stream_inputs(config: ModelConfig, layer: int, stream: torch.Tensor) -> Values:
    """The parts of the stream that enters a layer, by the names of their ports."""
    caches, embeddings = _shared_caches(config, layer), _embedding_names(config, layer)
    later = [cache.heads * cache.size for cache in caches] + [config.per_layer_size] * len(embeddings)
    hidden, *parts = stream.split([config.hidden_size, *later], 3)
    values = {HIDDEN_IN.name: hidden} | dict(zip(embeddings, parts[len(caches) :], strict=True))
    for cache, rows in zip(caches, parts, strict=False):
        by_head = rows[0].unflatten(2, (cache.heads, cache.size)).permute(2, 0, 1, 3)
        values[cache.entries_port.name] = by_head.transpose(2, cache.axis)
    return values


def passed_on(config: ModelConfig, layer: int) -> list[str]:
    """The names of a layer's inputs and outputs that make up the stream after it."""
    caches = _shared_caches(config, layer + 1)
    shared = (cache.port("out") if cache.layer == layer else cache.entries_port for cache in caches)
    return [HIDDEN_OUT.name, *(port.name for port in shared), *_embedding_names(config, layer + 1)]


def stream_after(config: ModelConfig, layer: int, values: Values) -> torch.Tensor:
    """`values` has the layer's inputs and outputs."""
    parts = [values[name] for name in passed_on(config, layer)]
    for at, cache in enumerate(_shared_caches(config, layer + 1), 1):
        parts[at] = parts[at].transpose(2, cache.axis).permute(1, 2, 0, 3).flatten(2)[None]
    return torch.cat(parts, 3) if parts[1:] else parts[0]


def _shared_caches(config: ModelConfig, layer: int) -> list[KvCache]:
    """Those that are made before a layer, and read from it on."""
    owners = {each.shares for each in config.layers[layer:]} & set(range(layer))
    return [cache for cache in model_caches(config) if cache.layer in owners] if owners else []


def _embedding_names(config: ModelConfig, layer: int) -> list[str]:
    layers = range(layer, len(config.layers)) if config.per_layer_size else ()
    return [embedding_port(index, config.per_layer_columns(index)).name for index in layers]


def sample_graph(config: ModelConfig, layer: int, sample: Sample, **features: Any) -> Graph:
    """`features` are fields of Scope."""
    scope = Scope(config, len(sample.ids), slots=0, isolated=sample.isolated, **features)
    return layers_graph("layer", scope, range(layer, layer + 1))


def run_layer(
    config: ModelConfig,
    layer: int,
    weights: Weights | QuantizedWeights,
    sample: Sample,
    stream: torch.Tensor,
    encodings: Mapping[str, Encoding] | None = None,
    observer: Observer | None = None,
    adapter: Mapping[str, NDArray[Any]] | None = None,
    damped_from: int | None = None,
    tokens: torch.Tensor | None = None,
) -> torch.Tensor:
    """The stream comes and goes undamped, whatever the graph carries.

    `adapter` has the codes of an adapter file. One that changes per-layer embeddings needs the `tokens`' own rows.
    """
    rank = adapter["layers.0.up_proj.lora_a"].shape[3] if adapter else 0
    features = {"adapter_rank": rank, "damped_from": damped_from, "adapts_embeddings": tokens is not None}
    graph, gains = sample_graph(config, layer, sample, **features), sample.first_token_gains()
    before, after = (damped_from is not None and index >= damped_from for index in (layer - 1, layer))
    inputs = stream_inputs(config, layer, stream * gains if before else stream)
    inputs |= {name: value.to(stream.device) for name, value in sample.position_inputs(config).items()}
    inputs[FIRST_TOKEN.name] = gains
    if tokens is not None:
        inputs[token_port(config.hidden_size).name] = tokens
    for tensor in graph.inputs:
        if adapter and encodings and (port := graph.ports[tensor.name]).role == "adapter":
            real = encodings[tensor.encoding_name].decode(adapter[str(port.source)])
            inputs[port.name] = torch.from_numpy(real)
    stream = stream_after(config, layer, inputs | Interpreter(graph, weights, encodings)(inputs, observer))
    return stream / gains if after else stream
