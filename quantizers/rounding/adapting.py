"""Turns a LoRA into codes for a bundle's adapter ports, whose quantization scales were fixed at export.

The bundle's weights are rotated and rescaled, so the update must be too. It is taken as the difference between
the adapted and the base weights after both went through that, and factored again, as x @ A @ B.
"""

from collections.abc import Mapping, Sequence

import torch

from qnn_llama.bundle.adapters import AdapterCodes
from qnn_llama.errors import CheckpointError
from qnn_llama.model.blocks import RESIDUAL
from qnn_llama.model.encoder import encoder_graph
from qnn_llama.model.graph import Graph, Tensor
from qnn_llama.model.ports import HIDDEN_OUT
from qnn_llama.model.pytorch.interpreter import Interpreter, Observer
from qnn_llama.model.pytorch.samples import Sample, embed_samples, run_layer, sample_graph
from qnn_llama.model.quantized import Encoding
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.rounding.encoder import rotated_block
from qnn_llama.quantizers.transforms.damping import damping_of
from qnn_llama.quantizers.transforms.rotation import Rotation
from qnn_llama.quantizers.transforms.transformed import TransformedModel

# An adapter fires hardest on its own task, which calibration may not have seen. 16 bits can spare two for that.
_WANTED_HEADROOM, _LEAST_HEADROOM = 4.0, 1.2
_TINY = 1e-20
_FLOAT32_NOISE = 1e-5  # of a matrix's size: what rounding leaves of a difference that is of low rank
# 8-bit ranges have no headroom, so any new text passes them a little.
_TOLERATED = {"uint16": 1.02, "uint8": 1.25}


