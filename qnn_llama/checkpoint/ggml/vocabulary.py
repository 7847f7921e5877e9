"""A GGUF's tokenizer and chat template, as the files that transformers would have saved."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from qnn_llama.checkpoint.config.settings import Settings, reading
from qnn_llama.checkpoint.ggml.files import Contents
from qnn_llama.checkpoint.tokenizer import frame
from qnn_llama.errors import CheckpointError

_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A GGUF only names how text is split into words. transformers has most of those rules, and these are the rest.
_GPT2_RULES, _DIGITS_FIRST = ("gpt-2", "olmo"), ("smollm", "refact", "starcoder")
_ADDS_BOS = ("llama3", "llama-v3", "llama-bpe", "lfm2", "falcon3", "falcon-h1", "midm-2.0", "tekken")
_WHOLE_WORDS = (
    *_ADDS_BOS,
    "smaug-bpe",
)  # a word that is in the vocabulary is one token, whatever the merges say
# A GGUF seldom lists more than one end, and llama.cpp knows the others by their text.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_turn>",
    "<eos>",
)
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
    kinds = enumerate(own.get("token_type", ()))
    ends += [id for id, kind in kinds if kind == TokenType.CONTROL and own["tokens"][id] in _ENDS]
    names = _SAMPLING | {"penalty_repeat": "repetition_penalty"}
    given = {ours: own.get(f"general.sampling.{key}") for key, ours in names.items()}
    return {"eos_token_id": ends} | {key: round(v, 6) for key, v in given.items() if v is not None}


def _vocabulary(contents: Contents, own: Settings, special: dict[str, str]) -> Tokenizer:
    kinds = list(own.get("token_type") or [TokenType.NORMAL] * len(own["tokens"]))
    while kinds[-1] == TokenType.UNUSED:  # fillers, for the embedding's spare rows
        kinds.pop()
    lists = {key: own[key][: len(kinds)] for key in ("tokens", "scores") if key in own} | {
        "token_type": kinds
    }
    rule = "tekken" if own.get("pre") == "pixtral" else own.get("pre")
    if own.get("model") == "llama":
        tokenizer = _sentencepiece(contents, lists, own.get("add_space_prefix", True))
    else:
        tokenizer = _byte_level(contents, own | lists, rule)
    frame(tokenizer, special, own, adds_bos=own["model"] == "llama" or rule in _ADDS_BOS)
    return tokenizer


def _byte_level(contents: Contents, own: Settings, rule: str | None) -> Tokenizer:
    """transformers' converter would respell some special tokens, and add one."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS as SPLITS

    if own.get("model") != "gpt2" or rule not in (*SPLITS, *_GPT2_RULES, *_DIGITS_FIRST):
        raise _unusable(contents, f"splits words by the unknown rule {rule!r} of {own.get('model')}")
    ids = {token: id for id, token in enumerate(own["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in _WHOLE_WORDS))
    steps: list[pre_tokenizers.PreTokenizer] = []
    steps += [pre_tokenizers.Split(Regex(SPLITS[rule]), "isolated")] if rule in SPLITS else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if rule in _DIGITS_FIRST else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule not in SPLITS))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if rule in ("qwen2", "deepseek-r1-qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(own["tokens"], own["token_type"], strict=True)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def _sentencepiece(contents: Contents, lists: Settings, adds_space: bool) -> Tokenizer:
    from transformers.integrations.gguf import convert_gguf_tokenizer

    is_gemma = contents.architecture == "gemma3"  # its merges go by the order of the ids
    if len(set(lists.get("scores", ()))) < 2 and not is_gemma:
        raise _unusable(contents, "has lost the order of its merges")
    tokenizer, _ = convert_gguf_tokenizer(contents.architecture, lists | {"tokenizer_type": "llama"})
    if not is_gemma:  # as in llama.cpp, the space also follows each special token
        prefix, strip = (
            ([normalizers.Prepend("▁")], [decoders.Strip(" ", left=1)]) if adds_space else ([], [])
        )
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
        )
    return tokenizer


def _unusable(contents: Contents, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer in {contents.file} {reason}. Give the original model's with --tokenizer."
    )
