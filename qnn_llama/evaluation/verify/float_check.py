"""Does our static float graph compute what transformers does with the checkpoint?"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from qnn_llama.checkpoint import Checkpoint
from qnn_llama.checkpoint.config.wrappers import is_wrapper
from qnn_llama.evaluation.quality.streaming import float_head, float_layers, relative_error
from qnn_llama.evaluation.verify.findings import Check
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.quantizers.transforms.transformed import TransformedModel

TOLERANCE = 1e-3


def load_reference(checkpoint: Checkpoint) -> Any:
    """The model as transformers runs it, or else a text that says why it can't."""
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.utils import logging

    path = Path(checkpoint.name)
    is_plain = (path / "config.json").is_file() and not (path / "adapter_config.json").exists()
    if checkpoint.from_mlx or (path.exists() and (checkpoint.params_file or not is_plain)):
        return "transformers doesn't read this checkpoint's format"
    if checkpoint.quantization_method not in (None, "gemma"):
        return "transformers would quantize this checkpoint's activations, or needs a GPU for it"
    needed = 6 * sum(map(math.prod, checkpoint.config.weight_shapes().values()))
    if needed > psutil.virtual_memory().available:
        return f"transformers would need {needed / 1e9:.0f} GB to load the checkpoint"
    logging.disable_progress_bar()
    try:
        settings = AutoConfig.from_pretrained(checkpoint.name, trust_remote_code=False).to_dict()
        loader: Any = AutoModelForImageTextToText if is_wrapper(settings) else AutoModelForCausalLM
        loader = AutoModel if checkpoint.config.pooling else loader
        reference = loader.from_pretrained(
            checkpoint.name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as refusal:
        return f"transformers can't load this checkpoint: {str(refusal).splitlines()[0]}"
    for module in reference.modules() if checkpoint.config.limits else ():
        _without_rounding(module)
    return reference.eval()


def _without_rounding(module: torch.nn.Module) -> None:
    """Our graphs clip a matrix's 8-bit input and output as it does, but keep 16 bits in between."""

    def clip(side: str) -> Callable[[torch.Tensor], torch.Tensor]:
        scale = getattr(module, f"{side}_activation_scale")
        step = float(scale)
        scale.data.zero_()
        return lambda x: x.clamp(-128 * step, 127 * step) if step else x

    if hasattr(module, "input_activation_scale"):
        before, after = clip("input"), clip("output")
        module.register_forward_pre_hook(lambda _, inputs: (before(inputs[0]),))
        module.register_forward_hook(lambda _, inputs, output: after(output))


def check_float(checkpoint: Checkpoint, sample: Sample) -> Check:
    if isinstance(reference := load_reference(checkpoint), str):
        return Check("float", "skipped", reference)
    expected = reference(input_ids=torch.tensor([sample.ids]), output_hidden_states=True, use_cache=False)
    del reference
    model = TransformedModel(checkpoint, {})
    for index, (hidden,) in enumerate(float_layers(model, [sample])):
        # transformers gives the last layer's output only after the final norm; the logits cover it.
        residual = hidden[0, ..., : checkpoint.config.hidden_size]
        if index < len(checkpoint.config.layers) and not (
            (error := relative_error(expected.hidden_states[index], residual)) <= TOLERANCE
        ):
            location = f"layer {index - 1}" if index else "embedding"
            return Check("float", "failed", f"differs from transformers by {error:.1e}", location)
    error = float((float_head(model, hidden) - expected.logits[0]).abs().max() / expected.logits.abs().max())
    detail = f"differs from transformers by {error:.1e} of the largest logit"
    if error <= TOLERANCE:
        return Check("float", "passed", detail)
    return Check("float", "failed", detail, "head")
