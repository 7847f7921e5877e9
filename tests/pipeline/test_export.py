import json
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock

import qnn_llama
from qnn_llama.bundle import ENCODINGS, ENCODINGS_FILE, Bundle
from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.manifest import file_records, read_manifest, write_manifest
from qnn_llama.pipeline.origins import open_origin
from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest
from qnn_llama.pipeline.staging import staging_folder
from qnn_llama.progress import Progress
from qnn_llama.quantizers.job import QuantizationJob
from support import tiny
from support.checkpoints import edit_json
from support.families import FAMILIES
from support.logits import kl, some_ids

pytestmark = pytest.mark.htp
SMALL = {"soc": "SM8650", "context": 32, "prefill": 8}


class Recorder(Progress):
    """Keeps what an export says, and can interrupt it after some steps of a stage."""

    def __init__(self, stop_in=None, after=1):
        self.notes, self.stages = [], []
        self._stop_in, self._left = stop_in, after

    def stage(self, title, steps):
        self.stages.append(title)

        def advance():
            if title == self._stop_in:
                self._left -= 1
                if not self._left:
                    raise KeyboardInterrupt

        return advance

    def note(self, text):
        self.notes.append(text)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def earlier(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "out")


@pytest.fixture
def no_quantizing(monkeypatch):
    monkeypatch.setattr(QuantizationJob, "run", lambda *_: pytest.fail("it quantized"))


def test_a_moved_bundle_runs_without_its_checkpoint(reference, tmp_path):
    source = tiny.save_checkpoint(tmp_path / "model", reference)
    moved = qnn_llama.export(source, output=tmp_path / "out", **SMALL).rename(tmp_path / "else where")
    shutil.rmtree(source)
    for engine in ("sim", "htp"):
        with qnn_llama.load(moved, engine) as model:
            assert kl(tiny.reference_logits(reference, some_ids(20)), model.logits(some_ids(20))) < 0.002
    with pytest.raises(qnn_llama.CheckpointError, match="--checkpoint"):
        qnn_llama.evaluate(moved)


def test_the_binaries_have_explicit_cache_tensors_with_the_same_encodings_in_every_graph(bundle):
    opened = Bundle(bundle)
    binary = opened.manifest.binaries[0]
    raw = opened.file(binary.file).read_bytes()
    for tensor in ("k_cache_{}_0", "v_cache_{}_0", "k_cache_{}_1", "v_cache_{}_1"):
        names = tensor.format("in"), tensor.format("out")
        assert all(name.encode() in raw for name in names)
        ports = [
            port for graph in binary.graphs for port in graph.inputs + graph.outputs if port.name in names
        ]
        assert len(ports) == 2 * 6 and len({port.encoding for port in ports}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soc": "SM8560"}, "SM8650"),
        ({"ptq": "4a4w"}, "16a4w_block"),
        ({"effort": "most"}, "fast, best"),
        ({"prefill": 0}, "1 to 31"),
        ({"prefill": 32}, "1 to 31"),
        ({"context": [32, 10**7]}, "131072"),
        ({"shards": 3}, "1 to 2"),
        ({"soc": "SM8350", "ptq": "16a4w_block"}, "v68.*blocks.*16a8w, 16a4w, 8a8w"),
        ({"soc": "SM8450", "ptq": "16a16w"}, "16-bit weights"),
        ({"soc": "8s Gen 3", "ptq": "fp16"}, "lacks float16"),
        ({"soc": "SM8450", "cache_bits": 16}, "--cache-bits 8"),
        ({"head_bits": 5}, "4, 8 or 16"),
        ({"size_budget": 1}, "16a4w"),
        ({"ptq": "16a4w", "size_budget": 0.001}, "none raised"),
    ],
)
def test_what_cant_work_is_refused_before_calibration(checkpoint, tmp_path, no_quantizing, options, message):
    with pytest.raises(qnn_llama.UsageError, match=message):
        qnn_llama.export(checkpoint, output=tmp_path / "out", **(SMALL | options))
    assert not list(tmp_path.iterdir())


def test_too_little_disk_or_memory_is_refused_with_the_figures(
    checkpoint, tmp_path, monkeypatch, no_quantizing
):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(qnn_llama.UsageError, match=r"MB of disk.*1\.0 kB free"):
        qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)
    monkeypatch.setattr("qnn_llama.pipeline.needs.PROCESS_BYTES", 1e15)
    with pytest.raises(qnn_llama.UsageError, match="memory is free"):
        qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)


@pytest.mark.parametrize("name", ["out/notes.txt", "out/manifest.json", "out", ".out.partial/notes.txt"])
def test_what_isnt_ours_is_never_overwritten(checkpoint, tmp_path, no_quantizing, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(qnn_llama.BundleError, match="another"):
        qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)
    assert contents(tmp_path) == before


