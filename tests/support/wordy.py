"""Tiny models with a vocabulary of thousands of words."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support import tiny

VOCABULARY = 16384


def wordy_tokenizer(prefix="w"):
    """Bytes, as in tiny.byte_tokenizer, and words that only a model writes."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *tiny.SPECIAL_TOKENS]
    symbols += [f"Ġ{prefix}{number}" for number in range(VOCABULARY - len(symbols))]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tiny.SPECIAL_TOKENS)
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=tiny.CHATML, **ends)


def wordy_model(model_type="llama", **settings):
    """As in a trained head, a few directions matter most."""
    model = tiny.tiny_model(model_type, vocab_size=VOCABULARY, **settings)
    with torch.no_grad():
        model.lm_head.weight *= 8 * 0.92 ** torch.arange(model.config.hidden_size)
    return model


def model_and_draft():
    """The draft is the model's first layer, and the others change little."""
    model, draft = (
        wordy_model(num_hidden_layers=count, intermediate_size=size) for count, size in ((3, 4096), (1, 32))
    )
    with torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            layer.mlp.down_proj.weight *= 0.02
            layer.self_attn.o_proj.weight *= 0.02 if number else 1
        draft.load_state_dict({k: v for k, v in model.state_dict().items() if "mlp" not in k}, strict=False)
        draft.model.layers[0].mlp.down_proj.weight *= 0.02
    return model, draft


def save_wordy(folder, model, prefix="w"):
    model.save_pretrained(folder)
    wordy_tokenizer(prefix).save_pretrained(folder)
    return folder
