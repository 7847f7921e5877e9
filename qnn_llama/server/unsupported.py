"""The fields of other servers' requests that change a reply, and that this one lacks."""

from collections.abc import Mapping
from typing import Any

from qnn_llama.server.errors import ApiError
from qnn_llama.text import generation_config

# Each is fine when it is empty, or has the value that turns it off.
_OPENAI = {
    "suffix": None,
    "functions": None,
    "function_call": "none",
    "modalities": ["text"],
    "audio": None,
    "verbosity": "medium",
    "web_search_options": None,
}
_VLLM = {
    **dict.fromkeys(("use_beam_search", "ignore_eos", "include_stop_str_in_output", "watermarking"), False),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), False),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "bad_words", "logits_processors", "vllm_xargs")),
    **dict.fromkeys(("prompt_logprobs", "logprob_token_ids", "prompt_embeds", "truncate_prompt_tokens")),
    **dict.fromkeys(("chat_template", "guided_grammar", "guided_whitespace_pattern", "structural_tag")),
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "repetition_detection")),
    "min_tokens": 0,
}
_SGLANG = {
    **dict.fromkeys(("regex", "ebnf", "stop_regex", "lora_path", "custom_logit_processor")),
    "no_stop_trim": False,
    "separate_reasoning": True,
}
_TRANSFORMERS = {
    **generation_config.UNSUPPORTED,
    **generation_config.UNSUPPORTED_FILTERS,
    **dict.fromkeys(("generation_config", "max_new_tokens", "max_length", "stop_strings", "eos_token_id")),
    **dict.fromkeys(("suppress_tokens", "bad_words_ids", "sequence_bias")),
    "do_sample": True,
}
_LLAMA_CPP = {
    **dict.fromkeys(("grammar", "json_schema", "lora")),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "n_probs"), 0),
    "repeat_penalty": 1,
    "n_predict": -1,
}


def refuse_unsupported(fields: Mapping[str, Any], more: Mapping[str, Any]) -> None:
    """`more` adds to the list, in its form."""
    unsupported = {**_OPENAI, **_VLLM, **_SGLANG, **_TRANSFORMERS, **_LLAMA_CPP, **more}
    for name in generation_config.turned_on(fields, unsupported):
        raise ApiError(400, f"{name} isn't supported. Leave it out.", "unsupported_parameter", name)
