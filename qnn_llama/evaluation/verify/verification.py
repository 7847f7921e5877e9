"""Follows a model from its checkpoint to its binaries, and stops at the first form that diverges."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import torch

from qnn_llama.bundle import TRANSFORMS_FILE, Bundle
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.data.sequences import shuffled_passages
from qnn_llama.errors import BundleError, QnnLlamaError
from qnn_llama.evaluation.quality.reference import check_adapter_name, source_checkpoint
from qnn_llama.evaluation.quality.streaming import held_out_samples
from qnn_llama.evaluation.verify.cpu_check import check_cpu
from qnn_llama.evaluation.verify.encoder_check import EncoderCheck
from qnn_llama.evaluation.verify.engine_check import EngineCheck
from qnn_llama.evaluation.verify.findings import Check, Verification
from qnn_llama.evaluation.verify.float_check import check_float
from qnn_llama.evaluation.verify.pooling_check import pooling_checks
from qnn_llama.evaluation.verify.probes import MOST_PREFILLED
from qnn_llama.evaluation.verify.sim_check import check_sim
from qnn_llama.htp.libraries import library_folder
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.progress import Progress
from qnn_llama.quantizers.recipes.recipe import Recipe
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.engines.pytorch import sim_engine
from qnn_llama.text.tokenizer import Tokenizer

_FLOAT_TOKENS = 128
_AGREEMENT_KL = 0.002
_INDEPENDENT_ROUNDING = 2.5


@torch.no_grad()
def verify_bundle(
    bundle: Bundle,
    engine: str,
    open_engine: Callable[[], Engine],
    checkpoint: str | Path | None,
    adapter: str | None,
    progress: Progress,
) -> Verification:
    """`adapter` is the one that the graphs are tried with, by default the bundle's first."""
    if engine == "htp":
        bundle.for_npu("The emulator")
        library_folder()  # raises on a host without the emulator, before the long stages
    check_adapter_name(bundle, adapter)
    damaged = [name for name in bundle.manifest.files if not bundle.is_intact(name)]
    adapters = {name: _adapter_problem(bundle, name) for name in bundle.adapters.checksums()}
    problems = [f"changed since export: {', '.join(damaged)}"] * bool(damaged)
    if problems := problems + [problem for problem in adapters.values() if problem]:
        checks = [Check("files", "failed", "; ".join(problems))]
    else:
        checks = [Check("files", "passed", f"{len(bundle.manifest.files) + len(adapters)} checksums match")]
    if engine not in ("float", "sim", "cpu") and (fault := bundle.binaries_fault):
        return Verification(engine, (*checks, Check("binaries", "failed", fault)))
    adapter = next((name for name in adapters if adapter in (None, name) and not adapters[name]), None)
    with ExitStack() as stack:
        compiled = cache(lambda: stack.enter_context(closing(open_engine())))
        if engine not in ("float", "sim", "htp") and not damaged:
            compiled()  # a missing device also shows before the long stages
        try:
            for check in _checks(bundle, engine, compiled, checkpoint, adapter, progress):
                checks.append(check)
                if check.status == "failed":
                    break
        except Exception as error:  # each library has its own way to fail on a damaged file
            if not damaged or isinstance(error, QnnLlamaError):
                raise
    return Verification(engine, tuple(checks))


def _adapter_problem(bundle: Bundle, name: str) -> str | None:
    try:
        bundle.adapters.load(name)
    except BundleError as error:
        return str(error)
    return None


def _checks(
    bundle: Bundle,
    engine: str,
    compiled: Callable[[], Engine],
    checkpoint: str | Path | None,
    adapter: str | None,
    progress: Progress,
) -> Iterator[Check]:
    source = source_checkpoint(bundle, checkpoint)
    if bundle.config.pooling:
        yield from pooling_checks(bundle, source, engine, compiled, progress)
        return
    tokenizer = Tokenizer(bundle.tokenizer)
    samples = held_out_samples(bundle.config, tokenizer)
    advance = progress.stage("Comparing float with transformers", 1)
    yield check_float(source, Sample(samples[0].ids[:_FLOAT_TOKENS]))
    advance()
    if encoder := EncoderCheck(bundle, source, progress) if source.encoder else None:
        yield encoder.against_transformers()
    if engine == "float":
        return
    # Text that doesn't repeat, so that every slot of a full cache counts.
    passages = shuffled_passages(bundle.config, tokenizer, built_in_calibration(), MOST_PREFILLED)
    ids = [token for passage in passages for token in passage]
    with closing(sim_engine(bundle)) as sim:
        # Before the comparison with float, which a leaking mask would fail in every layer without saying why.
        causality = EngineCheck(sim, sim, bundle.layout, ids).causality(progress)
        if engine == "sim" or causality.status == "failed":
            yield causality
        transformed = TransformedModel(source, load_settings(bundle.file(TRANSFORMS_FILE)))
        yield check_sim(bundle, transformed, samples, progress)
        if encoder:
            yield encoder.against_float(transformed.rotation)
        if engine == "sim":
            return
        if engine == "cpu":
            yield check_cpu(sim, compiled(), ids, adapter, _INDEPENDENT_ROUNDING * _allowed_kl(bundle))
        else:
            graphs = EngineCheck(sim, compiled(), bundle.layout, ids)
            yield graphs.causality(progress)
            yield graphs.agreement(_allowed_kl(bundle), adapter, progress)
        if encoder:
            yield encoder.against_sim(sim, compiled())


def _allowed_kl(bundle: Bundle) -> float:
    """Two correct implementations share the weights' error, so they differ less from each other than from float.

    With 8-bit activations most of the error is rounding, which each does on its own, so it counts twice.
    """
    made, quality = bundle.manifest.quantization, bundle.manifest.quality
    narrow = Recipe(made.matrices, made.activations).narrow
    return max(_AGREEMENT_KL, (quality.kl if quality else 0) * (_INDEPENDENT_ROUNDING if narrow else 1))
