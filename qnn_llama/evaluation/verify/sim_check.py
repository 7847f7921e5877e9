"""Is the quantized model as close to the float one as it should be? If not, where does it leave it?"""

from collections.abc import Sequence
from itertools import islice

import torch

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import StageError
from qnn_llama.bundle.weights import layer_file
from qnn_llama.evaluation.quality.streaming import Simulation, float_layers, measure
from qnn_llama.evaluation.quality.verdict import RUINED_KL, is_ruined
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.model.graph import Tensor
from qnn_llama.model.pytorch.interpreter import FloatWeights, Values
from qnn_llama.model.pytorch.samples import Sample, run_layer
from qnn_llama.progress import Progress
from qnn_llama.quantizers.transforms.transformed import TransformedModel

# A stage has diverged if its error is well above what export recorded for it, or large in itself.
_GROWTH, _SLACK = 1.5, 0.01
_LARGEST_STAGE_ERROR = 0.75


def check_sim(
    bundle: Bundle, model: TransformedModel, samples: Sequence[Sample], progress: Progress
) -> Check:
    simulation = Simulation(bundle.config, bundle.weights, bundle.encodings)
    advance = progress.stage("Comparing sim with float", len(bundle.config.layers) + 1)
    quality, errors = measure(model, simulation, samples, advance, by_stage=True)
    detail = f"KL {quality.kl:.4f} from float on held-out text, top-1 agreement {quality.top1:.0%}"
    recorded = {stage.name: stage.own for stage in bundle.manifest.stage_errors}

    def diverged(stage: StageError) -> bool:
        limit = _GROWTH * recorded[stage.name] + _SLACK if recorded else _LARGEST_STAGE_ERROR
        return not stage.own <= limit

    culprit = next(filter(diverged, errors), None)
    if culprit is None and not is_ruined(quality):
        return Check("sim", "passed", detail)
    culprit = culprit or max(errors, key=lambda stage: stage.own)
    detail += f"; above {RUINED_KL} a model is ruined" if is_ruined(quality) else ""
    detail += f"; {culprit.name} is off by {culprit.own:.1%}"
    if diverged(culprit) and recorded:
        detail += f", and was off by {recorded[culprit.name]:.1%} at export"
    layer = errors.index(culprit) - 1
    is_layer = 0 <= layer < len(bundle.config.layers)
    tensor = _worst_tensor(model, simulation, layer, samples[0]) if is_layer else None
    return Check("sim", "failed", detail, culprit.name, tensor)


def _worst_tensor(model: TransformedModel, simulation: Simulation, layer: int, sample: Sample) -> str:
    """The quantity whose op errs most when it is given the float model's inputs."""
    (hidden,) = next(islice(float_layers(model, [sample]), layer, None))
    exact: Values = {}
    errors: dict[str, float] = {}

    def remember(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
        return exact.setdefault(tensor.name, value)

    def replace(tensor: Tensor, value: torch.Tensor) -> torch.Tensor:
        if tensor.quantity.endswith("masked_scores"):  # the float mask is far deeper than it need be
            return value
        expected = exact[tensor.name]
        error = float((value - expected)[:, :, 1:].norm() / expected[:, :, 1:].norm().clamp(min=1e-20))
        errors[tensor.quantity] = max(error, errors.get(tensor.quantity, 0))
        return expected

    weights, damped_from = FloatWeights(model.layer(layer)), simulation.damped_from
    run_layer(model.config, layer, weights, sample, hidden, observer=remember, damped_from=damped_from)
    simulation.layer(layer, simulation.weights(layer_file(layer)), sample, hidden, replace)
    return max(errors, key=errors.__getitem__)
