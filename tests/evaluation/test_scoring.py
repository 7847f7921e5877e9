from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.data.documents import DataFile
from qnn_llama.evaluation.quality.reference import source_checkpoint
from qnn_llama.evaluation.quality.scoring import evaluation_samples
from qnn_llama.pipeline.origins import open_origin
from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest
from support import tiny, tokenizers
from support.checkpoints import edit_json
from support.logits import kl, log_softmax

TEXT = "The tide came in at dusk, and the boats turned slowly on their moorings. " * 3


@pytest.mark.parametrize("engine", ["sim", pytest.param("htp", marks=pytest.mark.htp)])
def test_the_figures_equal_those_worked_out_from_transformers(bundle, reference, tmp_path, engine):
    (tmp_path / "text.txt").write_text(TEXT)
    quality = qnn_llama.evaluate(bundle, engine, text=tmp_path / "text.txt", windows=2, window=70)
    windows = np.reshape(tiny.byte_tokenizer().encode(TEXT)[:140], (2, 70))
    exact = np.stack([tiny.reference_logits(reference, ids) for ids in windows])
    with qnn_llama.load(bundle, engine) as model:
        ours = np.stack([model.logits(ids) for ids in windows])

    def perplexity(logits):
        return np.exp(-np.take_along_axis(log_softmax(logits[:, :-1]), windows[:, 1:, None], 2).mean())

    assert quality.tokens == 140
    assert quality.kl == pytest.approx(kl(exact, ours), rel=0.01)
    assert quality.top1 == pytest.approx((exact.argmax(2) == ours.argmax(2)).mean())
    assert quality.perplexity == pytest.approx(perplexity(ours), rel=1e-5)
    assert quality.float_perplexity == pytest.approx(perplexity(exact), rel=1e-5)


def test_float_scores_as_itself(bundle):
    quality = qnn_llama.evaluate(bundle, "float", windows=1)
    assert abs(quality.kl) < 1e-6 and quality.top1 == 1


def test_text_too_short_to_score_is_refused(bundle, tmp_path):
    (tmp_path / "text.txt").write_text("a")
    with pytest.raises(qnn_llama.UsageError, match="too short"):
        qnn_llama.evaluate(bundle, text=tmp_path / "text.txt")


@pytest.mark.parametrize("own_text", [False, True])
def test_every_window_starts_with_bos(bundle, tmp_path, own_text):
    opened = Bundle(bundle)
    opened.tokenizer = tokenizers.ours(tokenizers.sentencepiece_style("first")).spec
    (tmp_path / "text.txt").write_text(TEXT)
    samples = evaluation_samples(opened, DataFile(tmp_path / "text.txt") if own_text else None, 5, 32)
    assert [(s.ids[0], s.ids.count(1), len(s.ids)) for s in samples] == [(1, 1, 32)] * 5


@pytest.mark.parametrize("scaling", [1.0, 2.0], ids=["added", "changed"])
def test_a_checkpoint_whose_multipliers_were_edited_is_no_reference(tmp_path, scaling):
    tiny.save_checkpoint(tmp_path, tiny.tiny_model("granite", logits_scaling=scaling))
    head_size = open_checkpoint(tmp_path).config.head_dim
    neutral = {"attention_multiplier": head_size**-0.5, "embedding_multiplier": 1, "residual_multiplier": 1}
    edit_json(tmp_path / "config.json", **neutral)
    origin = open_origin(ExportRequest(model=str(tmp_path), chips=(), quantization=QuantizationRequest()))
    exported = SimpleNamespace(
        manifest=SimpleNamespace(source=origin.source), config=origin.config, path=tmp_path
    )
    assert bool(origin.source.multipliers) == (scaling != 1)
    assert source_checkpoint(exported).fingerprint == origin.source.fingerprint
    edit_json(tmp_path / "config.json", logits_scaling=4.0)
    with pytest.raises(qnn_llama.CheckpointError, match="exported from"):
        source_checkpoint(exported)
    exported.manifest.source = replace(origin.source, multipliers=None)  # as format 1 is read
    assert source_checkpoint(exported).multipliers
