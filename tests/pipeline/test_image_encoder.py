"""The image encoder on each engine, against transformers."""

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.evaluation.quality.reference import source_checkpoint
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.runner.images.tiles import cut_tiles, patch_rows
from support.checkpoints import edit_json
from support.vision import asking, photo, reference_embeddings, reference_inputs, save_seeing_model

IMAGE = photo(70, 45)


def embeddings(model):
    format = model.engine.plan.images
    return np.concatenate(
        [model.engine.encode_tile(patch_rows(t, format)) for t in cut_tiles(IMAGE, format)[1]]
    )


def error(expected, actual):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["smolvlm", "llava", "llava_siglip"])
def test_float_equals_transformers(kind, tmp_path):
    reference, processor = save_seeing_model(tmp_path, kind)
    expected = reference_embeddings(reference, reference_inputs(processor, asking("Hi"), [IMAGE]))
    with qnn_llama.load(tmp_path, "float", context=64) as model:
        np.testing.assert_allclose(embeddings(model), expected, atol=1e-4)
    assert open_checkpoint(tmp_path).notes == ()


@pytest.mark.htp
@pytest.mark.parametrize(("kind", "ptq", "shards"), [("smolvlm", "16a8w", 1), ("llava", "16a4w_block", 3)])
def test_the_emulator_and_sim_agree_with_transformers(kind, ptq, shards, tmp_path, monkeypatch):
    reference, processor = save_seeing_model(tmp_path / "model", kind)
    if shards > 1:
        monkeypatch.setattr(
            "qnn_llama.pipeline.forecast.compiler_bytes",
            lambda config, layout, stage, size, shared: (
                99e9 * (stage.kind == "encoder" and len(stage.span) > 1) + 1
            ),
        )
    path = qnn_llama.export(
        tmp_path / "model", soc="SM8650", ptq=ptq, context=64, prefill=16, output=tmp_path / "b"
    )
    bundle = Bundle(path)
    assert len(bundle.plan.encoder) == shards
    rotation = TransformedModel(
        source_checkpoint(bundle), load_settings(path / "transforms.safetensors")
    ).rotation
    expected = reference_embeddings(reference, reference_inputs(processor, asking("Hi"), [IMAGE]))
    with qnn_llama.load(path, "sim") as sim, qnn_llama.load(path, "htp") as htp:
        assert error(rotation(torch.from_numpy(expected)).numpy(), embeddings(sim)) < 0.03
        assert error(embeddings(sim), embeddings(htp)) < 0.005


def test_the_image_size_sets_the_tiles_or_leaves_the_encoder_out(tmp_path):
    save_seeing_model(tmp_path, "smolvlm")
    assert list(open_checkpoint(tmp_path, image_size=32).config.encoder.format.prompts) == ["0x0"]
    assert list(open_checkpoint(tmp_path).config.encoder.format.prompts) == ["0x0", "1x2", "2x1", "2x2"]
    assert open_checkpoint(tmp_path, image_size=0).config.encoder is None


def test_what_cannot_be_honoured_is_refused_or_said(checkpoint, tmp_path):
    save_seeing_model(tmp_path / "m", "llava")
    for model, options, message in [
        (checkpoint, {"image_size": 512}, "for a model that sees images"),
        (tmp_path / "m", {"image_size": 64}, "every image at 32 pixels"),
        (tmp_path / "m", {"soc": "SM8450"}, "--image-size 0"),
    ]:
        with pytest.raises(qnn_llama.UsageError, match=message):
            qnn_llama.export(model, **{"soc": "SM8650", "output": tmp_path / "b"} | options)
    edit_json(tmp_path / "m" / "config.json", vision_feature_layer=[-1, -2])
    assert "several layers" in open_checkpoint(tmp_path / "m").notes[0]