def test_exporting_again_reuses_the_weights_and_keeps_the_users_files(
    checkpoint, bundle, earlier, no_quantizing
):
    (earlier / "notes").mkdir()
    for name in ("notes/today.txt", "binaries/mine.txt"):
        (earlier / name).write_text("keep")
    progress = Recorder()
    made = Bundle(
        qnn_llama.export(checkpoint, soc="8 Elite", context=48, prefill=8, output=earlier, progress=progress)
    )
    assert (made.chip.name, made.layout.shapes[-1].context) == ("SM8750", 48)
    assert made.fingerprint == Bundle(bundle).fingerprint
    assert (earlier / "notes/today.txt").read_text() == (earlier / "binaries/mine.txt").read_text() == "keep"
    assert [path.name for path in earlier.parent.iterdir()] == ["out"]
    assert any("GB of memory" in note for note in progress.notes)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("granite", "attention_multiplier"),
        ("granite", "embedding_multiplier"),
        ("granite", "residual_multiplier"),
        ("granite", "logits_scaling"),
        ("gemma2", "query_pre_attn_scalar"),
        ("llama2", "rms_norm_eps"),
    ],
)
def test_weights_arent_reused_once_a_setting_that_shapes_them_is_corrected(tmp_path, family, setting):
    source = tiny.save_checkpoint(tmp_path / "model", FAMILIES[family]())
    request = ExportRequest(
        model=str(source), chips=(find_chip("SM8650"),), quantization=QuantizationRequest()
    )
    before = open_origin(request).key
    assert open_origin(request).key == before
    edit_json(source / "config.json", **{setting: 3 if family == "gemma2" else 0.5})
    assert open_origin(request).key != before


def test_a_bundle_compiles_again_with_its_own_sizes_but_cant_change_scheme(bundle, tmp_path, no_quantizing):
    again = Bundle(qnn_llama.export(bundle, soc="SM8550", output=tmp_path / "again"))
    assert (again.layout, again.manifest.quality) == (Bundle(bundle).layout, Bundle(bundle).manifest.quality)
    with pytest.raises(qnn_llama.UsageError, match="already quantized to 16a8w"):
        qnn_llama.export(bundle, soc="SM8550", ptq="16a4w", output=tmp_path / "other")


def test_compiling_again_keeps_the_fingerprint_of_a_bundle_with_unused_encodings(earlier, tmp_path):
    edit_json(earlier / ENCODINGS_FILE, unused={"dtype": "uint16", "scale": 0.5, "zero_point": 0})
    encodings = ENCODINGS.validate_json((earlier / ENCODINGS_FILE).read_bytes())
    (earlier / ENCODINGS_FILE).write_bytes(ENCODINGS.dump_json(encodings, indent=1))
    write_manifest(earlier, replace(read_manifest(earlier), files=file_records(earlier)))
    again = Bundle(qnn_llama.export(earlier, output=tmp_path / "again", **SMALL))
    assert again.fingerprint == Bundle(earlier).fingerprint and again.manifest.quality


@pytest.mark.slow_build
def test_an_export_interrupted_at_every_stage_resumes_to_the_same_weights(checkpoint, earlier, tmp_path):
    options = SMALL | {"ptq": "16a4w_block", "effort": "max"}
    clean = Bundle(qnn_llama.export(checkpoint, output=tmp_path / "clean" / "out", **options))
    before = contents(earlier)
    stops = [("Measuring outliers", 1), ("Measuring sensitivity", 3)]
    stops += [("Quantizing", steps) for steps in (1, 2, 3, 4)] + [("Measuring quality", 1), ("Compiling", 1)]
    for stage, after in stops:
        with pytest.raises(KeyboardInterrupt):
            qnn_llama.export(checkpoint, output=earlier, progress=Recorder(stage, after), **options)
        assert contents(earlier) == before
    last = Recorder()
    resumed = Bundle(qnn_llama.export(checkpoint, output=earlier, progress=last, **options))
    assert resumed.fingerprint == clean.fingerprint
    assert "Quantizing" not in last.stages


