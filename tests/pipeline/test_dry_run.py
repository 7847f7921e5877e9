"""export --dry-run, and the shards that it and export choose."""

import json
import shutil
from dataclasses import asdict

import psutil
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.evaluation.report.summary import summarize
from qnn_llama.htp import twin
from qnn_llama.pipeline import sizing
from support.vision import save_seeing_model

KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "head_dim",
    "vocab_size",
)
PUBLISHED = {
    "llama-3.2-1b": ("llama", 16, 2048, 8192, 32, 64, 128256),
    "llama-3.2-3b": ("llama", 28, 3072, 8192, 24, 128, 128256),
    "qwen3-4b": ("qwen3", 36, 2560, 9728, 32, 128, 151936),
}
FOUR_BITS = {"soc": "SM8650", "ptq": "16a4w_block", "context": 4096, "dry_run": True}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Makes a folder with nothing but a config.json, on a host of 16 GB."""

    def folder(name):
        kind, *sizes = PUBLISHED[name]
        settings = {"model_type": kind, "num_key_value_heads": 8, "max_position_embeddings": 32768}
        (tmp_path / "config.json").write_text(json.dumps(settings | dict(zip(KEYS, sizes, strict=True))))
        return tmp_path

    monkeypatch.setattr(sizing, "total_memory", lambda: 16e9)
    return folder


def assert_near(forecast, bundle):
    facts, forecast = summarize(Bundle(bundle)), asdict(forecast)
    assert (forecast["shards"], forecast["graph_count"]) == (facts["shards"], facts["graph_count"])
    for name, tolerance in (
        ("download_bytes", 0.15),
        ("device_memory_bytes", 0.15),
        ("npu_memory_bytes", 0.06),
    ):
        assert forecast[name] == pytest.approx(facts[name], rel=tolerance), name
    ours, theirs = ({g["name"]: g["estimated_seconds"] for g in each["graphs"]} for each in (forecast, facts))
    assert ours == pytest.approx(theirs, rel=0.2)


@pytest.mark.parametrize(("name", "most"), [("llama-3.2-1b", 2), ("llama-3.2-3b", 4), ("qwen3-4b", 5)])
def test_large_models_get_few_shards_and_fit_the_npu(published, name, most):
    forecast = qnn_llama.export(published(name), **FOUR_BITS)
    assert forecast.shards <= most
    assert forecast.npu_memory_bytes < 3.5e9
    assert forecast.host_memory_bytes <= 13e9
    assert not any("Warning" in note or "This host" in note for note in forecast.notes)


def test_only_a_small_hosts_total_memory_costs_shards_and_that_is_said(published, monkeypatch):
    folder, memory = published("llama-3.2-1b"), psutil.virtual_memory()
    usual = qnn_llama.export(folder, **FOUR_BITS).shards
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=1.4e9))
    monkeypatch.setattr(sizing, "total_memory", lambda: 256e9)
    assert qnn_llama.export(folder, **FOUR_BITS).shards == usual
    monkeypatch.setattr(sizing, "total_memory", lambda: 8e9)
    small = qnn_llama.export(folder, **FOUR_BITS)
    assert small.shards > usual
    assert f"gets {small.shards} shards. One with 16 GB would make {usual}" in " ".join(small.notes)


@pytest.mark.parametrize("options", [{"cache_bits": 16}, {"ptq": "16a16w"}, {"adapter_rank": 8}])
def test_what_the_emulator_gets_wrong_on_v85_is_refused(checkpoint, options):
    with pytest.raises(qnn_llama.UsageError, match=r"SM8950.*v85 as QAIRT 2\.51 compiles"):
        qnn_llama.export(checkpoint, soc="SM8650,SM8950", dry_run=True, **options)


def test_a_binary_fits_google_play_and_too_large_a_model_gets_a_warning(published, monkeypatch):
    monkeypatch.setattr("qnn_llama.pipeline.forecast.compiler_bytes", lambda *_, shared: 1)
    forecast = qnn_llama.export(published("llama-3.2-3b"), soc="SM8650", dry_run=True)
    assert forecast.shards == 3  # two would each have 1.41 GB of weights alone
    assert [graph.width for graph in forecast.graphs] == [1, 16, 128]
    assert "error 1002" in forecast.notes[-1]


def test_the_figures_are_the_exports_with_no_weights_at_hand(
    checkpoint, bundle, tmp_path, capsys, monkeypatch
):
    folder = shutil.copytree(checkpoint, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.chdir(tmp_path)
    forecast = qnn_llama.export(folder, soc="SM8650", context=(64, 256), prefill=32, dry_run=True)
    assert_near(forecast, bundle)
    assert_near(qnn_llama.export(bundle, soc="SM8650", dry_run=True), bundle)

    def printed(*options):
        with pytest.raises(SystemExit, match="0"):
            main(
                ["export", "model", "--soc=SM8650", "--context=64,256", "--prefill=32", "--dry-run", *options]
            )
        return capsys.readouterr().out

    assert json.loads(printed("--json"))["npu_memory_bytes"] == forecast.npu_memory_bytes
    assert all(text in printed() for text in ("by QNN's count, for 9 graphs", "Context 256:"))
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_image_encoder_an_adapter_and_a_draft_model_count(published, checkpoint, tmp_path):
    save_seeing_model(tmp_path / "seeing", "smolvlm")
    seeing, blind = (
        qnn_llama.export(tmp_path / "seeing", soc="SM8650", image_size=size, dry_run=True)
        for size in (None, 0)
    )
    assert (seeing.graph_count, bool(seeing.tile_estimated_seconds)) == (blind.graph_count + 1, True)

    folder, lora = published("llama-3.2-1b"), tmp_path / "lora"
    lora.mkdir()
    settings = {"peft_type": "LORA", "r": 16, "base_model_name_or_path": str(folder)}
    (lora / "adapter_config.json").write_text(json.dumps(settings))
    plain = qnn_llama.export(folder, **FOUR_BITS)
    assert qnn_llama.export(lora, **FOUR_BITS).download_bytes == plain.download_bytes
    adapted = qnn_llama.export(folder, adapter={"mine": lora}, **FOUR_BITS)
    lora_weights = 11_272_192  # as PEFT counts them for all of this model's matrices
    assert adapted.download_bytes - plain.download_bytes == pytest.approx(2 * lora_weights, rel=0.02)
    assert qnn_llama.export(folder, draft=checkpoint, **FOUR_BITS).graph_count == plain.graph_count + 5


def test_a_model_just_beyond_the_npu_decodes_on_its_wider_graphs(bundle, tmp_path, monkeypatch):
    options = {"soc": "SM8650", "context": 64, "output": tmp_path / "b"}
    counted = qnn_llama.export(bundle, dry_run=True, **options).npu_memory_bytes
    monkeypatch.setattr(sizing, "NPU_PROCESS_BYTES", counted - 1)
    forecast, path = qnn_llama.export(bundle, dry_run=True, **options), qnn_llama.export(bundle, **options)
    assert "single tokens run on the graphs of width 16" in forecast.notes[0]
    assert [shape.width for shape in Bundle(path).plan.shapes] == [16, 32]
    assert_near(forecast, path)

    def reply(folder):
        with qnn_llama.load(folder, "htp") as model:
            return (
                model.session().complete([1, 2, 3], max_new_tokens=3, temperature=0, speculate=False).tokens
            )

    expected = reply(bundle)
    monkeypatch.setattr(twin, "_WHOLE_STAGE_BYTES", 0)  # as for any model of that size
    assert reply(path) == expected
    assert {len(binary.graphs) for binary in twin.emulator_twin(Bundle(path)).binaries} == {1}
