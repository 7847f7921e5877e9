"""The settings of transformers' generate(): which are honoured, and which must be off."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qnn_llama.text.spec import Generation

# Far below any logit, and unlike minus infinity a number that JSON can hold.
SUPPRESSED = -1e9

# Each setting that changes a reply and isn't supported, with the value that turns it off.
UNSUPPORTED = {
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": None,
    "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "guidance_scale": 1,
    "watermarking_config": None,
}
# These matter only when sampling.
UNSUPPORTED_FILTERS = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
_FILTERS = {"temperature": None, "top_k": 0, "top_p": 1, "min_p": 0}
_OTHER_OPTIONS = {
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "max_new_tokens": None,
}
_LARGEST = 2**31 - 1
_RANGES: dict[str, tuple[type, float, float]] = {
    "temperature": (float, 0, _LARGEST),
    "top_k": (int, 0, _LARGEST),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0.01, 100),
    "frequency_penalty": (float, -2, 2),
    "presence_penalty": (float, -2, 2),
    "max_new_tokens": (int, 1, _LARGEST),
}


def turned_on(settings: Mapping[str, Any], off: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `settings` that `off` lists, and that have neither its value nor an empty one."""
    return {name: settings[name] for name in off if settings.get(name) not in (None, [], {}, "", off[name])}


def read_generation(settings: Mapping[str, Any], stop_ids: tuple[int, ...]) -> tuple[Generation, list[str]]:
    """What is honoured, and the names of the settings that can't be. A malformed value raises."""
    samples = settings.get("do_sample")
    refused = list(turned_on(settings, UNSUPPORTED | (UNSUPPORTED_FILTERS if samples else {})))
    filters = {"temperature": 1.0, "top_k": 50} if samples else {}  # transformers' defaults
    filters |= {name: settings[name] for name in _FILTERS if settings.get(name) is not None}
    if not samples:  # transformers is then greedy, and the filters serve a caller who sets a temperature
        filters.pop("temperature", None)
    filters = {"temperature": 0} if samples is False else filters
    sampling = turned_on(filters, _FILTERS) | turned_on(settings, _OTHER_OPTIONS)
    bias: dict[int, float] = {}
    # transformers never bans an end token as a bad word.
    bad_words = [ids for ids in settings.get("bad_words_ids") or [] if ids[1:] or ids[0] not in stop_ids]
    for name, pairs in {
        "sequence_bias": settings.get("sequence_bias") or [],
        "bad_words_ids": [(ids, SUPPRESSED) for ids in bad_words],
        "suppress_tokens": [([token], SUPPRESSED) for token in settings.get("suppress_tokens") or []],
    }.items():
        bias |= {int(ids[0]): float(value) for ids, value in pairs}
        refused += [name] * any(len(ids) > 1 for ids, _ in pairs)
    stop = settings.get("stop_strings") or ()
    stop = (stop,) if isinstance(stop, str) else tuple(stop)
    if not all(text and isinstance(text, str) for text in stop):
        raise ValueError("its stop_strings aren't all text")
    # Old configs list max_length 20, which was transformers' default and nobody's choice.
    max_length = turned_on(settings, {"max_length": 20}).get("max_length")
    generation, problems = usable_generation(Generation(stop, bias, sampling, max_length and int(max_length)))
    if problems:
        raise ValueError(problems[0])
    return generation, refused


def usable_generation(generation: Generation) -> tuple[Generation, list[str]]:
    """In the types and ranges that both runners take. What can't be is left out, and described."""
    sampling: dict[str, int | float] = {}
    problems = []
    for name, value in generation.sampling.items():
        kind, low, high = _RANGES[name]
        is_number = type(value) in (int, float)
        if is_number and kind is int and value <= 0:  # vLLM and llama.cpp write -1 for no limit
            continue
        if is_number and low <= value <= high and kind(value) == value:
            sampling[name] = kind(value)
        else:
            wanted = "a whole number" if kind is int else "a number"
            problems.append(f"its {name} is {value!r}, and must be {wanted} from {low} to {high}")
    bias = {
        token: min(max(value, SUPPRESSED), -SUPPRESSED)
        for token, value in generation.logit_bias.items()
        if 0 <= token <= _LARGEST and not math.isnan(value)
    }
    left_out = generation.logit_bias.keys() - bias.keys()
    problems += [f"it can't bias the token {token} so" for token in left_out]
    length = generation.max_length
    length = min(length, _LARGEST) if length and length > 0 else None
    return replace(generation, sampling=sampling, logit_bias=bias, max_length=length), problems
