"""Tiny embedding models and rerankers, saved by sentence-transformers so that it can serve as the reference."""

import string
from unittest.mock import patch

import torch
import transformers
from tokenizers import processors

import qnn_llama
from support import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
LETTERS = string.ascii_lowercase + string.digits + ".,:"
TEXTS = ["The cat sat.", "", "  Két  NAÏVE 😀 words\n", "a [SEP] b </s>", "a very long text, " * 30, "x"]
QUERY = "where did the cat sit?"
MAX_TOKENS = 48


def _wordpiece():
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "the",
        "cat",
        *LETTERS,
        *(f"##{c}" for c in LETTERS),
    ]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _unigram():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁the", "▁cat", "▁", *LETTERS, "<mask>"]
    return transformers.XLMRobertaTokenizer(
        vocab=[(token, -1.0 - index / 10) for index, token in enumerate(tokens)]
    )


def _bytes(template):
    tokenizer = tiny.byte_tokenizer(None)
    marks = [("<|endoftext|>", 256), ("<|im_start|>", 257)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    tokenizer.pad_token = "<|endoftext|>"
    return tokenizer


def _save_transformer(folder, family, loader, **settings):
    if family in ("bert", "xlm-roberta"):
        tokenizer = _wordpiece() if family == "bert" else _unigram()
        sizes = SIZES | {
            "vocab_size": 96,
            "max_position_embeddings": 66,
            "type_vocab_size": 1 + (family == "bert"),
        }
    else:
        tokenizer, sizes = _bytes("<|im_start|> " * (family != "qwen3") + "$A <|endoftext|>"), tiny.SIZES
    model = tiny.randomized(loader.from_config(transformers.AutoConfig.for_model(family, **sizes | settings)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    tokenizer.model_max_length = MAX_TOKENS
    tokenizer.save_pretrained(folder)


def _embedder(family, mode, dense=(), normalize=False, include_prompt=True, options=None, **settings):
    def save(folder):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer import modules

        _save_transformer(folder, family, transformers.AutoModel, **settings)
        torch.manual_seed(0)
        parts = [
            modules.Transformer(str(folder), do_lower_case=family == "xlm-roberta"),
            modules.Pooling(64, mode, include_prompt=include_prompt),
            *(modules.Dense(*each) for each in dense),
            *[modules.Normalize()] * normalize,
        ]
        SentenceTransformer(modules=parts, device="cpu", **options or {}).save(
            str(folder), create_model_card=False
        )
        return SentenceTransformer(str(folder), device="cpu")

    return save


def _ranker(family, **settings):
    def save(folder):
        from sentence_transformers import CrossEncoder

        _save_transformer(
            folder, family, transformers.AutoModelForSequenceClassification, num_labels=1, **settings
        )
        return CrossEncoder(str(folder), device="cpu")

    return save


PROMPTS = {"prompts": {"query": "Find: ", "document": "a note "}}
# Each saves a model into a folder, and returns the reference.
MODELS = {
    "bert": _embedder("bert", "mean", normalize=True),
    "xlm-roberta": _embedder("xlm-roberta", "cls", [(64, 40)], options=PROMPTS | {"truncate_dim": 24}),
    "qwen3": _embedder("qwen3", "lasttoken", normalize=True, options=PROMPTS),
    "gemma3": _embedder(
        "gemma3_text",
        "mean",
        [(64, 80, False, torch.nn.Identity()), (80, 32, False, torch.nn.Identity())],
        normalize=True,
        include_prompt=False,
        options=PROMPTS | {"default_prompt_name": "document"},
        use_bidirectional_attention=True,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"],
        query_pre_attn_scalar=16,
    ),
    "bert ranker": _ranker("bert", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"),
    "xlm-roberta ranker": _ranker("xlm-roberta"),
}


def quick_export(source, **options):
    """A tiny model's texts are short, so the usual count of tokens would be hundreds of them."""
    with patch("qnn_llama.quantizers.recipes.methods._POOLED_TOKENS", 2048):
        return qnn_llama.export(source, **options)


def expected(reference, texts=TEXTS, query=QUERY, **options):
    """[texts, dimensions]"""
    if hasattr(reference, "rank"):
        return reference.predict([(query, text) for text in texts], **options)[:, None]
    return reference.encode(texts, **options)


def encoded(model, texts=TEXTS, query=QUERY, **options):
    return model.encode(texts, query=query if model.plan.pooling.reranks else None, **options)
