"""Does the cpu engine agree with sim? It rounds other values than an NPU does, so only its results are compared."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch

from qnn_llama.evaluation.quality.metrics import compare
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.engines.policies import SmartMask
from qnn_llama.runner.engines.sequence import CachedSequence

_TOKENS, _SINGLE_TOKENS = 256, 8


def check_cpu(sim: Engine, cpu: Engine, ids: Sequence[int], adapter: str | None, allowed_kl: float) -> Check:
    """In chunks, and then token by token."""
    text = list(ids[: min(_TOKENS, cpu.plan.shapes[-1].context)])
    expected, got = (torch.from_numpy(_logits(engine, text, adapter)) for engine in (sim, cpu))
    quality = compare([(text, expected, got)])
    detail = f"KL {quality.kl:.4f} from sim over {len(text)} tokens, where {allowed_kl:.4f} is allowed"
    return Check("cpu", "passed" if quality.kl <= allowed_kl else "failed", detail)


def _logits(engine: Engine, ids: list[int], adapter: str | None) -> Floats:
    chunked = max(1, len(ids) - _SINGLE_TOKENS)
    with closing(CachedSequence(engine, SmartMask(), adapter)) as sequence:
        rows = list(sequence.prefill(ids[:chunked], read=chunked))
        return np.concatenate(rows + [sequence.run([token], rows=[0]) for token in ids[chunked:]])
