"""From the settings of a multimodal checkpoint and of its processor to the image encoder's config."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from qnn_llama.checkpoint.config.settings import Settings, read_settings
from qnn_llama.errors import CheckpointError, UsageError
from qnn_llama.model.images import EncoderConfig, ImageFormat
from qnn_llama.text.spec import TokenizerSpec

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MAX_EDGE = 4096  # transformers' own limit
_TILED = ("idefics3", "smolvlm")
_ACTIVATIONS: dict[str, Any] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_RESAMPLING: dict[int, Any] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


class NoEncoder(Exception):
    """The checkpoint's image part isn't one that we run. The text says why."""


@dataclass(frozen=True)
class Normalization:
    """The encoder was trained on (byte * factor - mean) / deviation, by colour."""

    factor: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


def read_encoder(
    settings: Settings,
    folders: tuple[Path, ...],
    spec: TokenizerSpec | None,
    output_size: int,
    edge: int | None,
) -> tuple[EncoderConfig, Normalization]:
    """`edge` replaces the processor's size for the longer side of an image that is cut into tiles."""
    from transformers import CONFIG_MAPPING

    kind = settings["model_type"]
    if kind not in (*_TILED, "llava"):
        raise NoEncoder(f"qnn-llama doesn't run {kind}'s encoders for images or audio")
    if spec is None or not spec.chat_template:
        raise NoEncoder("it has no tokenizer with a chat template, which says where an image goes")
    whole = CONFIG_MAPPING[kind](**{key: value for key, value in settings.items() if key != "text_config"})
    vision, tiled = whole.vision_config, kind in _TILED
    clip = vision.model_type == "clip_vision_model"
    if not (tiled or clip or vision.model_type == "siglip_vision_model") or vision.num_channels != 3:
        raise NoEncoder(f"qnn-llama doesn't run image encoders of the type {vision.model_type}")
    read_layer = -1 if tiled else whole.vision_feature_layer
    if not isinstance(read_layer, int):
        raise NoEncoder(
            "its connector reads several layers of the image encoder, which qnn-llama doesn't run"
        )
    if {vision.hidden_act, "gelu" if tiled else whole.projector_hidden_act} - _ACTIVATIONS.keys():
        raise NoEncoder(f"its image encoder has an activation other than {', '.join(_ACTIVATIONS)}")
    processor, merge = _processor_settings(folders, kind), whole.scale_factor if tiled else 1
    dropped = int(not tiled and whole.vision_feature_select_strategy == "default")
    tokens = ((vision.image_size // vision.patch_size) ** 2 + clip - dropped) // merge**2
    fit, edge, padding = _fit(processor, vision.image_size, edge)
    token = whole.image_token_id
    most = math.ceil(edge / vision.image_size) if fit == "tiles" else 0
    format = ImageFormat(
        side=vision.image_size,
        patch=vision.patch_size,
        blank_rows=int(clip),
        resample=_RESAMPLING[int(processor.resample)],
        fit=fit,
        edge=edge,
        padding=padding,
        tile_tokens=tokens,
        token=token,
        prompts=_tile_prompts(spec.tokenizer_json, token, most) if tiled else {"0x0": (token,)},
    )
    config = EncoderConfig(
        format=format,
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        num_heads=vision.num_attention_heads,
        num_layers=read_layer % (vision.num_hidden_layers + 1),
        norm_eps=vision.layer_norm_eps,
        activation=_ACTIVATIONS[vision.hidden_act],
        first_norm=clip,
        last_norm=tiled,
        dropped_rows=dropped,
        merge=merge,
        connector_activation=None if tiled else _ACTIVATIONS[whole.projector_hidden_act],
        output_size=output_size,
    )
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    factor = processor.rescale_factor if processor.do_rescale else 1
    return config, Normalization(factor, _by_colour(mean), _by_colour(deviation))


def _processor_settings(folders: tuple[Path, ...], kind: str) -> Any:
    """transformers' own image processor, for its defaults. Only its attributes are read."""
    import transformers

    files = (folder / name for folder in folders for name in PROCESSOR_FILES[::-1])
    found = [read_settings(file) for file in files if file.exists()]
    nested = (each.get("image_processor", each) for each in found)
    settings = next((each for each in nested if "image_processor_type" in each), None)
    if settings is None:
        raise NoEncoder(f"it has no {PROCESSOR_FILES[0]}, which says how to prepare an image")
    name = str(settings["image_processor_type"]).partition("ImageProcessor")[0]
    if name not in (("Idefics3", "SmolVLM") if kind in _TILED else ("CLIP", "Siglip", "Llava")):
        raise NoEncoder(f"qnn-llama doesn't prepare images as {settings['image_processor_type']} does")
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_dict(dict(settings))
    processor.pads_to_square = name == "Llava" and processor.do_pad
    if not processor.do_resize or int(processor.resample) not in _RESAMPLING:
        raise NoEncoder("its image processor has do_resize off, or a resample other than 1, 2 or 3")
    return processor


def _fit(processor: Any, side: int, edge: int | None) -> tuple[Any, int, Any]:
    size = processor.size
    if tile := getattr(processor, "max_image_size", None):
        if edge is not None and not side <= edge <= _MAX_EDGE:
            raise UsageError(f"--image-size can't be {edge}. Use {side} to {_MAX_EDGE}, or 0 for text only.")
        if tile["longest_edge"] == side and size.longest_edge:
            fit = "tiles" if processor.do_image_splitting else "stretch"
            return fit, edge or min(size.longest_edge, _MAX_EDGE), None
    elif edge not in (None, side):
        raise UsageError(
            f"This model sees every image at {side} pixels. Leave --image-size out, or give 0 for text only."
        )
    padding = None
    if processor.pads_to_square:
        padding = tuple(int(255 * mean) for mean in _by_colour(processor.image_mean))
    crop = (processor.crop_size.height, processor.crop_size.width) if processor.do_center_crop else None
    if (size.height, size.width) == (side, side) and crop in (None, (side, side)):
        return "stretch", 0, padding
    if (size.shortest_edge or 0) >= side and not size.longest_edge and crop == (side, side):
        return "crop", size.shortest_edge, padding
    raise NoEncoder(f"its image processor doesn't make the squares of {side} pixels that its encoder takes")


def _tile_prompts(tokenizer_json: str, token: int, most: int) -> dict[str, tuple[int, ...]]:
    """Idefics3's text around the tiles. It starts and ends with special tokens, so its ids are the same anywhere."""
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    mark, fence = tokenizer.id_to_token(token), "<fake_token_around_image>"
    if mark is None or tokenizer.token_to_id(fence) is None:
        raise CheckpointError(
            f"The tokenizer lacks the image token {token} or {fence}. Give the model's own."
        )
    texts = {"0x0": f"{fence}<global-img>{mark}{fence}"}
    for rows, columns in {grid for n in range(1, most + 1) for grid in ((n, most), (most, n))} - {(1, 1)}:
        cells = [[f"{fence}<row_{r + 1}_col_{c + 1}>{mark}" for c in range(columns)] for r in range(rows)]
        texts[f"{rows}x{columns}"] = "\n".join([*map("".join, cells), "", texts["0x0"]])
    encoded = {grid: tokenizer.encode(texts[grid], add_special_tokens=False) for grid in sorted(texts)}
    return {grid: tuple(each.ids) for grid, each in encoded.items()}


def _by_colour(value: Any) -> tuple[float, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,) * 3
