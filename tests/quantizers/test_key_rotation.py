"""The Hadamard matrix that `--effort max` puts between RoPE and an 8-bit cache."""

import os
from dataclasses import replace

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.quantized import Range
from qnn_llama.quantizers.calibration.encodings import choose_encodings
from qnn_llama.quantizers.recipes.methods import choose_methods
from qnn_llama.quantizers.recipes.recipe import resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from support import tiny
from support.adapters import save_lora
from support.families import FAMILIES
from support.logits import kl, some_ids

IDS = some_ids(40)
# No RoPE in a layer; partial RoPE; a norm over all heads; a gate; shared keys and two sizes of head.
KINDS = ["smollm3", "phi4-mini-longrope", "olmo3", "qwen3.5", "gemma4"]
# Weights of 16 bits leave only the cache's error.
OPTIONS = {"ptq": "16a16w", "cache_bits": 8, "context": 64, "prefill": 16}


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """As in trained models, the slowest channels of queries and keys are large in every token."""
    model = tiny.tiny_model("qwen2", head_dim=48, rope_theta=1e6)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, 48)[:, -1] = 60
    return model, tiny.save_checkpoint(tmp_path_factory.mktemp("lopsided"), model)


def logits(path, engine):
    with qnn_llama.load(path, engine) as model:
        return model.logits(IDS)


def passes_verify(path, engine):
    return {check.status for check in qnn_llama.verify(path, engine=engine).checks} == {"passed"}


@pytest.mark.parametrize(
    ("scheme", "effort", "cache_bits", "rotates"),
    [
        ("16a4w_block", "max", None, True),
        ("16a4w_block", "max", 16, False),
        ("16a4w_block", "best", None, False),
        ("16a8w", "max", None, False),
        ("16a8w", "max", 8, True),
        ("8a8w", "max", None, False),
    ],
)
def test_only_an_8_bit_cache_of_finer_keys_gets_it(checkpoint, scheme, effort, cache_bits, rotates):
    config = open_checkpoint(checkpoint).config
    recipe = resolve(config, [find_scheme(scheme)])
    assert choose_methods(config, recipe, effort, cache_bits).key_rotation == rotates


@pytest.mark.parametrize("family", FAMILIES if os.environ.get("ALL_FAMILIES") else KINDS)
def test_each_family_keeps_its_logits_on_sim_and_cpu(family, tmp_path):
    model = FAMILIES[family]()
    checkpoint = tiny.save_checkpoint(tmp_path / "model", model)
    path = qnn_llama.export(checkpoint, soc="cpu", effort="max", output=tmp_path / "bundle", **OPTIONS)
    assert Bundle(path).config.rotated_keys
    for engine in ("sim", "cpu"):
        assert kl(tiny.reference_logits(model, IDS), logits(path, engine)) < 0.003


def test_it_lessens_the_caches_error(lopsided, tmp_path):
    model, checkpoint = lopsided

    def error(effort):
        path = qnn_llama.export(checkpoint, soc="cpu", effort=effort, output=tmp_path / effort, **OPTIONS)
        return kl(tiny.reference_logits(model, IDS), logits(path, "sim"))

    assert error("max") < 0.5 * error("best")


def test_a_session_moves_between_engines(checkpoint, reference, tmp_path):
    path = qnn_llama.export(checkpoint, soc="cpu", effort="max", output=tmp_path / "bundle", **OPTIONS)
    with qnn_llama.load(path, "sim") as first, qnn_llama.load(path, "cpu") as second:
        session = first.session()
        session.feed(IDS[:-1])
        session.save(tmp_path / "saved")
        session = second.session()
        session.restore(tmp_path / "saved")
        resumed = session.feed(IDS[-1:])
    assert kl(tiny.reference_logits(reference, IDS)[-1:], resumed[np.newaxis]) < 0.003


@pytest.mark.htp
def test_it_passes_verify_on_the_emulator_with_an_adapter(checkpoint, reference, tmp_path):
    options = OPTIONS | {"ptq": "16a8w", "soc": "SM8650", "adapter_rank": 4, "effort": "max"}
    path = qnn_llama.export(checkpoint, output=tmp_path / "bundle", **options)
    save_lora(tmp_path / "lora", reference, checkpoint)
    qnn_llama.adapt(path, tmp_path / "lora", name="tuned")
    assert Bundle(path).config.rotated_keys and passes_verify(path, "htp")


@pytest.mark.parametrize(
    ("rotated", "adapter_rank", "reach"), [(False, 0, 6), (False, 4, 10), (True, 0, 6.72), (True, 4, 11.2)]
)
def test_keys_are_clipped_with_room_for_rotation_and_never_for_adapters(
    cpu_bundle, rotated, adapter_rank, reach
):
    bundle = Bundle(cpu_bundle)
    unmixed = {
        name.replace(f".{kind}", f".unmixed_{kind}"): seen
        for kind in ("key", "query")
        for name, seen in bundle.ranges.items()
    }
    ranges = unmixed | bundle.ranges | {"layers.0.key": Range((-1, 1), (-10, 8), usual=6)}
    activations = bundle.manifest.quantization.activations | {"cache": "uint8"}
    encodings = choose_encodings(
        replace(bundle.config, rotated_keys=rotated), ranges, activations, adapter_rank
    )
    assert encodings["layers.0.key@cache"].bounds[1] == pytest.approx(reach)
