"""KL from transformers on its own answers about some photos, for a bundle of a model that sees.

uv run scripts/bench_images.py BUNDLE PHOTO...
"""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import transformers
import typer
from transformers.image_utils import load_image

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.evaluation.quality.metrics import kl_divergence
from qnn_llama.runner.engines.sequence import CachedSequence
from qnn_llama.runner.session.model import HostModel

QUESTION, ANSWER_TOKENS = "Describe this image.", 48


def logits_along(model: HostModel, photo: Path, prompt: list[int], answer: list[int]) -> torch.Tensor:
    """[len(answer), vocab]: what the model predicts for each token of the answer."""
    parts = [{"type": "image", "image": photo}, {"type": "text", "text": QUESTION}]
    conversation = model.conversation([{"role": "user", "content": parts}])
    assert conversation.ids == prompt, "the prompt isn't the processor's"
    with closing(CachedSequence(model.engine, model.policy)) as sequence:
        sequence.set_images(conversation.images)
        return torch.from_numpy(np.concatenate([*sequence.prefill(prompt + answer[:-1], read=len(answer))]))


def main(bundle: Path, photos: list[Path], engine: str = "sim") -> None:
    source, divergences = Bundle(bundle).manifest.source, []
    sizes = {"size": {"longest_edge": source.image_size}} if source.image_size else {}
    processor = transformers.AutoProcessor.from_pretrained(source.name, backend="pil", **sizes)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(source.name, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    greedy = {"max_new_tokens": ANSWER_TOKENS, "do_sample": False}
    with qnn_llama.load(bundle, engine) as model:
        for photo in photos:
            inputs = processor(text=text, images=[load_image(str(photo))], return_tensors="pt")
            made = reference.generate(**inputs, **greedy, output_logits=True, return_dict_in_generate=True)
            prompt = inputs["input_ids"][0].tolist()
            answer = made.sequences[0, len(prompt) :].tolist()
            kl = kl_divergence(torch.cat(made.logits), logits_along(model, photo, prompt, answer))
            divergences.append(kl)
            print(f"{photo.name}: KL {kl.mean():.4f} on {processor.decode(answer)!r}", flush=True)
    print(f"KL {torch.cat(divergences).mean():.4f} over {sum(map(len, divergences))} tokens")


if __name__ == "__main__":
    typer.run(main)
