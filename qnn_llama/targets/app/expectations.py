"""The text that a pack stores for its self-test, with what the simulation predicts after each of its tokens."""

from importlib.util import find_spec

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.pack import Expectation
from qnn_llama.bundle.weights import HEAD_FILE, layer_file
from qnn_llama.progress import Progress
from qnn_llama.text.tokenizer import Tokenizer

# After its first words, a model that works is sure of most of it.
_TEXT = (
    "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday. The months are "
    "January, February, March, April, May, June, July, August, September, October, November and December."
)
_TOKENS = 44  # what runner/native/src/engines/trial.rs feeds to three widths
# A device rounds a little differently, so a token passes if it is one of the likeliest, and within this many nats.
_CANDIDATES, _MARGIN = 5, 1.0


def expectation(bundle: Bundle, progress: Progress) -> Expectation | None:
    """A layer at a time, so that packing never holds the model. None on a host without torch."""
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    import torch

    from qnn_llama.evaluation.quality.streaming import Simulation
    from qnn_llama.model.pytorch.samples import Sample

    config, count = bundle.config, min(_TOKENS, bundle.plan.shapes[-1].context)
    sample = Sample(tuple(Tokenizer(bundle.tokenizer).encode(_TEXT)[:count]))
    simulation = Simulation(config, bundle.weights, bundle.encodings)
    advance = progress.stage("Predicting the self-test's text", len(config.layers))
    with torch.no_grad():
        (hidden,) = simulation.embed([sample])
        for index in range(len(config.layers)):
            hidden = simulation.layer(index, simulation.weights(layer_file(index)), sample, hidden)
            advance()
        logits, tokens = simulation.logits(simulation.weights(HEAD_FILE), hidden).topk(_CANDIDATES)
    near = logits >= logits[:, :1] - _MARGIN
    return Expectation(
        sample.ids, tuple(tuple(row[kept].tolist()) for row, kept in zip(tokens, near, strict=True))
    )
