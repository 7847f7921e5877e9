"""Turns a LoRA into codes for a bundle's adapter ports, whose quantization scales were fixed at export.

The bundle's weights are rotated and rescaled, so the update must be too. It is taken as the difference between
the adapted and the base weights after both went through that, and factored again, as x @ A @ B.
"""

from collections.abc import Mapping, Sequence

import torch

from qnn_llama.bundle.adapters import AdapterCodes
from qnn_llama.errors import CheckpointError
from qnn_llama.model.graph import Tensor
from qnn_llama.model.ports import adapter_ports
from qnn_llama.model.pytorch.interpreter import Observer
from qnn_llama.model.pytorch.samples import Sample, embed_samples, run_layer, sample_graph
from qnn_llama.model.quantized import Encoding
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.transforms.damping import damping_of
from qnn_llama.quantizers.transforms.rotation import Rotation
from qnn_llama.quantizers.transforms.transformed import TransformedModel

# An adapter fires hardest on its own task, which calibration may not have seen. 16 bits can spare two for that.
_WANTED_HEADROOM, _LEAST_HEADROOM = 4.0, 1.2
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
        self.codes: AdapterCodes = {}
        self.excesses: dict[str, float] = {}  # by tensor that gets clipped: its size over that of its range

    def add_layer(self, index: int) -> None:
        config, base, adapted = self._base.config, self._base.layer(index), self._adapted.layer(index)
        damped_from = damping_of(self._encodings)
        graph = sample_graph(config, index, self._samples[0], damped_from=damped_from)
        readers = {node.attributes["matrix"]: node.inputs[0] for node in graph.nodes if node.op == "linear"}
        factors = {m: self._factored(m, base[f"{m}.weight"], adapted[f"{m}.weight"]) for m in readers}
        peaks, recorder = dict.fromkeys(readers, 1e-20), RangeRecorder()
        weights = QuickWeights(adapted)
        for number, sample in enumerate(self._samples):
            record = recorder.observer(sample)

            def observe(tensor: Tensor, value: torch.Tensor, record: Observer = record) -> torch.Tensor:
                for matrix in (matrix for matrix, source in readers.items() if source.name == tensor.name):
                    peaks[matrix] = max(peaks[matrix], float((value @ factors[matrix][0]).abs().max()))
                return record(tensor, value)

            self._hidden[number] = run_layer(
                config,
                index,
                weights,
                sample,
                self._hidden[number],
                observer=observe,
                damped_from=damped_from,
            )
        for matrix, (a, b) in factors.items():
            self._encode(index, matrix, a, b, peaks[matrix])
        ranges = recorder.ranges()
        for tensor in (tensor for tensor in graph.tensors() if tensor.quantity in ranges):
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

    def _encode(self, index: int, matrix: str, a: torch.Tensor, b: torch.Tensor, peak: float) -> None:
        """Scales A up and B down, so that A, x @ A and B all fit their ranges."""
        first, second = adapter_ports(index, matrix)
        quantities = (first.source, f"{matrix}.lora_hidden", second.source)
        of_a, of_hidden, of_b = (self._encodings[f"{quantity}@residual"] for quantity in quantities)
        scale = 1.0
        if of_a.dtype != "float16" and b.any():
            most, filling = of_a.bounds[1] / float(a.abs().max()), of_hidden.bounds[1] / peak
            least = float(b.abs().max()) / of_b.bounds[1]
            scale = min(most, filling / _LEAST_HEADROOM, max(least, filling / _WANTED_HEADROOM))
        self.codes[str(first.source)] = of_a.encode((a * scale).numpy()[None, None])
        self.codes[str(second.source)] = of_b.encode((b / scale).numpy()[None, None])
        self._note_excess(str(second.source), of_b, (float(b.min()) / scale, float(b.max()) / scale))

    def _note_excess(self, name: str, encoding: Encoding, extremes: Sequence[float]) -> None:
        if encoding.dtype != "float16":
            low, high = encoding.bounds
            excess = (max(high, *extremes) - min(low, *extremes)) / (high - low) * 2 - 1
            if not excess <= _TOLERATED[encoding.dtype]:
                self.excesses[name] = max(excess, self.excesses.get(name, 0))
