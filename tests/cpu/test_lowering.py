"""The CPU's graphs against transformers, and its products against plain arithmetic."""

import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.cpu.products import product
from qnn_llama.cpu.writer import OnnxWriter
from qnn_llama.evaluation.report.summary import summarize
from qnn_llama.model.quantized import Matrix
from support import tiny, vision
from support.checkpoints import IDS
from support.families import FAMILIES, LONG_ROPE_AFTER, WINDOW
from support.logits import kl, worst_error


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(family, cpu_family):
    reference, bundle = cpu_family(family)
    # These two random models amplify the rounding of their weights to 16 bits.
    limit = 6e-3 if family in ("qwen3.5", "gemma4") else 1e-3
    with qnn_llama.load(bundle) as model:
        assert model.engine_name == "cpu"
        assert worst_error(tiny.reference_logits(reference, IDS), model.logits(IDS)) < limit
        session, fed = model.session(), 0
        for length in (1, WINDOW, WINDOW + 1, LONG_ROPE_AFTER, LONG_ROPE_AFTER + 1, 43, 44, len(IDS)):
            expected = tiny.reference_logits(reference, IDS[:length])
            assert np.abs(session.feed(IDS[fed:length]) - expected[-1]).max() < limit * np.abs(expected).max()
            fed = length


def test_a_shared_cache_is_read_in_the_graph_that_wrote_it_and_equals_transformers(cpu_family, tmp_path):
    reference, bundle = cpu_family("gemma4")
    with qnn_llama.load(qnn_llama.export(bundle, soc="cpu", shards=1, output=tmp_path / "whole")) as model:
        assert worst_error(tiny.reference_logits(reference, IDS), model.logits(IDS)) < 6e-3


