"""How much the model's predictions depend on each matrix's output, measured by backpropagation.

With labels drawn from the model's own predictions, the gradient's second moment is the curvature of the KL
divergence. Both passes go a layer at a time, with the activations between them on disk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from qnn_llama.model.config import FINAL_NORM, HEAD, WRITERS
from qnn_llama.model.decoder import head_graph
from qnn_llama.model.graph import Tensor
from qnn_llama.model.ports import HIDDEN_IN
from qnn_llama.model.pytorch.interpreter import Interpreter, Values
from qnn_llama.model.pytorch.samples import Sample, embed_samples, sample_graph, stream_after, stream_inputs
from qnn_llama.quantizers.products import QuickWeights
from qnn_llama.quantizers.recipes.methods import Methods
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.quantizers.rounding.resuming import save_tensors
from qnn_llama.quantizers.transforms.transformed import TransformedModel

# Attention depends on few directions of a head's queries and keys, and on the same ones in any text. The residual
# stream's curvature takes far more samples. What they say of other outputs is mostly noise, which does harm.
_BY_HEAD = ("q_proj", "k_proj")
_LEFT_BY_CURVATURE = 0.6  # of their error
# GPTQ all but removes the error along the inputs' few strongest directions, such as the first token's.
_STRONG_DIRECTIONS, _LEFT_ALONG_THEM = 8, 0.02


@dataclass(frozen=True)
class LayerSensitivity:
    index: int
    output_moments: Values  # by matrix: [heads, D, D], or [1, hidden, hidden] for a writer
    rounding_costs: dict[str, float]  # by matrix: the KL that rounding it alone would add, roughly
    noise_costs: dict[str, float]  # by quantity: the KL that noise of variance 1 on it would add


def measure_sensitivity(
    model: TransformedModel,
    samples: Sequence[Sample],
    scratch: Path,
    device: torch.device,
    methods: Methods,
    rounding: Recipe | None,
) -> Iterator[LayerSensitivity | None]:
    """Yields None for each layer of the forward pass, then the layers' results from the last to the first."""
    layers = range(len(model.config.layers))
    per_token = 0.5 / sum(len(sample.ids) for sample in samples)
    hidden = [rows.to(device) for rows in embed_samples(model.config, samples, model.embedding)]
    for index in layers:
        save_tensors(scratch / f"inputs_{index}", {str(n): rows for n, rows in enumerate(hidden)})
        layer = _Layer(model, index, device)
        hidden = [layer.forward(sample, rows)[0] for sample, rows in zip(samples, hidden, strict=True)]
        yield None
    passed_back = _loss_gradients(model, hidden)
    for index in reversed(layers):
        layer, inputs = _Layer(model, index, device), load_file(scratch / f"inputs_{index}")
        variances = layer.rounding_variances(rounding) if rounding else {}
        result = LayerSensitivity(index, {}, defaultdict(float), defaultdict(float))
        for number, sample in enumerate(samples):
            source = inputs[str(number)].to(device).requires_grad_()
            with torch.enable_grad():
                output, values = layer.forward(sample, source)
            wanted = [source, *values.values()]
            passed_back[number], *found = torch.autograd.grad(output, wanted, passed_back[number])
            for tensor, gradient in zip(values, found, strict=True):
                result.noise_costs[tensor.quantity] += per_token * float(gradient.norm()) ** 2
                if name := layer.matrices.get(tensor.name):
                    rows = gradient[0, 0]  # [T, out]
                    curved = methods.output_curvature and name.endswith(_BY_HEAD)
                    if curved or (methods.residual_curvature and name.endswith(WRITERS)):
                        heads = _head_moments(
                            rows, model.config.at(index).head_dim if curved else rows.shape[1]
                        )
                        result.output_moments[name] = heads + result.output_moments.get(name, 0)
                    if rounding:
                        cost = _rounding_cost(layer.last_inputs[name], rows.square() @ variances[name])
                        result.rounding_costs[name] += (
                            per_token * cost * (_LEFT_BY_CURVATURE if curved else 1)
                        )
        (scratch / f"inputs_{index}").unlink()
        yield result


