"""How a text becomes ids for an embedding model or a reranker. transformers settles it once, so no runtime has to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from qnn_llama.checkpoint.config.settings import Settings
from qnn_llama.errors import CheckpointError
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.pooling import FIRST_TEXT, SECOND_TEXT, Prompt
from qnn_llama.text.spec import TokenizerSpec

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model", "tokenizer.model")


@dataclass(frozen=True)
class Texts:
    spec: TokenizerSpec
    template: tuple[tuple[int, int], ...]
    max_tokens: int
    added_rows: tuple[int, int] | None
    prompts: tuple[Prompt, ...]  # as if pooling left them out
    default_prompt: str | None

    def fields(self, pools_prompt: bool) -> dict[str, Any]:
        """Those of Pooling."""
        prompts = tuple(Prompt(each.name, each.text) if pools_prompt else each for each in self.prompts)
        return {name: value for name, value in vars(self).items() if name != "spec"} | {"prompts": prompts}


def read_texts(
    source: Path | Sequence[Path], config: ModelConfig, settings: Settings, options: Settings, in_pairs: bool
) -> Texts:
    """`settings` are config.json's, and `options` sentence-transformers' own."""
    if isinstance(source, Path) and not (source / "tokenizer_config.json").is_file():
        raise CheckpointError(
            f"For this model, --tokenizer is a folder with a tokenizer_config.json, and {source} isn't. Give the "
            "folder that the tokenizer's save_pretrained() wrote."
        )
    folders = [source] if isinstance(source, Path) else source
    folder = next((each for each in folders if any((each / name).exists() for name in _VOCABULARIES)), None)
    if folder is None:
        raise CheckpointError(f"{folders[0]} has no tokenizer. Name its folder with --tokenizer.")
    try:
        return _read(folder, config, settings, options, in_pairs)
    except Exception as error:  # transformers and tokenizers raise nothing narrower
        raise CheckpointError(
            f"Can't use the tokenizer, prompts and length of {folder}: {error}. Save the model again."
        ) from error


def _read(folder: Path, config: ModelConfig, settings: Settings, options: Settings, in_pairs: bool) -> Texts:
    from transformers import AutoTokenizer

    theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if theirs.truncation_side != "right" or theirs.split_special_tokens:
        raise ValueError("its truncation_side isn't right, or it has split_special_tokens")
    tokenizer = Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if options.get("do_lower_case"):
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        )

    words = config.vocab_size
    if config.post_norms:
        words -= config.max_positions + settings.get("type_vocab_size", 2)
    if (size := max(tokenizer.get_vocab().values()) + 1) > words:
        raise ValueError(f"it has {size} tokens, and the model only {words}")
    probe = tokenizer.encode("a", "b" if in_pairs else None)
    has_types = config.post_norms and "token_type_ids" in theirs.model_input_names
    marks = (
        (token if text is None else (FIRST_TEXT, SECOND_TEXT)[text], kind * has_types)
        for token, text, kind in zip(probe.ids, probe.sequence_ids, probe.type_ids, strict=True)
    )
    template = tuple(each for mark, run in groupby(marks) for each in (run if mark[0] >= 0 else [mark]))
    added_rows = (words, words + config.max_positions) if config.post_norms else None
    if added_rows and added_rows[1] + max(kind for _, kind in template) >= config.vocab_size:
        raise ValueError("it gives token types that the model lacks")

    def prompt(name: str, text: str) -> Prompt:
        ids = tokenizer.encode(text).ids if text else []
        return Prompt(name, text, len(ids) - sum(token in theirs.all_special_ids for token in ids[-1:]))

    prompts = {"query": "", "document": ""} | (options.get("prompts") or {})
    if (default := options.get("default_prompt_name")) not in (None, *prompts):
        raise ValueError(f"its default_prompt_name {default!r} is none of its prompts")
    limit = int(min(options.get("max_seq_length") or theirs.model_max_length, config.max_positions))
    if limit < len(template):
        raise ValueError(f"a text may have only {limit} tokens")
    named = tuple(prompt(name, text or "") for name, text in prompts.items())
    return Texts(TokenizerSpec(tokenizer.to_str()), template, limit, added_rows, named, default)
