"""verify's stages for an embedding model or a reranker."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from qnn_llama.bundle import TRANSFORMS_FILE, Bundle
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.evaluation.quality.retrieval import held_out_texts, measure_retrieval
from qnn_llama.evaluation.quality.streaming import Simulation, float_layers, relative_error
from qnn_llama.evaluation.quality.verdict import retrieval_line, retrieval_ruin
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.evaluation.verify.float_check import TOLERANCE, load_reference
from qnn_llama.model.config import FINAL_BIAS, FINAL_NORM
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.progress import Progress
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.runner.embedding.batches import run_batch
from qnn_llama.runner.embedding.framing import Framed
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.engines.pytorch import sim_engine

# Of a row's length. An engine may be this far from sim, and as far again as sim is from float.
_LEAST_LIMIT = 0.02


def pooling_checks(
    bundle: Bundle, source: Checkpoint, engine: str, compiled: Callable[[], Engine], progress: Progress
) -> Iterator[Check]:
    texts = held_out_texts(bundle.config, bundle.tokenizer)
    yield _against_transformers(source, max(texts, key=lambda text: len(text.ids)))
    if engine == "float":
        return
    model = TransformedModel(source, load_settings(bundle.file(TRANSFORMS_FILE)))
    simulation = Simulation(bundle.config, bundle.weights, bundle.encodings)
    advance = progress.stage("Comparing sim with float", len(bundle.config.layers))
    measured = measure_retrieval(model, simulation, texts, advance)
    yield Check("sim", "failed" if retrieval_ruin(measured) else "passed", retrieval_line(vars(measured)))
    if engine != "sim":
        with closing(sim_engine(bundle)) as sim:
            yield _against_sim(model, sim, compiled(), texts, progress)


def _against_transformers(source: Checkpoint, text: Framed) -> Check:
    if isinstance(reference := load_reference(source), str):
        return Check("float", "skipped", reference)
    config, types = source.config, {"token_type_ids": torch.tensor([text.types])}
    expected = reference(input_ids=torch.tensor([text.ids]), **(types if config.post_norms else {}))[0]
    *_, (hidden,) = float_layers(TransformedModel(source, {}), [Sample(text.ids, types=text.types)])
    norm = torch.layer_norm if config.post_norms else torch.rms_norm
    ours = norm(hidden[0], (config.hidden_size,), source.tensor(FINAL_NORM), eps=config.norm_eps)
    error = relative_error(expected, ours + source.tensor(FINAL_BIAS) if config.post_norms else ours)
    return Check(
        "float", "passed" if error <= TOLERANCE else "failed", f"differs from transformers by {error:.1e}"
    )


def _against_sim(
    model: TransformedModel, sim: Engine, engine: Engine, texts: Sequence[Framed], progress: Progress
) -> Check:
    """Each graph gets two texts and some padding, and sim each text alone, so a mask that leaks shows."""
    advance, worst = progress.stage(f"Comparing {engine.name} with sim", len(engine.plan.steps)), 0.0
    for step in engine.plan.steps:
        size = max(1, step.width * 2 // 5)
        ids, types = (
            tuple(np.resize(np.concatenate(part), 2 * size).tolist())
            for part in zip(*((t.ids, t.types) for t in texts), strict=True)
        )
        pair = [Framed(ids[at : at + size], types[at : at + size]) for at in (0, size)]
        *_, exact = float_layers(model, [Sample(text.ids, types=text.types) for text in pair])
        for text, floats, rows in zip(pair, exact, run_batch(engine, pair)[0], strict=True):
            expected = torch.from_numpy(run_batch(sim, [text])[0][0])
            limit = _LEAST_LIMIT + relative_error(floats[0, 0], expected)
            if not (error := relative_error(expected, torch.from_numpy(rows))) <= limit:
                graphs = tuple(call.graph for call in step.calls)
                detail = f"in {' or '.join(graphs)}, rows are {error:.1%} off sim (limit {limit:.1%})"
                return Check(engine.name, "failed", detail, graphs=graphs)
            worst = max(worst, error)
        advance()
    return Check(engine.name, "passed", f"with two texts in a call, rows are up to {worst:.1%} off sim")
