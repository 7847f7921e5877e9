"""Tokenizers as transformers runs them, and as we do."""

import tokenizers
import transformers

from qnn_llama.text.spec import TokenizerSpec
from qnn_llama.text.tokenizer import Tokenizer

INST = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)


def sentencepiece_style(prepend_scheme):
    """Like Llama 2's: it adds BOS, falls back to bytes, and has merges that spell its own BOS."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<s>", "▁a", "<s"]
    merges = [("▁", "a"), ("<", "s"), ("<s", ">")]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=INST
    )


def ours(theirs):
    names = {name: text for name in ("bos_token", "eos_token") if (text := getattr(theirs, name))}
    json = theirs.backend_tokenizer.to_str()
    return Tokenizer(
        TokenizerSpec(
            json, chat_template=theirs.chat_template, special_tokens=names, stop_ids=(theirs.eos_token_id,)
        )
    )
