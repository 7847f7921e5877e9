"""Adapters that are swapped at run time, against PEFT."""

import json
import os
import re
import shutil
from contextlib import closing

import numpy as np
import openai
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.model.steps import CacheView, Step
from qnn_llama.pipeline import exporter
from support import tiny
from support.adapters import save_lora
from support.checkpoints import edit_json
from support.logits import kl, some_ids
from support.serving import serving
from support.wrapped import WRAPPED, save_as_published, wrapped

IDS = some_ids(16)
SIZES = {"context": 64, "prefill": 16}


def logits(model, adapter):
    shape = max(model.engine.plan.shapes)
    with closing(model.engine.open_cache(adapter)) as cache:
        return cache.run(Step(shape, CacheView(shape.context, 0, 0, 0), tuple(IDS), tuple(range(16))))


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    return ended.value.code


@pytest.fixture(scope="module")
def loras(reference, checkpoint, tmp_path_factory):
    """Their folders' parent, and PEFT's logits by name."""
    folder = tmp_path_factory.mktemp("loras")
    some = {"r": 2, "use_rslora": True, "target_modules": ["q_proj", "v_proj"], "strength": 0.05}
    made = {
        "all": save_lora(folder / "all", reference, checkpoint, seed=1),
        "some": save_lora(folder / "some", reference, checkpoint, seed=2, **some),
        None: reference,
    }
    return folder, {name: tiny.reference_logits(model, IDS) for name, model in made.items()}


@pytest.fixture(scope="module")
def adapted(checkpoint, loras, tmp_path_factory):
    """One adapter came with the export, and one after it."""
    output = tmp_path_factory.mktemp("adapted") / "tiny"
    qnn_llama.export(checkpoint, soc="SM8650", output=output, adapter={"all": loras[0] / "all"}, **SIZES)
    assert command("adapt", output, loras[0] / "some", "--name", "some") == 0
    return output


@pytest.fixture
def copy(adapted, tmp_path):
    return shutil.copytree(adapted, tmp_path / "copy")


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs none")


@pytest.mark.parametrize("engine", ["sim", pytest.param("htp", marks=pytest.mark.htp)])
def test_adapters_take_turns_and_equal_peft(adapted, loras, engine):
    expected = loras[1]
    with qnn_llama.load(adapted, engine) as model:
        for name in ("all", None, "some", "all"):
            ours = logits(model, name)
            assert kl(expected[name], ours) < 0.002
            assert all(kl(expected[other], ours) > 0.02 for other in expected.keys() - {name})


@pytest.mark.htp
def test_a_pack_takes_the_adapters_along(adapted, tmp_path):
    assert command("pack", adapted, "--for", "app", "--emulator", "-o", tmp_path / "pack") == 0
    with qnn_llama.load(tmp_path / "pack") as packed, qnn_llama.load(adapted, "htp") as htp:
        for name in ("all", None, "some"):
            assert np.array_equal(logits(packed, name), logits(htp, name))


@pytest.mark.parametrize(
    ("family", "ptq"),
    [("qwen2", "16a4w_block"), ("gemma3_text", "16a8w"), ("phi3", "fp16"), ("qwen3", "8a8w")],
)
def test_an_adapter_costs_no_quality_in_any_family_or_scheme(family, ptq, no_compiler, tmp_path):
    base = tiny.tiny_model(family)
    checkpoint = tiny.save_checkpoint(tmp_path / "base", base)
    peft_model = save_lora(tmp_path / "lora", base, checkpoint, strength=0.05)
    options = {"ptq": ptq, "adapter_rank": 6, "adapter": {"mine": tmp_path / "lora"}, **SIZES}
    with qnn_llama.load(
        qnn_llama.export(checkpoint, soc="SM8650", output=tmp_path / "b", **options)
    ) as model:
        without = kl(tiny.reference_logits(base, IDS), logits(model, None))
        expected = tiny.reference_logits(peft_model, IDS)
        assert kl(expected, logits(model, "mine")) < min(
            2 * without + 1e-4, kl(expected, logits(model, None)) / 2
        )


