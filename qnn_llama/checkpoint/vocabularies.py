"""Reads tokenizer.json, vocab.json, SentencePiece or Llama 3's tiktoken file into the tokenizers library."""

import base64
import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from qnn_llama.checkpoint.config.settings import Settings, reading
from qnn_llama.errors import CheckpointError

MAX_VOCABULARY_BYTES = 256 * 2**20
MERGES_FILE = "merges.txt"  # goes with vocab.json

# transformers' classes for byte-level BPE, and the special tokens that each sets to <|endoftext|>.
_BYTE_LEVEL_CLASSES = {
    "GPT2Tokenizer": ("bos_token", "eos_token", "unk_token"),
    "Qwen2Tokenizer": ("eos_token", "unk_token", "pad_token"),
}
_CLASS_OF_MODEL = {"qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
# A tiktoken file has no special tokens. Llama 3 numbers these on from its last rank.
_RESERVED = [f"reserved_special_token_{number}" for number in range(248)]
_LLAMA3_SPECIAL = [
    *("begin_of_text", "end_of_text", *_RESERVED[:2], "finetune_right_pad_id", _RESERVED[2]),
    *("start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag", *_RESERVED[3:]),
]


def read_vocabulary(
    file: Path, options: Settings, model_type: str | None
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the bos_token and eos_token that its format implies."""
    family = str(options.get("tokenizer_class") or "").removesuffix("Fast")
    special: dict[str, str] = {}
    with reading(file):
        if file.stat().st_size > MAX_VOCABULARY_BYTES:
            raise ValueError(f"it is over the limit of {MAX_VOCABULARY_BYTES >> 20} MiB for a tokenizer")
        if file.name == "vocab.json":
            return _vocab_and_merges(file, options, family or _CLASS_OF_MODEL.get(model_type or "", ""))
        if file.suffix == ".json":
            tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
            # Training scripts leave these on, and they would cut or pad every prompt.
            tokenizer.no_truncation()
            tokenizer.no_padding()
        elif _TIKTOKEN_LINE.match(data := file.read_bytes()):
            tokenizer, special = _tiktoken(data)
        else:
            tokenizer, special = _sentencepiece(data, options)
        _set_prefix_space(tokenizer, options, family)
    return tokenizer, special


def _set_prefix_space(tokenizer: Tokenizer, options: Settings, family: str) -> None:
    """In transformers, these classes let add_prefix_space and legacy override the vocabulary's own file."""
    adds_space, legacy = options.get("add_prefix_space"), options.get("legacy")
    splitter: Any = tokenizer.pre_tokenizer
    if family in _BYTE_LEVEL_CLASSES and adds_space is not None:
        parts: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
        for step in parts:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = adds_space
    elif family == "LlamaTokenizer" and (adds_space, legacy) != (None, None) and tokenizer.token_to_id("▁"):
        scheme = "never" if adds_space is False else "always" if legacy else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * (scheme != "never"))


def _vocab_and_merges(file: Path, options: Settings, family: str) -> tuple[Tokenizer, dict[str, str]]:
    """These files don't say how text is split into words. The tokenizer's class does."""
    import transformers

    if family not in _BYTE_LEVEL_CLASSES:
        raise CheckpointError(
            f"{file} and {MERGES_FILE} can be read only if tokenizer_class in tokenizer_config.json is "
            f"{' or '.join(_BYTE_LEVEL_CLASSES)}. Set it, or write a tokenizer.json with save_pretrained()."
        )
    with reading(merges_file := file.with_name(MERGES_FILE)):
        lines = merges_file.read_text(encoding="utf-8-sig").splitlines()
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    vocabulary = json.loads(file.read_bytes())
    if not all(isinstance(index, int) for index in vocabulary.values()):
        raise ValueError("its ids aren't all whole numbers")
    if not merges:
        raise CheckpointError(f"{merges_file} is empty. Copy or download the checkpoint again, whole.")
    # The class would number its special tokens at once, ahead of those whose ids the other files give.
    unnamed = dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"))
    theirs = getattr(transformers, family)(
        vocabulary, merges, add_prefix_space=bool(options.get("add_prefix_space")), **unnamed
    )
    tokenizer, end = theirs.backend_tokenizer, "<|endoftext|>"
    if end not in vocabulary:
        return tokenizer, {}
    tokenizer.add_special_tokens([end])
    return tokenizer, dict.fromkeys(_BYTE_LEVEL_CLASSES[family], end)


def _tiktoken(data: bytes) -> tuple[Tokenizer, dict[str, str]]:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = map(bytes.split, data.strip().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter = TikTokenConverter(extra_special_tokens=[f"<|{name}|>" for name in _LLAMA3_SPECIAL])
    # tiktoken's own loader caches by path, and would return the old contents of a replaced file.
    converter.load_tiktoken_bpe = lambda _: ranks
    return converter.converted(), {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}


def _sentencepiece(data: bytes, options: Settings) -> tuple[Tokenizer, dict[str, str]]:
    from transformers.convert_slow_tokenizer import SpmConverter

    # sentencepiece's own copy of this schema needs a newer protobuf than qai-hub allows.
    from transformers.utils import sentencepiece_model_pb2_new

    model = sentencepiece_model_pb2_new.ModelProto.FromString(data)
    spec, pieces = model.trainer_spec, model.pieces
    if not pieces or spec.model_type not in (spec.BPE, spec.UNIGRAM):
        raise ValueError(
            "it isn't a tokenizer.json, a SentencePiece BPE or unigram model, or a tiktoken file"
        )
    scored = [(piece.piece, piece.score) for piece in pieces]
    vocabulary = {text: i for i, (text, _) in enumerate(scored)} if spec.model_type == spec.BPE else scored
    legacy = options.get("legacy") is not False
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(model, vocabulary, legacy=legacy)
    controls = [piece.piece for piece in pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(text, normalized=False, special=True) for text in controls])
    ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
    return tokenizer, {name: pieces[i].piece for name, i in ids.items() if i >= 0}
