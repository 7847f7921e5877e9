"""The settings of BERT and of the encoders that differ from it only in where positions start."""

from qnn_llama.checkpoint.config.settings import Settings, positive
from qnn_llama.model.config import Layer, ModelConfig

# Whether positions are counted from after the padding token's id.
BERTS = {"bert": False, "roberta": True, "xlm-roberta": True, "camembert": True}


def first_position(settings: Settings) -> int:
    return int(settings.get("pad_token_id", 1) + 1) if BERTS[settings["model_type"]] else 0


def bert_config(given: Settings) -> ModelConfig:
    """The embedding has the tokens' rows, then the positions', and then the token types'."""
    from transformers import CONFIG_MAPPING

    settings = CONFIG_MAPPING[given["model_type"]]().to_dict() | given
    if settings.get("position_embedding_type") not in (None, "absolute"):
        raise NotImplementedError(f"the position_embedding_type {settings['position_embedding_type']}")
    if settings.get("is_decoder") or settings.get("add_cross_attention"):
        raise NotImplementedError("is_decoder or add_cross_attention")
    hidden, heads = positive(settings, "hidden_size"), positive(settings, "num_attention_heads")
    if hidden % heads:
        raise ValueError("hidden_size must be a multiple of num_attention_heads")
    positions = positive(settings, "max_position_embeddings") - first_position(settings)
    return ModelConfig(
        family=settings["model_type"],
        vocab_size=positive(settings, "vocab_size") + positions + positive(settings, "type_vocab_size"),
        hidden_size=hidden,
        intermediate_size=positive(settings, "intermediate_size"),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=positions,
        norm_eps=positive(settings, "layer_norm_eps"),
        ropes=(),
        layers=(Layer(None),) * positive(settings, "num_hidden_layers"),
        biased=("q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"),
        gated_mlp=False,
        post_norms=True,
        both_ways=True,
    )