class AdapterQuantizer:
    """Takes the layers in order, and carries the calibration samples through the adapted float model."""

    def __init__(
        self,
        base: TransformedModel,
        adapted: TransformedModel,
        rank: int,
        encodings: Mapping[str, Encoding],
        samples: Sequence[Sample],
    ) -> None:
        self._base, self._adapted, self._rank, self._encodings = base, adapted, rank, encodings
        self._samples, self._hidden = samples, embed_samples(base.config, samples, base.embedding)
        self._tokens = torch.cat([rows[0, 0, :, : base.config.hidden_size] for rows in self._hidden])
        self.codes: AdapterCodes = {}
        self.excesses: dict[str, float] = {}  # by tensor that gets clipped: its size over that of its range

    def add_layer(self, index: int) -> None:
        config, base, adapted = self._base.config, self._base.layer(index), self._adapted.layer(index)
        damped_from = damping_of(self._encodings)
        graph = sample_graph(config, index, self._samples[0], damped_from=damped_from)
        factors = {m: self._factored(m, base[f"{m}.weight"], adapted[f"{m}.weight"]) for m in _readers(graph)}
        watch, weights = _Watch(graph, factors), QuickWeights(adapted)
        for number, sample in enumerate(self._samples):
            stream, observer = self._hidden[number], watch.observer(sample)
            self._hidden[number] = run_layer(
                config, index, weights, sample, stream, observer=observer, damped_from=damped_from
            )
        self._finish(watch)

    def add_token_projection(self, index: int) -> None:
        """For a LoRA on the matrix that made a layer's columns of the embedding: see model/blocks/per_layer.py."""
        at, models = f"layers.{index}.token_proj", (self._base, self._adapted)
        (base, gain), (adapted, _) = (model.checkpoint.token_projection(index) for model in models)
        of_base, of_product = self._encoding(f"{at}.lora_base"), self._encoding(f"{at}.lora_product")
        if of_base.dtype != "float16":  # a norm follows, so the matrix can have any scale
            peak = max(float((self._tokens @ matrix.T).abs().max()) for matrix in (base, adapted))
            most = of_base.bounds[1] / float(base.abs().max())
            scale = min(most, of_product.bounds[1] / peak / _WANTED_HEADROOM)
            base, adapted = base * scale, adapted * scale
        a, b = self._factored(at, base, adapted)
        self._encode(at, a, b, max(float((self._tokens @ a).abs().max()), _TINY))
        self._put(f"{at}.lora_base", base.T)
        self._put(f"{at}.lora_gain", gain[None] / self._base.settings.get(f"layers.{index}.embedding", 1))

    def add_encoder_block(self, index: int, tiles: list[torch.Tensor]) -> None:
        """Takes the blocks in order, and replaces each of the `tiles` by the block's output."""
        encoders = self._base.checkpoint.encoder, self._adapted.checkpoint.encoder
        assert encoders[0] and encoders[1]
        base, adapted = (
            rotated_block(each, index, self._base.rotation) for each in (encoders[0], encoders[1])
        )
        graph, factors = encoder_graph("block", encoders[0].config, range(index, index + 1)), {}
        for matrix in _readers(graph) if index else ():
            # The bias is one more column, for an input that is always 1.
            joined = (
                torch.column_stack([w[f"{matrix}.weight"], w[f"{matrix}.bias"]]) for w in (base, adapted)
            )
            factors[matrix] = self._factored(matrix, *joined)
        watch, block = _Watch(graph, factors), Interpreter(graph, QuickWeights(adapted))
        for number, tile in enumerate(tiles):
            tiles[number] = block({graph.inputs[0].name: tile}, watch.observer(Sample(())))[HIDDEN_OUT.name]
        self._finish(watch)
        if index == encoders[0].config.blocks - 1:
            extremes = [float(extreme) for tile in tiles for extreme in tile.aminmax()]
            self._note_excess("an image's embeddings", self._encoding("embedding"), extremes)

    def _finish(self, watch: "_Watch") -> None:
        for matrix, (a, b) in watch.factors.items():
            self._encode(matrix, a, b, watch.peaks[matrix])
        ranges = watch.recorder.ranges()
        for tensor in (tensor for tensor in watch.graph.tensors() if tensor.quantity in ranges):
            seen = ranges[tensor.quantity]
            self._note_excess(tensor.quantity, self._encodings[tensor.encoding_name], seen.first + seen.later)

    def _factored(
        self, matrix: str, base: torch.Tensor, adapted: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A [in, rank] and B [rank, out], with the update spread evenly over the rank."""
        update, generator = (adapted - base).T, torch.Generator().manual_seed(0)
        # For a matrix of low rank, a few more random probes than that find its columns' whole span.
        span = torch.linalg.qr(update @ torch.randn(update.shape[1], self._rank + 8, generator=generator)).Q
        left, sizes, right = torch.linalg.svd(span.T @ update, full_matrices=False)
        kept = min(self._rank, int((sizes > _FLOAT32_NOISE / 10 * base.norm()).sum()))
        a, b = update.new_zeros(len(update), self._rank), update.new_zeros(self._rank, update.shape[1])
        a[:, :kept] = span @ left[:, :kept] * sizes[:kept].sqrt()
        b[:kept] = sizes[:kept, None].sqrt() * right[:kept]
        if not (update - a @ b).norm() <= _FLOAT32_NOISE * (base.norm() + adapted.norm()):
            raise CheckpointError(
                f"{self._adapted.checkpoint.name} changes {matrix} by more than a LoRA of rank {self._rank} can, "
                f"so it was trained on another base than {self._base.checkpoint.name}. Export its own base."
            )
        spread = Rotation(self._rank)
        return spread(a), spread(b.T.contiguous()).T

    def _encode(self, matrix: str, a: torch.Tensor, b: torch.Tensor, peak: float) -> None:
        """Scales A up and B down, so that A, x @ A and B all fit their ranges. A's last row may be the row C."""
        of_a, of_hidden, of_b = (self._encoding(f"{matrix}.lora_{kind}") for kind in ("a", "hidden", "b"))
        a, c = (a[:-1], a[-1:]) if f"{matrix}.lora_c@{RESIDUAL}" in self._encodings else (a, None)
        scale = 1.0
        if of_a.dtype != "float16" and b.any():
            peak += 0 if c is None else float(c.abs().max())
            most, filling = of_a.bounds[1] / float(a.abs().max()), of_hidden.bounds[1] / peak
            least = float(b.abs().max()) / of_b.bounds[1]
            scale = min(most, filling / _LEAST_HEADROOM, max(least, filling / _WANTED_HEADROOM))
        self._put(f"{matrix}.lora_a", a * scale)
        self._put(f"{matrix}.lora_b", b / scale)
        if c is not None:
            self._put(f"{matrix}.lora_c", c * scale)

    def _put(self, source: str, values: torch.Tensor) -> None:
        encoding = self._encoding(source)
        self.codes[source] = encoding.encode(values.contiguous().numpy()[None, None])
        self._note_excess(source, encoding, (float(values.min()), float(values.max())))

    def _encoding(self, quantity: str) -> Encoding:
        return self._encodings[f"{quantity}@{RESIDUAL}"]

    def _note_excess(self, name: str, encoding: Encoding, extremes: Sequence[float]) -> None:
        if encoding.dtype != "float16":
            low, high = encoding.bounds
            excess = (max(high, *extremes) - min(low, *extremes)) / (high - low) * 2 - 1
            if not excess <= _TOLERATED[encoding.dtype]:
                self.excesses[name] = max(excess, self.excesses.get(name, 0))


def _readers(graph: Graph) -> dict[str, Tensor]:
    """Each matrix's input."""
    return {node.attributes["matrix"]: node.inputs[0] for node in graph.nodes if node.op == "linear"}


class _Watch:
    """The ranges of a graph's tensors, and the peak of x @ A for each of its matrices."""

    def __init__(self, graph: Graph, factors: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
        self.graph, self.factors, self.recorder = graph, factors, RangeRecorder()
        self.peaks = dict.fromkeys(factors, _TINY)
        self._inputs = {matrix: x for matrix, x in _readers(graph).items() if matrix in factors}

    def observer(self, sample: Sample) -> Observer:
        record = self.recorder.observer(sample)

        def observe(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
            for matrix in (matrix for matrix, x in self._inputs.items() if x.name == tensor.name):
                hidden = value @ self.factors[matrix][0][: value.shape[-1]]
                self.peaks[matrix] = max(self.peaks[matrix], float(hidden.abs().max()))
            return record(tensor, value)

        return observe
