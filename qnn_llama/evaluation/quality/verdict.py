"""What a measured KL divergence means for the user."""

from qnn_llama.bundle.manifest import Quality

# On SmolLM2-135M, plain 4-bit rounding gives 0.8 and doubles the perplexity; llama.cpp's Q4_0 gives 0.22.
RUINED_KL = 0.5
DEGRADED_KL = 0.25
WHICH_TO_BELIEVE = (
    "For your task, the figure on your data: it comes from rows of --calib that calibration didn't see. "
    "The general one is for other subjects. `qnn-llama eval --task` scores whole answers."
)


def is_ruined(quality: Quality) -> bool:
    return not quality.kl <= RUINED_KL  # NaN too


def warning(quality: Quality, own: Quality | None = None) -> str | None:
    """`own` is the quality on the user's data, which counts first."""
    if own and own.kl <= DEGRADED_KL:
        note = (
            f"Warning: its KL from float is {own.kl:.2f} on your data, but {quality.kl:.2f} on general text, so "
            "answers on other subjects will be worse. If they matter, try --effort best or a wider --ptq."
        )
        return None if quality.kl <= DEGRADED_KL else note
    judged, where, data = (own, " on your data", "") if own else (quality, "", ", your own --calib data")
    finding = f"its KL from float is {judged.kl:.2f}{where}"
    remedy = f"Try --effort best{data} or a wider --ptq; `qnn-llama verify` names the worst layer."
    if is_ruined(judged):
        return f"THIS MODEL IS RUINED: {finding}, so expect nonsense. {remedy}"
    if judged.kl > DEGRADED_KL:
        return f"Warning: {finding}, so answers will be noticeably worse. {remedy}"
    return None
