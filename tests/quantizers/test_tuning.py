import pytest
import torch

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.pytorch.interpreter import FloatWeights
from qnn_llama.model.pytorch.samples import Sample, embed_samples, run_layer
from qnn_llama.quantizers.rounding.grids import round_to_nearest
from qnn_llama.quantizers.rounding.tuning import Example, tune_layer
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from support import tiny
from support.families import FAMILIES


class FirstLayer:
    def __init__(self, family, folder):
        model = TransformedModel(open_checkpoint(tiny.save_checkpoint(folder, FAMILIES[family]())), {})
        self.config, self.exact = model.config, model.layer(0)
        self.nearest = {n: round_to_nearest(w, "int4") for n, w in self.exact.items() if "proj.weight" in n}
        ids = torch.randint(200, (56, 32), generator=torch.Generator().manual_seed(0))
        samples = [Sample(tuple(row)) for row in ids.tolist()]
        streams = embed_samples(self.config, samples, model.embedding)
        self.examples = [
            Example(*pair, self.output({}, *pair)) for pair in zip(samples, streams, strict=True)
        ]

    def weights(self, matrices):
        return self.exact | {name: torch.from_numpy(each.real()) for name, each in matrices.items()}

    def output(self, matrices, sample, stream):
        return run_layer(self.config, 0, FloatWeights(self.weights(matrices)), sample, stream)

    def tuned(self, examples):
        moment = torch.eye(self.config.hidden_size)
        return tune_layer(self.config, 0, self.weights(self.nearest), self.nearest, examples, moment)

    def error(self, matrices, examples):
        return sum((self.output(matrices, e.sample, e.stream) - e.target).square().sum() for e in examples)


@pytest.mark.parametrize("family", ["olmo3", "lfm2", "qwen3.5", "gemma4"])
def test_tuning_lowers_the_error_on_unseen_samples_and_keeps_the_format(family, tmp_path):
    layer = FirstLayer(family, tmp_path)
    tuned, unseen = layer.tuned(layer.examples[:48]), layer.examples[48:]
    assert layer.error(tuned, unseen) < 0.99 * layer.error(layer.nearest, unseen)
    assert all(each.bits == 4 and -8 <= each.codes.min() < each.codes.max() <= 7 for each in tuned.values())


def test_tuning_that_harms_the_held_out_samples_is_dropped(tmp_path):
    layer = FirstLayer("olmo3", tmp_path)
    misleading = [Example(each.sample, each.stream, -each.target) for each in layer.examples[1:16]]
    assert layer.tuned([layer.examples[0], *misleading]) == {}