# ALL_FAMILIES=1 takes all.
@pytest.mark.parametrize("model_type", WRAPPED if os.getenv("ALL_FAMILIES") else ["gemma4", "qwen3_5"])
def test_an_adapter_of_a_multimodal_model_is_swapped_into_its_text_model(model_type, no_compiler, tmp_path):
    whole = wrapped(model_type)
    base = save_as_published(tmp_path / "base", whole)
    some = r".*language_model.*[qv]_proj" if model_type == "gemma4" else ["q_proj", "v_proj"]
    targets = {"all": {}, "some": {"target_modules": some}}
    made = {name: save_lora(tmp_path / name, whole, base, strength=0.1, **targets[name]) for name in targets}
    options = {"ptq": "16a16w", "adapter": {name: tmp_path / name for name in made}, **SIZES}
    with qnn_llama.load(qnn_llama.export(base, soc="SM8650", output=tmp_path / "b", **options)) as model:
        for name, peft_model in made.items():
            expected = tiny.reference_logits(peft_model, IDS)
            assert kl(expected, logits(model, name)) < kl(expected, logits(model, None)) / 100


@pytest.mark.parametrize("quantized_copy", [False, True])
def test_an_adapter_that_names_another_copy_is_added_to_the_base_given(
    copy, loras, checkpoint, no_compiler, quantized_copy, tmp_path, capsys
):
    lora, named = shutil.copytree(loras[0] / "all", tmp_path / "lora"), tmp_path / "tiny-bnb-4bit"
    edit_json(lora / "adapter_config.json", base_model_name_or_path=str(named))
    if quantized_copy:
        edit_json(
            shutil.copytree(checkpoint, named) / "config.json", quantization_config={"load_in_4bit": True}
        )
    assert command("adapt", copy, lora, "--name", "new") == 1 and "--checkpoint" in capsys.readouterr().err
    assert command("adapt", copy, lora, "--name", "new", "--checkpoint", checkpoint) == 0
    given = (
        {"adapter": {"new": lora}, "model": checkpoint}
        if quantized_copy
        else {"model": lora, "checkpoint": checkpoint}
    )
    exported = qnn_llama.export(**given, soc="SM8650", output=tmp_path / "b", **SIZES)
    for bundle, name in ((copy, "new"), (exported, "new" if quantized_copy else None)):
        with qnn_llama.load(bundle) as model:
            assert kl(loras[1]["all"], logits(model, name)) < 0.002
        assert qnn_llama.evaluate(bundle, adapter=name, windows=1, window=32).kl < 0.002