def test_a_killed_export_leaves_the_earlier_bundle_whole_and_resumes(checkpoint, earlier, tmp_path):
    before = contents(earlier)
    command = [sys.executable, "-m", "qnn_llama", "export", checkpoint, "-o", earlier, "--soc", "SM8650"]
    command += ["--ptq", "16a4w", "--context", "32", "--prefill", "8"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Compiling") for line in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert contents(earlier) == before
    progress = Recorder()
    made = Bundle(qnn_llama.export(checkpoint, ptq="16a4w", output=earlier, progress=progress, **SMALL))
    assert made.manifest.quantization.ptq == "16a4w" and "Quantizing" not in progress.stages
    assert all(map(made.is_intact, made.manifest.files))


def test_a_full_disk_is_a_clear_error_and_loses_nothing(checkpoint, earlier):
    import resource

    before, limits = contents(earlier), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))  # writes beyond it fail, as on a full disk
    try:
        with pytest.raises(qnn_llama.BundleError, match=r"too large.*same export again"):
            qnn_llama.export(checkpoint, ptq="8a8w", output=earlier, **SMALL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(earlier) == before
    assert (
        Bundle(qnn_llama.export(checkpoint, ptq="8a8w", output=earlier, **SMALL)).manifest.quality.kl < 0.02
    )


def test_two_exports_cant_write_one_folder(checkpoint, tmp_path):
    staging = staging_folder(tmp_path / "out")
    staging.mkdir()
    with FileLock(staging / "export.lock"), pytest.raises(qnn_llama.BundleError, match="Another export"):
        qnn_llama.export(checkpoint, output=tmp_path / "out", **SMALL)


def test_calibration_data_counts_warns_when_thin_and_fails_when_empty(checkpoint, bundle, tmp_path):
    data = tmp_path / "chats.jsonl"
    data.write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]})
    )
    progress = Recorder()
    made = Bundle(
        qnn_llama.export(checkpoint, calib=data, output=tmp_path / "out", progress=progress, **SMALL)
    )
    assert any("thin" in note for note in progress.notes)
    assert made.ranges != Bundle(bundle).ranges
    data.write_text("\n")
    with pytest.raises(qnn_llama.UsageError, match=r"chats\.jsonl"):
        qnn_llama.export(checkpoint, calib=data, output=tmp_path / "out", **SMALL)


def test_a_size_budget_raises_the_matrix_that_matters(tmp_path):
    model = tiny.tiny_model()
    for index, layer in enumerate(model.model.layers):  # silence all blocks but one
        layer.self_attn.o_proj.weight.data *= 1e-3
        layer.mlp.down_proj.weight.data *= 1 if index == 1 else 1e-3
    source = tiny.save_checkpoint(tmp_path / "model", model)
    plain = Bundle(qnn_llama.export(source, ptq="16a4w", output=tmp_path / "plain", **SMALL))
    # At 4 bits the layers take 40,960 bytes and the head 19,584. Each matrix of an MLP grows by 4,096.
    made = Bundle(qnn_llama.export(source, ptq="16a4w", size_budget=0.0729, output=tmp_path / "out", **SMALL))
    raised = {name for name, format in made.manifest.quantization.matrices.items() if format == "int8"}
    assert raised == {"embedding", "head", *(f"layers.1.{name}_proj" for name in ("gate", "up", "down"))}
    assert made.manifest.quality.kl < plain.manifest.quality.kl / 2


def test_a_recipe_file_mixes_formats_and_widths_in_one_model(checkpoint, reference, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        "weights:\n  layers.0.*: int4\n  '*.down_proj': int16\nactivations:\n  '*.down': uint16\n"
    )
    path = qnn_llama.export(checkpoint, ptq="8a8w", recipe=recipe, output=tmp_path / "out", **SMALL)
    weights = Bundle(path).weights("weights/layer_0.safetensors")
    assert (weights["layers.0.q_proj.weight"].bits, weights["layers.0.down_proj.weight"].bits) == (4, 16)
    with qnn_llama.load(path, "htp") as model:
        emulated = model.logits(some_ids(20))
    assert np.isfinite(emulated).all() and kl(tiny.reference_logits(reference, some_ids(20)), emulated) < 0.15


def test_weights_that_overflow_are_named_though_sensitivity_meets_them_first(tmp_path):
    model = tiny.tiny_model()
    for matrix in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
        matrix.weight.data *= 1e25
    source = tiny.save_checkpoint(tmp_path / "model", model)
    with pytest.raises(qnn_llama.CheckpointError, match="overflows on the calibration text"):
        qnn_llama.export(source, ptq="16a4w_block", output=tmp_path / "out", **SMALL)


def test_the_users_text_has_a_say_in_sensitivity(checkpoint, tmp_path, monkeypatch):
    def stop(model, samples, *others):
        raise KeyboardInterrupt([len(set(sample.ids)) < 20 for sample in samples])

    monkeypatch.setattr("qnn_llama.quantizers.job.measure_sensitivity", stop)
    (tmp_path / "own.jsonl").write_text("".join(f'{{"text": "{n**3} {n}"}}\n' for n in range(900)))
    with pytest.raises(KeyboardInterrupt) as raised:
        qnn_llama.export(
            checkpoint, ptq="16a4w", calib=tmp_path / "own.jsonl", output=tmp_path / "out", **SMALL
        )
    assert raised.value.args[0] == [False] * 4 + [True] * 2
