"""Quantizes one stage of the model at a time, and carries the calibration activations on to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from qnn_llama.data.sequences import PASSAGE_TOKENS
from qnn_llama.model.config import EMBEDDING, FINAL_NORM, HEAD, WRITERS
from qnn_llama.model.decoder import head_graph, layer_regions
from qnn_llama.model.graph import Graph
from qnn_llama.model.ports import HIDDEN_IN
from qnn_llama.model.pytorch.interpreter import Interpreter, Values
from qnn_llama.model.pytorch.samples import (
    Sample,
    embed_samples,
    passed_on,
    sample_graph,
    stream_after,
    stream_inputs,
    vocabulary_blocks,
)
from qnn_llama.model.quantized import Matrix, Range, Weight
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.products import QuickWeights, factor
from qnn_llama.quantizers.recipes.methods import Methods
from qnn_llama.quantizers.recipes.recipe import Recipe, bits_of, has_blocks
from qnn_llama.quantizers.rounding import gptq
from qnn_llama.quantizers.rounding.correction import HEAD_DOUBT, USUAL_DOUBT, InputStatistics
from qnn_llama.quantizers.rounding.grids import round_to_nearest, with_codes
from qnn_llama.quantizers.rounding.mixed import round_mixed, wide_rows
from qnn_llama.quantizers.rounding.sum_steps import with_finer_sums
from qnn_llama.quantizers.transforms.transformed import TransformedModel

StageResult = tuple[dict[str, Weight], dict[str, Range]]
_LOGIT_ROWS = 64  # of each of a few samples: the head is as costly as several layers, and its range is steady
_RANKING_ROWS = 1024  # the positions whose predictions choose a mixed head's wide rows
# Most heads of most layers attend mainly to a sequence's first token, so an error in its key or value reaches
# every later token. In their statistics, the first tokens together count as this share of all the others.
_FIRST_TOKENS_SHARE = 0.25
# What the down projection sees is sparse, so its moment is distrusted more than the others'.
_DOUBT = {"down_proj": 2.5}
# Gradients are heavy-tailed, so their second moment is the noisier estimate.
_HEAD_DAMPING, _WRITER_DOUBT = 0.7, 3.5


@dataclass
class Streams:
    """Each sample's stream through the quantized weights and, to correct by, the float ones."""

    quantized: list[torch.Tensor]
    exact: list[torch.Tensor]