@pytest.mark.htp
def test_a_bundle_without_the_option_has_no_adapter_ports(bundle, loras):
    graphs = [graph for binary in Bundle(bundle).binaries for graph in binary.graphs]
    assert {port.role for graph in graphs for port in graph.inputs} == {"hidden", "mask", "position", "cache"}
    with pytest.raises(qnn_llama.UsageError, match=r"take no adapters.*--adapter-rank 4"):
        qnn_llama.adapt(bundle, loras[0] / "all", name="all")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"r": 8}, "rank 8, and the graphs take 4.*--adapter-rank 8"),
        ({"use_dora": True}, "lora_magnitude_vector.*model of its own"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*model of its own"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.*model of its own"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(copy, reference, checkpoint, tmp_path, settings, message):
    save_lora(tmp_path / "lora", reference, checkpoint, **settings)
    before = Bundle(copy).adapters.checksums()
    with pytest.raises(qnn_llama.QnnLlamaError, match=message):
        qnn_llama.adapt(copy, tmp_path / "lora", name="all")
    assert Bundle(copy).adapters.checksums() == before


@pytest.mark.parametrize("changed", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_an_adapter_of_another_base_is_refused(copy, checkpoint, tmp_path, changed):
    other = tiny.tiny_model()
    other.get_parameter(changed).data.mul_(1.01)
    save_lora(tmp_path / "lora", other, tiny.save_checkpoint(tmp_path / "other", other))
    with pytest.raises(qnn_llama.CheckpointError, match="another base"):
        qnn_llama.adapt(copy, tmp_path / "lora", name="new", checkpoint=checkpoint)


@pytest.mark.htp
def test_a_ruined_adapter_fails_and_replaces_no_sound_one(
    copy, loras, reference, checkpoint, tmp_path, capsys
):
    assert qnn_llama.adapt(copy, loras[0] / "all", name="all").warnings == ()
    save_lora(tmp_path / "lora", reference, checkpoint, strength=3)
    before = Bundle(copy).adapters.checksums()
    assert command("adapt", copy, tmp_path / "lora", "--name", "all") == 1
    assert re.search(
        r"beyond the ranges.*RUINED the adapter all.*earlier adapter", capsys.readouterr().err, re.S
    )
    assert Bundle(copy).adapters.checksums() == before
    with pytest.raises(qnn_llama.RuinedError, match=r"kept as .*wild"):
        qnn_llama.adapt(copy, tmp_path / "lora", name="wild")
    packing = ("pack", copy, "--for", "app", "-o", tmp_path / "pack")
    assert command(*packing) == 1 and re.search("adapter wild.*--force", capsys.readouterr().err)
    assert command(*packing, "--force") == 0
    capsys.readouterr()
    assert command("show", tmp_path / "pack") == 0 and "RUINED the adapter wild" in capsys.readouterr().out


def test_adapters_stay_while_they_fit_the_graphs(copy, no_compiler, tmp_path, capsys):
    assert command("export", copy, "--soc", "SM8750", "--context", 48, "-o", tmp_path / "next") == 0
    assert Bundle(tmp_path / "next").adapters.checksums() == Bundle(copy).adapters.checksums()
    assert command("show", tmp_path / "next", "--json") == 0
    shown = capsys.readouterr().out
    assert json.loads(shown[shown.index("{") :])["adapters"] == ["all", "some"]
    copy = tmp_path / "next"
    assert command("export", copy, "--soc", "SM8750", "--adapter-rank", 8, "-o", copy) == 0
    assert "The adapter some doesn't fit" in capsys.readouterr().err
    with qnn_llama.load(copy) as model, pytest.raises(qnn_llama.BundleError, match="qnn-llama adapt"):
        logits(model, "some")


def test_damaged_and_foreign_files_are_refused_and_kept(copy, loras):
    file = copy / "adapters" / "all.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    with qnn_llama.load(copy) as model:
        with pytest.raises(qnn_llama.BundleError, match="checksum"):
            logits(model, "all")
        with pytest.raises(qnn_llama.UsageError, match="Choose from all, some"):
            logits(model, "../some")
    file.write_text("mine")
    with pytest.raises(qnn_llama.UsageError, match="isn't an adapter"):
        qnn_llama.adapt(copy, loras[0] / "all", name="all")
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--adapter", "all"], "NAME=DIR"),
        (["--adapter", "../x=dir"], "can't be named"),
        (["--adapter-rank", -1], "can't be -1"),
        (["--adapter-rank", 4, "--soc", "SM8450"], "Hexagon v69"),
    ],
)
def test_wrong_options_are_refused(checkpoint, arguments, message, tmp_path, capsys):
    assert command("export", checkpoint, "--soc", "SM8650", "-o", tmp_path / "b", *arguments) != 0
    assert message in capsys.readouterr().err


def test_sessions_and_their_files_never_cross_adapters(adapted, tmp_path):
    with qnn_llama.load(adapted) as model:
        sessions = {name: model.session(adapter=name) for name in (None, "all", "some")}
        for name, session in sessions.items():
            assert np.array_equal(session.feed(IDS), logits(model, name)[-1])
        sessions["all"].save(tmp_path / "chat")
        model.session(adapter="all").restore(tmp_path / "chat")
        for name in (None, "some"):
            with pytest.raises(qnn_llama.UsageError, match="the adapter 'all'"):
                sessions[name].restore(tmp_path / "chat")
            sessions[name].copy_from(sessions["all"])
            assert np.array_equal(sessions[name].feed(IDS), logits(model, name)[-1])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_server_takes_an_adapters_name_as_its_model(adapted):
    with qnn_llama.load(adapted) as model, serving(model, caches=2) as client:
        assert [card.id for card in client.models.list()] == ["tiny", "all", "some"]
        for name in ("all", "tiny", "some", "all"):
            answer = client.completions.create(
                model=name, prompt=IDS, max_tokens=1, logprobs=0, temperature=0
            )
            expected = model.session(adapter=None if name == "tiny" else name).complete(
                IDS, logprobs=0, max_new_tokens=1
            )
            assert (answer.model, answer.choices[0].logprobs.token_logprobs) == (
                name,
                [expected.logprobs[0].logprob],
            )
        with pytest.raises(openai.NotFoundError, match="tiny, all, some"):
            client.completions.create(model="al", prompt="a")


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_rank_below_an_adapters_is_refused(checkpoint, loras, dry_run, tmp_path):
    options = {"adapter": {"all": loras[0] / "all"}, "adapter_rank": 2, "dry_run": dry_run}
    with pytest.raises(qnn_llama.UsageError, match="--adapter-rank 4"):
        qnn_llama.export(checkpoint, soc="SM8650", output=tmp_path / "b", **options)