@settings(max_examples=25)
@given(
    form=st.sampled_from([(4, None), (4, 16), (4, 32), (8, None), (16, None)]),
    rows=st.integers(1, 70),
    blocks=st.integers(1, 9),
    short=st.sampled_from([0, 2, 22]),
    tokens=st.integers(1, 9),
)
def test_a_product_has_the_npus_weights(form, rows, blocks, short, tokens, tmp_path_factory):
    import onnxruntime

    (bits, block), random = form, np.random.default_rng(rows)
    columns = 32 * blocks - (0 if block else short)
    codes = random.integers(-(1 << bits - 1), 1 << bits - 1, (rows, columns)).astype(f"i{max(1, bits // 8)}")
    levels = random.integers(1, 17, (rows, columns // block), np.uint8) if block else None
    scales = random.uniform(0.5, 2, rows).astype(np.float32)
    folder = tmp_path_factory.mktemp("product")
    with (folder / "weights.bin").open("wb") as file:
        value = product(writer := OnnxWriter(file), "x", Matrix(codes, scales, bits, levels))
        model = writer.model("product", {"x": (1, "rows", columns)}, {"y": (value, (1, "rows", rows))})
    (folder / "model.onnx").write_bytes(model)
    # Whole numbers with 127 in every block, which rounding to 8 bits leaves as they are.
    x = random.integers(-127, 128, (1, tokens, columns)).astype(np.float32)
    x[..., ::16] = 127
    real = codes * scales[:, None].astype(float) * (np.repeat(levels, block, 1) if block else 1)
    (y,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"x": x})
    assert worst_error(x @ real.T, y) < 1e-4


@pytest.mark.parametrize("ptq", ["16a4w", "16a4w_block", "8a8w", "fp16"])
def test_each_scheme_is_about_as_near_to_float_as_sim(ptq, checkpoint, reference, tmp_path):
    bundle = qnn_llama.export(
        checkpoint, soc="cpu", ptq=ptq, context=64, prefill=16, output=tmp_path / "bundle"
    )
    expected = tiny.reference_logits(reference, IDS)
    on_sim, on_cpu = (kl(expected, qnn_llama.load(bundle, engine).logits(IDS)) for engine in ("sim", "cpu"))
    assert on_cpu < 1.2 * on_sim


@pytest.mark.parametrize("adapter", [None, "mine"])
def test_images_and_adapters_equal_transformers_and_peft(seeing, adapter):
    image = vision.photo(40, 30)
    with qnn_llama.load(seeing.pack) as model, model.session(adapter=adapter) as chat:
        count = chat.count_tokens("What is it?", images=[image])
        reply = chat.chat("What is it?", images=[image], max_new_tokens=1, logprobs=5)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    text = seeing.processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = seeing.processor(text=text, images=[image], return_tensors="pt")
    with torch.no_grad():
        expected = (seeing.adapted if adapter else seeing.model)(**inputs).logits[0, -1].log_softmax(0)
    assert count == reply.stats.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.logprobs[0].logprob == pytest.approx(float(expected[reply.tokens[0]]), abs=5e-3)


def test_verify_and_eval_reach_the_cpu_and_notice_its_weights_changing(cpu_bundle, copied):
    checks = qnn_llama.verify(cpu_bundle).checks
    assert [(check.stage, check.status) for check in checks[-2:]] == [("sim", "passed"), ("cpu", "passed")]
    assert 0 < qnn_llama.evaluate(cpu_bundle, "cpu", windows=1, window=128).kl < 0.002
    weights = (damaged := copied(cpu_bundle)) / "binaries/cpu/layers_0_2.bin"
    content = weights.read_bytes()
    weights.write_bytes(content[:4096] + bytes(4096) + content[8192:])
    assert qnn_llama.verify(damaged).first_failure.stage == "cpu"


def test_a_dry_run_foresees_the_sizes_and_gives_no_speed(checkpoint, cpu_bundle):
    forecast = asdict(qnn_llama.export(checkpoint, soc="cpu", context=(64, 256), prefill=32, dry_run=True))
    facts = summarize(Bundle(cpu_bundle))
    for name in ("graph_count", "npu_memory_bytes", "download_bytes", "device_memory_bytes"):
        assert forecast[name] == pytest.approx(facts[name], rel=0.15), name
    assert not forecast["graphs"] and not facts["graphs"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["show"], "cpu"),
        (["bench", "--max-new-tokens", "4", "--threads", "1"], "tokens/s"),
        (["run", "Hi", "--engine", "htp"], "--soc SM8650,cpu"),
        (["run", "Hi", "--threads", "0"], "1 to 256"),
        (["run", "Hi", "--engine", "sim", "--threads", "2"], "for the cpu engine"),
        (["pack", "--for", "genie", "-o", "genie"], "needs an NPU"),
        (["pack", "--for", "executorch", "-o", "programs"], "needs an NPU"),
        (["bench", "--aihub"], "needs an NPU"),
    ],
)
def test_each_command_takes_a_bundle_for_cpu_alone_or_says_why_not(cpu_bundle, arguments, said, capsys):
    with pytest.raises(SystemExit):
        main([arguments[0], str(cpu_bundle), *arguments[1:]])
    assert said in "".join(capsys.readouterr())


def test_a_pack_runs_without_torch_or_qualcomms_plugin(cpu_pack):
    script = (
        "import sys; sys.modules |= dict.fromkeys(['torch', 'transformers', 'onnxruntime_qnn', 'executorch']);"
        "from qnn_llama.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "run", cpu_pack, "Hi", "--max-new-tokens=5", "--json"]
    reply = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (reply["engine"], len(reply["tokens"])) == ("cpu", 5)


@pytest.mark.htp
@pytest.mark.parametrize("problem", [None, "this is Darwin on arm64"])
def test_adding_the_cpu_keeps_the_npus_binaries(bundle, copied, monkeypatch, problem):
    before = Bundle(folder := copied(bundle))
    monkeypatch.setattr("qnn_llama.pipeline.exporter.host_problem", lambda: problem)
    monkeypatch.setattr("qnn_llama.pipeline.exporter.compiling", None)
    after = Bundle(qnn_llama.export(folder, soc=f"{before.socs[0]},cpu", output=folder))
    assert (after.binaries, after.manifest.qairt_version) == (before.binaries, before.manifest.qairt_version)
    assert before.manifest.files.items() < after.manifest.files.items()
    if problem:
        with pytest.raises(qnn_llama.UsageError, match="would replace the binaries"):
            qnn_llama.export(folder, soc=before.socs[0], context=48, output=folder)
