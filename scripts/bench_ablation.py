"""What each algorithm is worth: a scheme's KL on sim with some of them changed. Nothing is compiled.

uv run scripts/bench_ablation.py TEXT 16a4w fast all rotation=0 balancing=0 correction=0
uv run scripts/bench_ablation.py TEXT 8a8w fast plain

Each argument is a run. It changes fields of quantizers.recipes.methods.Methods, separated by commas; `plain` is
rounding to the nearest with min-max ranges, and no region widened.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from qnn_llama import DEFAULT_MODEL
from qnn_llama.bundle import TRANSFORMS_FILE
from qnn_llama.bundle.weights import load_weights
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.data.sequences import shuffled_passages
from qnn_llama.evaluation.quality.streaming import Simulation, measure
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.encodings import choose_encodings, widen_noisy_regions
from qnn_llama.quantizers.job import QuantizationJob
from qnn_llama.quantizers.recipes.budget import budget_bytes
from qnn_llama.quantizers.recipes.methods import Methods, choose_methods
from qnn_llama.quantizers.recipes.recipe import resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.text.tokenizer import Tokenizer

WINDOWS, WINDOW = 4, 512


def ablate(text: str, scheme: str, effort: str, run: str) -> float:
    checkpoint = open_checkpoint(DEFAULT_MODEL)
    assert checkpoint.tokenizer
    config, tokenizer = checkpoint.config, Tokenizer(checkpoint.tokenizer)
    recipe = resolve(config, [find_scheme(scheme)])
    methods = choose_methods(config, recipe, effort)
    if run == "plain":
        methods, recipe = Methods(tokens=4096), replace(recipe, widen_above_kl=None, headroom=0)
    elif run != "all":
        changes = (change.split("=") for change in run.split(","))
        methods = replace(methods, **{name: int(value) for name, value in changes})
    ids = tokenizer.encode(text[: 32 * WINDOWS * WINDOW])[: WINDOWS * WINDOW]
    samples = [Sample(tuple(ids[start : start + WINDOW])) for start in range(0, len(ids), WINDOW)]
    windows = shuffled_passages(config, tokenizer, methods.built_in_documents(), methods.tokens)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = QuantizationJob(
            checkpoint=checkpoint,
            tokenizer=tokenizer,
            recipe=recipe,
            methods=methods,
            passages=windows,
            budget_bytes=budget_bytes(config, recipe, None),
        )
        done = job.run(folder, folder, Progress())
        widened = widen_noisy_regions(config, done.ranges, recipe)
        model = TransformedModel(checkpoint, load_settings(folder / TRANSFORMS_FILE))
        encodings = choose_encodings(model.config, done.ranges, widened.activations)
        simulation = Simulation(model.config, lambda file: load_weights(folder / file), encodings)
        return measure(model, simulation, samples, lambda: None)[0].kl


if __name__ == "__main__":
    file, scheme, effort, *runs = sys.argv[1:]
    for run in runs:
        kl = ablate(Path(file).read_text("utf-8"), scheme, effort, run)
        print(f"{scheme} | {effort} | {run} | KL {kl:.4f}", flush=True)
