"""A GGUF's tokenizer and chat template, as the files that transformers would have saved."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers

from qnn_llama.checkpoint.config.settings import Settings, reading
from qnn_llama.checkpoint.ggml.files import Contents
from qnn_llama.checkpoint.tokenizer import frame
from qnn_llama.errors import CheckpointError

_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A GGUF only names how text is split into words. transformers has most of those rules, and these are the rest.
_GPT2_RULES, _DIGITS_FIRST = ("gpt-2", "olmo"), ("smollm", "refact", "starcoder")
_LLAMA3_RULES = ("llama3", "llama-v3", "llama-bpe", "lfm2", "tekken")  # a word in the vocabulary is one token
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@contextmanager
def tokenizer_folder(contents: Contents, *, with_vocabulary: bool) -> Iterator[Path]:
    metadata = contents.metadata
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    with TemporaryDirectory() as name:
        with reading(contents.file):
            ids = {f"{ours}_token": own.get(f"{key}_token_id") for ours, key in _NAMED.items()}
            special = {key: own["tokens"][id] for key, id in ids.items() if id is not None}
            templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
            templates = {use: metadata[key] for use, key in templates.items() if key in metadata}
            files = {
                "tokenizer_config.json": json.dumps(special | {"chat_template": templates}),
                "generation_config.json": json.dumps(_generation(own)),
            }
            if with_vocabulary and "tokens" in own:
                files["tokenizer.json"] = _vocabulary(contents, own, special).to_str()
        for file, text in files.items():
            Path(name, file).write_text(text, "utf-8")
        yield Path(name)


def _generation(own: Settings) -> Settings:
    """A GGUF doesn't say whether to sample, so these count only for a user who does."""
    ends = [own[key] for end in ("eos", "eot", "eom") if (key := f"{end}_token_id") in own]
    names = _SAMPLING | {"penalty_repeat": "repetition_penalty"}
    given = {ours: own.get(f"general.sampling.{key}") for key, ours in names.items()}
    return {"eos_token_id": ends} | {key: round(v, 6) for key, v in given.items() if v is not None}


def _vocabulary(contents: Contents, own: Settings, special: dict[str, str]) -> Tokenizer:
    from transformers.integrations.gguf import convert_gguf_tokenizer, gguf_tokenizer_mapping

    model, rule = own.get("model"), own.get("pre")
    known = (*gguf_tokenizer_mapping.GGUF_PRE_TOKENIZER_SPLITS, *_GPT2_RULES, *_DIGITS_FIRST)
    if model != "llama" and (model != "gpt2" or rule not in known):
        raise CheckpointError(
            f"{contents.file} has a {model} tokenizer that splits words by the rule {rule!r}, which isn't known "
            "here. Give the original model's tokenizer with --tokenizer."
        )
    lists = {key: own[key] for key in ("tokens", "scores", "token_type", "merges") if key in own}
    described = lists | {"tokenizer_type": model, "pre_tokenizer_type": rule}
    tokenizer, _ = convert_gguf_tokenizer(contents.architecture, described)
    if model == "gpt2":
        tokenizer.model.ignore_merges = rule in _LLAMA3_RULES
        if rule in _DIGITS_FIRST:
            digits = pre_tokenizers.Digits(individual_digits=True)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
        elif rule == "qwen2":
            tokenizer.normalizer = normalizers.NFC()
    elif own.get("add_space_prefix") is False and contents.architecture != "gemma3":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        tokenizer.decoder = decoders.Sequence(list(tokenizer.decoder)[:-1])  # the last strips that space
    frame(tokenizer, special, own, adds_bos=model == "llama" or rule in _LLAMA3_RULES)
    return tokenizer
