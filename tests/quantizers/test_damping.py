"""A first token whose activations dwarf the others', as in Granite 4 and many other trained models."""

import pytest
import torch
from tokenizers.processors import TemplateProcessing

import qnn_llama
from qnn_llama.bundle import TRANSFORMS_FILE, Bundle
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.evaluation.quality.streaming import Simulation, measure
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.encodings import choose_encodings
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.targets.genie.packing import Pack, PackOptions
from qnn_llama.targets.genie.runtime import generate_tokens
from support import tiny
from support.logits import kl, some_ids

pytestmark = pytest.mark.htp
BOS = 256
IDS = [BOS, *some_ids(40)]


@pytest.fixture(scope="module")
def spiking(tmp_path_factory):
    """Only BOS has the stream's channel 0, and one neuron of the first MLP fires on it."""
    model, folder, tokenizer = tiny.tiny_model(), tmp_path_factory.mktemp("spiking"), tiny.byte_tokenizer()
    first = model.model.layers[0]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = first.self_attn.o_proj.weight[0] = 0
        model.model.embed_tokens.weight[BOS, 0] = 8
        first.mlp.gate_proj.weight[0] = first.mlp.up_proj.weight[0] = 60 * torch.eye(64)[0]
        model.lm_head.weight[94:] = 0  # so that it writes ASCII, which Genie can spell
    model.save_pretrained(folder / "model")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", None, [("<|endoftext|>", BOS)]
    )
    tokenizer.save_pretrained(folder / "model")
    sizes = {"context": 64, "prefill": 16, "shards": 2}
    return model, Bundle(qnn_llama.export(folder / "model", soc="SM8650", output=folder / "bundle", **sizes))


def test_damping_gives_the_other_tokens_their_bits_back(spiking, bundle):
    reference, damped = spiking
    assert (damped.layout.damped_from, Bundle(bundle).layout.damped_from) == (0, None)
    exact = TransformedModel(
        open_checkpoint(damped.manifest.source.name), load_settings(damped.file(TRANSFORMS_FILE))
    )
    plain = choose_encodings(damped.config, damped.ranges, damped.manifest.quantization.activations)
    with_it, without = (
        measure(
            exact, Simulation(damped.config, damped.weights, encodings), [Sample(tuple(IDS))], lambda: None
        )[0].kl
        for encodings in (damped.encodings, plain)
    )
    assert with_it < without / 10
    for engine in ("sim", "htp"):
        with qnn_llama.load(damped.path, engine) as model:
            assert kl(tiny.reference_logits(reference, IDS), model.logits(IDS)) < without / 10


def test_genie_finds_the_first_token_without_our_table(spiking, tmp_path):
    Pack(spiking[1], PackOptions(emulator=True)).write(tmp_path, Progress())
    with qnn_llama.load(spiking[1].path, "htp") as model:
        expected = model.session().complete(IDS, max_new_tokens=10, temperature=0).tokens
    assert generate_tokens(tmp_path, IDS, 10) == expected