def _head_moments(gradients: torch.Tensor, head_dim: int) -> torch.Tensor:
    """[heads, D, D], for [T, heads * D]. Tokens' sizes are evened out halfway, or a few would decide it."""
    heads = gradients.unflatten(1, (-1, head_dim)).transpose(0, 1)
    return (heads / heads.norm(dim=2, keepdim=True).clamp(min=1e-20)).mT @ heads


def _rounding_cost(inputs: torch.Tensor, token_costs: torch.Tensor) -> float:
    """`token_costs` [T] is what each of the inputs [T, in] would cost at unit size."""
    weighted = inputs * token_costs.sqrt()[:, None]
    energies = torch.linalg.eigvalsh((weighted @ weighted.T).nan_to_num(0, 0, 0).double()).clamp(min=0)
    return float(
        energies[:-_STRONG_DIRECTIONS].sum() + _LEFT_ALONG_THEM * energies[-_STRONG_DIRECTIONS:].sum()
    )


class _Layer(QuickWeights):
    """One layer's weights, which remember what each matrix last multiplied."""

    def __init__(self, model: TransformedModel, index: int, device: torch.device) -> None:
        self._config, self._index = model.config, index
        self._exact = {name: tensor.to(device) for name, tensor in model.layer(index).items()}
        super().__init__(self._exact)
        graph = sample_graph(model.config, index, Sample((0, 0)))
        self.matrices = {n.outputs[0].name: n.attributes["matrix"] for n in graph.nodes if n.op == "linear"}
        self.last_inputs: Values = {}

    def multiplier(self, name: str, rows: range) -> Callable[[torch.Tensor], torch.Tensor]:
        multiply = super().multiplier(name, rows)

        def remembering(x: torch.Tensor) -> torch.Tensor:
            self.last_inputs[name.removesuffix(".weight")] = x.detach()[0, 0]
            return multiply(x)

        return remembering

    def rounding_variances(self, recipe: Recipe) -> Values:
        """Of the error in each row of each matrix."""

        def variances(name: str, weight: torch.Tensor) -> torch.Tensor:
            rounded = round_to_nearest(weight, recipe.matrices[name], search=False).real()
            return (weight - torch.from_numpy(rounded).to(weight)).square_().mean(1)

        return {name: variances(name, self._exact[f"{name}.weight"]) for name in self.matrices.values()}

    def forward(
        self, sample: Sample, hidden: torch.Tensor
    ) -> tuple[torch.Tensor, dict[Tensor, torch.Tensor]]:
        """The layer's output, and the first tensor of each quantity that could be held in 8 bits."""
        graph = sample_graph(self._config, self._index, sample)
        unseen = {tensor.quantity for tensor in graph.tensors() if tensor.region.startswith("layers.")}
        values: dict[Tensor, torch.Tensor] = {}

        def keep(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
            if tensor.quantity in unseen:
                unseen.remove(tensor.quantity)
                values[tensor] = value
            return value

        inputs = {name: value.to(hidden) for name, value in sample.position_inputs(self._config).items()}
        inputs |= stream_inputs(self._config, self._index, hidden)
        outputs = Interpreter(graph, self)(inputs, keep)
        return stream_after(self._config, self._index, inputs | outputs), values


def _drawn_tokens(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    return torch.searchsorted(logits.softmax(1).cumsum(1), draws)[:, 0].clamp(max=logits.shape[1] - 1)


def _loss_gradients(model: TransformedModel, hidden: list[torch.Tensor]) -> list[torch.Tensor]:
    config, device = model.config, hidden[0].device
    weights = QuickWeights(
        {FINAL_NORM: model.final_norm().to(device), HEAD: model.head(slice(None)).to(device)}
    )
    generator = torch.Generator().manual_seed(0)

    def gradient(rows: torch.Tensor) -> torch.Tensor:
        rows = rows.clone().requires_grad_()
        graph = head_graph("head", config, range(config.vocab_size), rows.shape[2])
        with torch.enable_grad():
            (logits,) = Interpreter(graph, weights)({HIDDEN_IN.name: rows}).values()
            logits = logits.view(rows.shape[2], -1)
            loss = cross_entropy(logits, _drawn_tokens(logits.detach(), generator), reduction="sum")
            return torch.autograd.grad(loss, rows)[0]

    return [torch.cat([gradient(part) for part in rows.split(128, 2)], 2) for rows in hidden]
