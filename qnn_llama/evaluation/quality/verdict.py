"""What a measured quality means for the user."""

from collections.abc import Mapping
from typing import Any

from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.manifest import Manifest, Quality, Retrieval

# On SmolLM2-135M, plain 4-bit rounding gives 0.8 and doubles the perplexity; llama.cpp's Q4_0 gives 0.22.
RUINED_KL = 0.5
DEGRADED_KL = 0.25
_RUINED_COSINE, _RUINED_CORRELATION = 0.9, 0.7
WHICH_TO_BELIEVE = (
    "For your task, the figure on your data: it comes from rows of --calib that calibration didn't see. "
    "The general one is for other subjects. `qnn-llama eval --task` scores whole answers."
)


def is_ruined(quality: Quality) -> bool:
    return not quality.kl <= RUINED_KL  # NaN too


def ruin(quality: Quality | None, own: Quality | None) -> str | None:
    """The finding, if quantizing ruined a model. `own` is the quality on the user's data, which decides."""
    judged = own or quality
    return _finding(judged, own) if judged and is_ruined(judged) else None


def model_ruin(manifest: Manifest) -> str | None:
    retrieval = manifest.own_retrieval or manifest.retrieval
    return retrieval_ruin(retrieval) if retrieval else ruin(manifest.quality, manifest.own_quality)


def retrieval_ruin(found: Retrieval) -> str | None:
    if found.cosine is not None and not found.cosine >= _RUINED_COSINE:  # NaN too
        return f"its embeddings' cosine to float is {found.cosine:.2f}"
    if not found.rank_correlation >= _RUINED_CORRELATION:
        return f"its rankings' correlation with float's is {found.rank_correlation:.2f}"
    return None


def retrieval_line(found: Mapping[str, Any]) -> str:
    ranks = f"rank correlation {found['rank_correlation']:.3f} with float (sim, {found['texts']} texts)"
    if found["cosine"] is None:
        return ranks
    cosines = f"cosine {found['cosine']:.4f} to float, {found['lowest_cosine']:.4f} at the lowest"
    return f"{cosines}; {found['nearest_ten']:.1%} of the ten nearest agree; {ranks}"


def ruins(model: str | None, adapters: Adapters) -> list[str]:
    """A sentence for the model, if `model` is its `ruin`, and one for each adapter that is ruined."""
    found = {f"the adapter {name}": ruin(*adapters.qualities(name)) for name in adapters.checksums()}
    return [ruin_sentence(subject, text) for subject, text in ({"the model": model} | found).items() if text]


def ruin_sentence(subject: str, finding: str) -> str:
    return f"Quantizing RUINED {subject}: {finding}, so expect nonsense."


def remedy(own: Quality | None) -> str:
    data = "" if own else ", your own --calib data"
    return f"Try --effort best{data} or a wider --ptq; `qnn-llama verify` names the worst layer."


def warning(quality: Quality, own: Quality | None = None) -> str | None:
    if own and own.kl <= DEGRADED_KL:
        note = (
            f"Warning: its KL from float is {own.kl:.2f} on your data, but {quality.kl:.2f} on general text, so "
            "answers on other subjects will be worse. If they matter, try --effort best or a wider --ptq."
        )
        return None if quality.kl <= DEGRADED_KL else note
    if finding := ruin(quality, own):
        return f"THIS MODEL IS RUINED: {finding}, so expect nonsense. {remedy(own)}"
    if (own or quality).kl > DEGRADED_KL:
        return f"Warning: {_finding(own or quality, own)}, so answers will be noticeably worse. {remedy(own)}"
    return None


def _finding(judged: Quality, own: Quality | None) -> str:
    return f"its KL from float is {judged.kl:.2f}{' on your data' if own else ''}"
