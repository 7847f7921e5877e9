"""What the rough head changes, on sim: greedy tokens, and the probability outside its shortlist. It gives the KL too.

uv run scripts/bench_head.py BUNDLE wiki.test.raw

Without a text it takes the built-in held-out one, which has conversations and code.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import ROUGH_HEAD_FILE
from qnn_llama.data.documents import DataFile
from qnn_llama.evaluation.quality.reference import float_checkpoint
from qnn_llama.evaluation.quality.scoring import evaluation_samples
from qnn_llama.evaluation.quality.streaming import Simulation, measure
from qnn_llama.model.decoder import rough_head_graph
from qnn_llama.model.ports import HIDDEN_IN, LOGITS
from qnn_llama.model.pytorch.fixed_point import QuantizedWeights
from qnn_llama.model.pytorch.interpreter import Interpreter
from qnn_llama.quantizers.transforms.transformed import TransformedModel
from qnn_llama.runner.shortlist import likeliest


def main(path: Path, text: Annotated[Path | None, typer.Argument()] = None, windows: int = 8) -> None:
    bundle = Bundle(path)
    config, count = bundle.config, bundle.plan.shortlist
    changed: list[bool] = []
    lost: list[float] = []

    class Watched(Simulation):
        def logits(self, head: QuantizedWeights, hidden: torch.Tensor) -> torch.Tensor:
            exact = super().logits(head, hidden)
            graph = rough_head_graph("rough", config, range(config.vocab_size), hidden.shape[2])
            outputs = Interpreter(graph, self.weights(ROUGH_HEAD_FILE), self.encodings)(
                {HIDDEN_IN.name: hidden}
            )
            for row, rough in zip(exact, outputs[LOGITS.name].view(exact.shape), strict=True):
                listed = torch.from_numpy(likeliest(rough.numpy(), count, None))
                changed.append(bool(listed[row[listed].argmax()] != row.argmax()))
                lost.append(1 - float(row.softmax(0)[listed].sum()))
            return exact

    quality, _ = measure(
        TransformedModel(float_checkpoint(bundle, None, None), {}),
        Watched(config, bundle.weights, bundle.encodings),
        evaluation_samples(bundle, text and DataFile(text), windows, 512),
        lambda: None,
    )
    print(quality)
    shares = torch.tensor(lost)
    print(
        f"A shortlist of {count} changes {sum(changed)} of {len(changed)} greedy tokens. At temperature 1 it "
        f"leaves out {shares.mean():.2%} of the probability; the median is {shares.median():.2%}."
    )


if __name__ == "__main__":
    typer.run(main)
