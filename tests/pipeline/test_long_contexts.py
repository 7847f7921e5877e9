"""Attention in pieces. Most tests give the chip so little memory that a tiny model's cache is cut."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.attention_cut import AttentionCut
from qnn_llama.model.layout import Layout, Stage, step_shapes
from qnn_llama.model.pytorch.interpreter import FloatWeights
from qnn_llama.runner.engines.policies import SmartMask
from qnn_llama.runner.engines.pytorch import PyTorchBackend, float_engine
from qnn_llama.runner.engines.sequence import CachedSequence
from support import tiny
from support.families import FAMILIES
from support.logits import some_ids, worst_error
from support.native import pack_for_emulator

CUT = AttentionCut(slots=64, scores=8192, entries=256)
IDS = some_ids(150)


def logits_of(engine, ids, read, **options):
    with closing(CachedSequence(engine, SmartMask(), **options)) as sequence:
        return np.concatenate([*sequence.prefill(ids, read)])


@pytest.mark.parametrize("heads_apart", [False, True])
@pytest.mark.parametrize("family", ["llama2", "gemma2", "gemma4", "qwen3.5"])
def test_each_form_equals_transformers_in_float(family, heads_apart, tmp_path, monkeypatch):
    reference = FAMILIES[family]()
    source = open_checkpoint(tiny.save_checkpoint(tmp_path, reference))
    config, shapes = source.config, step_shapes((160,), 24)
    shards = tuple(Stage("layers", n, n + 1) for n in range(len(config.layers)))
    layout = replace(Layout.whole(config, shapes), shards=shards, cut=AttentionCut(64, 4000, 256))
    graphs = Layout.graphs
    monkeypatch.setattr(Layout, "graphs", lambda *given: graphs(*given, heads_apart=heads_apart))
    monkeypatch.setattr(
        "qnn_llama.runner.engines.pytorch._IDLE_SLOTS", 160 if heads_apart else 16
    )  # the compiled form has fixed sizes
    weights = FloatWeights({name: source.tensor(name) for name in config.weight_shapes()})
    engine = replace(
        float_engine(source, shapes),
        backend=PyTorchBackend(config, layout, weights),
        plan=layout.plan(config),
        tables=layout.tables(config),
    )
    assert any("piece_2" in graph.ports for graph in layout.graphs_by_call(config).values())
    with torch.no_grad():
        assert worst_error(tiny.reference_logits(reference, IDS), logits_of(engine, IDS, len(IDS))) < 1e-4


@pytest.fixture(scope="module", params=[8, 16])
def cut_bundle(checkpoint, bundle, tmp_path_factory, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttentionCut, "fitting", lambda *_: CUT)
        output = tmp_path_factory.mktemp("cut") / "tiny"
        sizes = {"context": (64, 224), "prefill": 32, "cache_bits": request.param}
        return qnn_llama.export(bundle, soc="SM8650", output=output, **sizes)


@pytest.mark.parametrize("engine", ["sim", "htp"])
def test_a_token_has_the_same_bits_from_a_prefill_a_draft_or_the_cache(cut_bundle, reference, engine):
    """The tree lies across the end of a piece, and its branch isn't in the slots of its positions."""
    with qnn_llama.load(cut_bundle, engine, "shift_pointer") as model:
        at_once = logits_of(model.engine, IDS[:132], read=6)
        assert worst_error(tiny.reference_logits(reference, IDS[:132])[-6:], at_once) < 0.08
        with closing(CachedSequence(model.engine, model.policy)) as sequence:
            list(sequence.prefill(IDS[:126], read=0))
            tokens, branch = [IDS[126], 7, 8, *IDS[127:130]], [0, 3, 4, 5]
            drafted = sequence.run(tokens, branch, parents=[-1, 0, 1, 0, 3, 4])
            sequence.accept(tokens, branch)
            single = [sequence.run([token], [0]) for token in IDS[130:132]]
    assert np.array_equal(at_once, np.concatenate([drafted, *single]))


def test_a_cut_changes_no_fingerprint_and_adding_cpu_keeps_it(cut_bundle, bundle, tmp_path):
    cut, both = (
        Bundle(cut_bundle),
        Bundle(qnn_llama.export(cut_bundle, soc="SM8650,cpu", output=tmp_path / "both")),
    )
    assert (cut.fingerprint == Bundle(bundle).fingerprint) == (
        cut.manifest.quantization.activations["cache"] == "uint16"
    )
    assert (both.layout, both.binaries, both.fingerprint) == (cut.layout, cut.binaries, cut.fingerprint)
    with qnn_llama.load(cut_bundle, "sim") as simulated, qnn_llama.load(both.path, "cpu") as on_cpu:
        assert worst_error(logits_of(simulated.engine, IDS, 3), logits_of(on_cpu.engine, IDS, 3)) < 0.08


def test_the_native_runtime_takes_each_contexts_own_width(bundle, runtime, tmp_path, monkeypatch):
    monkeypatch.setattr(AttentionCut, "fitting", lambda *_: AttentionCut(64, 16384, 256))
    long = qnn_llama.export(bundle, soc="SM8650", context=(64, 448), output=tmp_path / "long")
    assert [step.name for step in Bundle(long).plan.steps if "prefill" in step.name] == [
        "prefill_w32_c64",
        "prefill_w16_c448",
    ]
    pack, prompt = pack_for_emulator(long, tmp_path / "pack"), "One, two, three. " * 8
    command = [runtime / "bin/qnn-chat", pack, prompt, "--json", "--max-new-tokens=5"]
    native = json.loads(subprocess.check_output([*command, "--kv-updater=shift_pointer"]))
    with qnn_llama.load(long, "htp") as model, model.session() as chat:
        reply = chat.chat(prompt, max_new_tokens=5)
    assert native["tokens"] == reply.tokens
    assert native["stats"]["calls"] == [vars(calls) for calls in reply.stats.calls]
    assert native["stats"]["estimated_seconds"] == pytest.approx(reply.stats.estimated_seconds)
    assert {(calls.width, calls.context) for calls in reply.stats.calls} >= {(32, 64), (16, 448)}


def test_widths_follow_the_context_unless_one_is_given(tmp_path):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    tiny.transformers.LlamaConfig(**(tiny.SIZES | sizes)).save_pretrained(tmp_path)

    def widths(soc, **options):
        options |= {"ptq": "16a4w", "context": (4096, 16384, 32768), "dry_run": True}
        graphs = qnn_llama.export(tmp_path, soc=soc, **options).graphs
        return [graph.width for graph in graphs if "prefill" in graph.name]

    assert widths("SM8650") == [128, 32, 16]
    assert widths("SM8650", prefill=64) == [64, 64, 64]


@pytest.mark.htp
def test_a_layer_of_a_real_size_spills_nothing_at_32k():
    script = Path(__file__).parents[2] / "scripts/bench_spills.py"
    printed = subprocess.check_output([sys.executable, script, "--context=32768"], text=True)
    lines = [line.split() for line in printed.splitlines()]
    assert [(words[4], float(words[7]) < 1.1) for words in lines] == [("0.0", True)] * 2
