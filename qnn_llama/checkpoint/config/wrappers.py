"""Multimodal checkpoints, which wrap a text model together with encoders for images or audio."""

from qnn_llama.checkpoint.config.settings import Settings

# The model_type of each one's text model, where its text_config doesn't say. Given only text, each of these
# computes just what that model does. PaliGemma doesn't: its prompt attends both ways.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "lfm2_vl": "lfm2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_vl": "qwen3_vl_text",
    "smolvlm": "llama",
}
ENCODERS = (
    *("vision_tower.", "vision_model.", "visual.", "embed_vision.", "image_newline"),
    *("multi_modal_projector.", "connector.", "audio_tower.", "embed_audio."),
)


def is_wrapper(settings: Settings) -> bool:
    return str(settings.get("model_type")) in WRAPPERS and isinstance(settings.get("text_config"), dict)


def text_settings(settings: Settings) -> Settings:
    """The settings of the text model, as a config.json of its own would have them."""
    if not is_wrapper(settings):
        return settings
    from transformers import CONFIG_MAPPING

    text = dict(settings["text_config"])
    text.setdefault("model_type", WRAPPERS[settings["model_type"]])
    tied_by_default = getattr(CONFIG_MAPPING[settings["model_type"]], "tie_word_embeddings", False)
    if settings.get("tie_word_embeddings", tied_by_default):
        text["tie_word_embeddings"] = True
    return text | {key: settings[key] for key in settings.keys() & {"quantization_config", "quantization"}}


def belongs_to_encoder(settings: Settings, tensor: str) -> bool:
    """Whether the tensor of that name isn't the text model's."""
    return is_wrapper(settings) and tensor.startswith(ENCODERS)