@dataclass(frozen=True)
class LayerwiseQuantizer:
    model: TransformedModel
    recipe: Recipe
    methods: Methods
    samples: Sequence[Sample]
    device: torch.device

    def embedding(self) -> tuple[StageResult, Streams]:
        config, format = self.model.config, self.recipe.matrices["embedding"]
        blocks = list(vocabulary_blocks(config))
        weights = ((self.model.embedding(rows), rows) for rows in blocks)
        matrix = Matrix.stacked(
            [self._kept("embedding", w, rows) or round_to_nearest(w, format) for w, rows in weights]
        )
        extremes = [(part.min(0), part.max(0)) for part in (matrix.rows(rows).real() for rows in blocks)]
        lows, highs = np.min([low for low, _ in extremes], 0), np.max([high for _, high in extremes], 0)
        if config.pooling and config.pooling.added_rows:  # a row from each of three tables is summed
            tables = np.split(matrix.real(), config.pooling.added_rows)
            lows, highs = sum(each.min(0) for each in tables), sum(each.max(0) for each in tables)
        layers = range(len(config.layers)) if config.per_layer_size else ()
        parts = {f"layers.{index}.embedding": slice(*config.per_layer_columns(index)) for index in layers}
        ranges = {
            quantity: Range((float(lows[columns].min()), float(highs[columns].max())), (0.0, 0.0))
            for quantity, columns in {"embedding": slice(config.hidden_size), **parts}.items()
        }
        streams = Streams(
            embed_samples(config, self.samples, lambda rows: torch.from_numpy(matrix.rows(rows).real())),
            embed_samples(config, self.samples, self.model.embedding) if self.methods.correction else [],
        )
        return ({EMBEDDING: matrix}, ranges), streams

    def layer(self, index: int, streams: Streams, output_moments: Values) -> StageResult:
        """Each group of matrices is rounded for the inputs that the groups before it, already rounded, give."""
        exact = {name: tensor.to(self.device) for name, tensor in self.model.layer(index).items()}
        rounded = dict(exact)
        stored: dict[str, Weight] = {name: t.cpu().numpy() for name, t in exact.items() if t.ndim == 1}
        config = self.model.config
        groups = [matrices for matrices in layer_regions(config, index).values() if matrices]
        pieces = [_cut_before_groups(sample_graph(config, index, s), groups) for s in self.samples]
        ours, theirs = (self._start(index, stream) for stream in (streams.quantized, streams.exact))
        recorder = RangeRecorder()
        for step, group in enumerate([[], *groups]):
            names = [f"layers.{index}.{matrix}" for matrix in group]
            rounds = [name for name in names if name not in self.recipe.kept]
            by_gptq = [
                name for name in rounds if bits_of(self.recipe.matrices[name]) <= self.methods.gptq_bits
            ]
            attends = step == 1 and config.layers[index].mixer == "attention"
            current = [cut[step] for cut in pieces]
            blocked = any(has_blocks(self.recipe.matrices[name]) for name in by_gptq)
            seen = self._statistics(current, exact, ours, theirs, attends, blocked) if by_gptq else None
            for name in names:
                weight, format = exact[f"{name}.weight"], self.recipe.matrices[name]
                if seen and name in by_gptq:
                    rows = self._row_curvature(name, output_moments[name]) if name in output_moments else None
                    matrix = gptq.quantize(seen.corrected(weight), format, seen.curvature, rows)
                else:
                    matrix = self._kept(name, weight) or round_to_nearest(
                        weight, format, search=self.methods.balancing
                    )
                stored[f"{name}.weight"] = matrix
                rounded[f"{name}.weight"] = self._real(matrix)
            del seen
            self._advance(index, pieces, step, rounded, ours, recorder)
            self._advance(index, pieces, step, exact, theirs, None)
        streams.quantized = [stream_after(config, index, values) for values in ours]
        streams.exact = [stream_after(config, index, values) for values in theirs]
        ranges = recorder.ranges()
        graph = sample_graph(config, index, self.samples[0])
        return with_finer_sums(config, graph, stored, ranges, self.recipe), ranges

    def head(self, streams: Streams) -> StageResult:
        config, format = self.model.config, self.recipe.matrices["head"]
        norm = self.model.final_norm().to(self.device)
        seen = None
        if self.methods.head_gptq and bits_of(format) <= 8 and "head" not in self.recipe.kept:
            seen = InputStatistics(HEAD_DOUBT, blocked=has_blocks(format))
            for number in self._ordinary_samples():
                ours, *theirs = (
                    torch.rms_norm(stream[number][0, 0].to(self.device), norm.shape, norm, config.norm_eps)
                    for stream in (streams.quantized, streams.exact)
                    if stream
                )
                seen.add(ours, theirs[0] - ours if theirs else None)

        def rounded(weight: torch.Tensor, format: str) -> Matrix:
            if seen:
                return gptq.quantize(seen.corrected(weight), format, seen.curvature)
            return round_to_nearest(weight, format, search=self.methods.balancing)

        parts, recorder = [], RangeRecorder()
        wide = self._wide_rows(streams, norm) if format == "mixed" else None
        for rows in vocabulary_blocks(config):
            weight = self.model.head(rows).to(self.device)
            if wide is None:
                parts.append(self._kept("head", weight, rows) or rounded(weight, format))
            else:
                parts.append(round_mixed(weight, wide[rows], rounded))
            weights = QuickWeights({FINAL_NORM: norm, HEAD: self._real(parts[-1])})
            for sample, hidden in list(zip(self.samples, streams.quantized, strict=True))[-8:]:
                some = hidden[:, :, :: -(-hidden.shape[2] // _LOGIT_ROWS)].to(self.device)
                graph = head_graph("head", config, range(len(weight)), some.shape[2])
                Interpreter(graph, weights)({HIDDEN_IN.name: some}, recorder.observer(sample))
        return {FINAL_NORM: norm.cpu().numpy(), HEAD: Matrix.stacked(parts)}, recorder.ranges()

    def _row_curvature(self, name: str, heads: torch.Tensor) -> gptq.Curvature:
        tokens = PASSAGE_TOKENS * self.methods.backward_samples
        damping = (
            _WRITER_DOUBT * (heads.shape[1] / tokens) ** 0.5 if name.endswith(WRITERS) else _HEAD_DAMPING
        )
        return gptq.Curvature(torch.block_diag(*heads.to(self.device)), damping)

    def _wide_rows(self, streams: Streams, norm: torch.Tensor) -> NDArray[np.bool_]:
        """By positions from all samples alike, the user's own among them."""
        config = self.model.config
        hidden = torch.cat([streams.quantized[number][0, 0] for number in self._ordinary_samples()])
        some = hidden[:: -(-len(hidden) // _RANKING_ROWS), : config.hidden_size].to(self.device)
        parts = (self.model.head(rows).to(self.device) for rows in vocabulary_blocks(config))
        return wide_rows(parts, torch.rms_norm(some, norm.shape, norm, config.norm_eps))

    def _kept(self, name: str, weight: torch.Tensor, rows: slice | None = None) -> Matrix | None:
        if name not in self.recipe.kept:
            return None
        return with_codes(
            weight, self.model.checkpoint.codes(f"{name}.weight", rows), self.recipe.matrices[name]
        )

    def _real(self, matrix: Matrix) -> torch.Tensor:
        return torch.from_numpy(matrix.real()).to(self.device)

    def _ordinary_samples(self) -> Iterator[int]:
        return (number for number, sample in enumerate(self.samples) if not sample.isolated)

    def _start(self, index: int, stream: list[torch.Tensor]) -> list[Values]:
        values = [stream_inputs(self.model.config, index, rows.to(self.device)) for rows in stream]
        stream.clear()
        return values

    def _advance(
        self,
        index: int,
        pieces: list[list[Graph]],
        step: int,
        weights: Values,
        stream: list[Values],
        recorder: RangeRecorder | None,
    ) -> None:
        """Run a piece of the layer for every sample, and keep only what the later pieces read."""
        quick = QuickWeights(_weights_of(pieces[0][step], weights) if stream else {})
        for number, values in enumerate(stream):
            sample, piece = self.samples[number], pieces[number][step]
            if any(tensor.name not in values for tensor in piece.inputs):
                values |= {k: v.to(self.device) for k, v in sample.position_inputs(self.model.config).items()}
            values |= Interpreter(piece, quick)(values, recorder.observer(sample) if recorder else None)
            needed = {tensor.name for later in pieces[number][step + 1 :] for tensor in later.inputs}
            needed.update(passed_on(self.model.config, index))
            stream[number] = {name: value for name, value in values.items() if name in needed}

    def _statistics(
        self,
        pieces: list[Graph],
        exact: Values,
        ours: list[Values],
        theirs: list[Values],
        attends: bool,
        blocked: bool,
    ) -> InputStatistics:
        matrix, ordinary = pieces[0].nodes[0].attributes["matrix"], list(self._ordinary_samples())
        # The output and down projections add to the residual stream, so they can also mend that.
        writes = matrix.endswith(WRITERS)
        weight = factor(exact[f"{matrix}.weight"]) if writes and not self.model.config.output_norms else None

        def rows(number: int) -> list[torch.Tensor]:
            return _inputs_and_drift(pieces[number], weight, ours[number], theirs[number] if theirs else None)

        # If every sequence starts with one token, no other needs to be right there.
        varied = len({self.samples[number].ids[0] for number in ordinary}) > 1
        firsts = [rows(number) for number, sample in enumerate(self.samples) if sample.isolated and varied]
        seen = InputStatistics(_DOUBT.get(matrix.rpartition(".")[2], USUAL_DOUBT), blocked=blocked)
        for place, number in enumerate(ordinary):
            # Each sample takes a share of the first tokens, so that both halves of the correction see them.
            shares = ([part[place :: len(ordinary)] for part in each] for each in firsts)
            inputs, *drift = (torch.cat(parts) for parts in zip(*shares, rows(number), strict=True))
            later = len(self.samples[number].ids) - 1
            for part in (inputs, *drift) if attends and later else ():
                part[:-later] *= (_FIRST_TOKENS_SHARE * later / (len(part) - later)) ** 0.5
            seen.add(inputs, *drift, of_output=weight is not None)
        return seen


def _inputs_and_drift(
    piece: Graph, writer: torch.Tensor | None, ours: Values, theirs: Values | None
) -> list[torch.Tensor]:
    """A sample's inputs of the piece's first matrix, and with a float stream their drift.

    Given the `writer`, that matrix's weights, the drift is the residual stream's after it.
    """
    source = piece.nodes[0].inputs[0].name
    inputs = ours[source][0, 0]
    if writer is None:
        return [inputs, theirs[source][0, 0] - inputs] if theirs else [inputs]
    name = next(tensor.name for tensor in piece.inputs if tensor.region == "residual")
    residual, parts = ours[name][0, 0], [inputs]
    if theirs:
        parts.append(factor(theirs[source][0, 0] - inputs) @ writer.T + theirs[name][0, 0] - residual)
    # The next norm divides a token's error by its size, so the first token's spike counts little.
    # A sample of the output's channels tells that size well enough.
    some = slice(None, None, max(1, len(writer) // 128))
    added = (factor(inputs) @ writer[some].T).float()
    energy = residual.square().mean(1) + (added * (added + 2 * residual[:, some])).mean(1)
    size = energy.maximum(added.square().mean(1) / 16).clamp(min=1e-24).sqrt()[:, None]
    return [part / size for part in parts]


def _cut_before_groups(graph: Graph, groups: list[list[str]]) -> list[Graph]:
    linears = ((at, node.attributes["matrix"]) for at, node in enumerate(graph.nodes) if node.op == "linear")
    places = {matrix.rpartition(".")[2]: at for at, matrix in linears}
    return graph.cut([min(places[matrix] for matrix in group) for group in groups])


def _weights_of(piece: Graph, weights: Values) -> Values:
    owners = {node.attributes.get(key) for node in piece.nodes for key in ("matrix", "norm", "vector")}
    return {name: weight for name, weight in weights.items() if name.rpartition(".")[0] in owners}
