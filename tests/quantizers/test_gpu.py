"""Quantizing on a GPU, against the same on the CPU."""

import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from support import embedders, tiny, vision
from support.families import FAMILIES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def on_both(checkpoint, folder, monkeypatch, **options):
    def manifest(name):
        # In folders of their own, or the second export would reuse the first one's weights.
        output = folder / name / "bundle"
        return Bundle(qnn_llama.export(checkpoint, soc="cpu", output=output, **options)).manifest

    torch.cuda.reset_peak_memory_stats()
    before, on_gpu = torch.cuda.memory_allocated(), manifest("gpu")
    assert torch.cuda.max_memory_allocated() > before
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return on_gpu, manifest("cpu")


@pytest.mark.parametrize("family", ["llama3", "qwen2", "olmo3", "lfm2", "qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    "options",
    [{}, {"ptq": "16a4w"}, {"ptq": "16a4w_block", "effort": "max"}, {"ptq": "8a8w"}, {"ptq": "fp16"}],
    ids=lambda options: options.get("ptq", "default"),
)
def test_a_gpu_quantizes_as_well_as_the_cpu(family, options, tmp_path, monkeypatch):
    checkpoint = tiny.save_checkpoint(tmp_path / "model", FAMILIES[family]())
    on_gpu, on_cpu = on_both(checkpoint, tmp_path, monkeypatch, **options)
    assert on_gpu.quality.kl == pytest.approx(on_cpu.quality.kl, rel=0.25, abs=1e-5)


def test_so_it_does_a_model_that_sees(tmp_path, monkeypatch):
    vision.save_seeing_model(tmp_path / "model", "smolvlm")
    on_gpu, on_cpu = on_both(tmp_path / "model", tmp_path, monkeypatch, ptq="16a4w_block")
    assert on_gpu.quality.kl == pytest.approx(on_cpu.quality.kl, rel=0.25)


def test_and_one_that_pools(tmp_path, monkeypatch):
    embedders.MODELS["bert"](tmp_path / "model")
    on_gpu, on_cpu = on_both(tmp_path / "model", tmp_path, monkeypatch)
    assert on_gpu.retrieval.cosine == pytest.approx(on_cpu.retrieval.cosine, abs=1e-4)
