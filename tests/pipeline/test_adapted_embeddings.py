"""Adapters that change what enters the layers: an image encoder, or Gemma 4's per-layer embeddings. Against PEFT."""

import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli.terminal import Terminal
from qnn_llama.pipeline import exporter
from qnn_llama.pipeline.design import Design
from support import tiny
from support.adapters import save_lora
from support.logits import kl, some_ids
from support.native import pack_for_emulator
from support.vision import asking, photo, reference_inputs, save_seeing_model
from support.wrapped import save_as_published, with_old_names, wrapped

IMAGE = photo(32, 32)


def export(folder, adapters, **options):
    options = {"context": 96, "prefill": 16, "ptq": "16a16w", **options}
    adapter = {name: folder / name for name in adapters}
    return qnn_llama.export(folder / "base", soc="SM8650", output=folder / "b", adapter=adapter, **options)


def after_the_image(model, adapter):
    session = model.session(adapter=adapter)
    session.chat("Hi", images=IMAGE, max_new_tokens=1)
    return session.feed([5])[None]


def pefts_after_the_image(model, processor):
    inputs = reference_inputs(processor, asking("Hi"), [IMAGE])
    ids = torch.cat([inputs["input_ids"], torch.tensor([[5]])], 1)
    with torch.no_grad():
        return model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0, -1:].numpy()


def native(runtime, pack, *arguments, stdin=None):
    command = [runtime / "bin/qnn-chat", pack, "--json", "--logprobs=0", "--max-new-tokens=1", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


@pytest.mark.parametrize("kind", ["smolvlm", "llava", "llava_siglip"])
def test_an_adapter_is_swapped_into_the_image_encoder(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs no compiler")
    whole, processor = save_seeing_model(tmp_path / "base", kind)
    with_old_names(tmp_path / "base")
    targets = {"all": "all-linear", "some": ["q_proj", "v_proj"], "eyes": r".*vision.*\.(fc1|v_proj)"}
    made = {
        name: save_lora(tmp_path / name, whole, tmp_path / "base", strength=0.1, target_modules=modules)
        for name, modules in targets.items()
    }
    with qnn_llama.load(export(tmp_path, made)) as model:
        for name, peft_model in made.items():
            expected = pefts_after_the_image(peft_model, processor)
            assert (
                kl(expected, after_the_image(model, name)) < kl(expected, after_the_image(model, None)) / 100
            )


@pytest.mark.htp
def test_the_emulator_and_the_native_runtime_see_with_the_adapter(runtime, tmp_path):
    whole, processor = save_seeing_model(tmp_path / "base", "smolvlm")
    made = save_lora(
        tmp_path / "eyes", whole, tmp_path / "base", strength=0.2, target_modules=r".*vision.*_proj"
    )
    bundle, expected = export(tmp_path, ["eyes"], ptq="16a8w"), pefts_after_the_image(made, processor)
    with qnn_llama.load(bundle, "htp") as model:
        assert kl(expected, after_the_image(model, "eyes")) < kl(expected, after_the_image(model, None)) / 10
        session = model.session(adapter="eyes")
        (ours,) = session.chat("Hi", images=IMAGE, max_new_tokens=1, logprobs=0).logprobs
        with pytest.raises(qnn_llama.UsageError, match="see images differently"):
            model.session().copy_from(session)
    IMAGE.save(file := tmp_path / "photo.png")
    pack, lines = pack_for_emulator(bundle, tmp_path / "pack"), f"/image {file}\nHi\n/adapter\n"
    done = native(runtime, pack, "--chat", "--adapter=eyes", stdin=lines)
    assert json.loads(done.stdout)["logprobs"][0]["logprob"] == pytest.approx(ours.logprob, abs=1e-5)
    assert "see images differently" in done.stderr


@pytest.mark.htp
def test_gemma_4s_token_projection_is_swapped(runtime, tmp_path):
    save_as_published(tmp_path / "base", whole := wrapped("gemma4"))
    only = ["per_layer_model_projection"]
    made = save_lora(tmp_path / "mine", whole, tmp_path / "base", strength=0.3, target_modules=only)
    bundle, ids = export(tmp_path, ["mine"], ptq="16a8w", shards=2), some_ids(12)
    expected = tiny.reference_logits(made, ids)[-1:]
    for engine in ("sim", "htp"):
        with qnn_llama.load(bundle, engine) as model:
            ours, plain = (model.session(adapter=name).feed(ids)[None] for name in ("mine", None))
            (reply,) = model.session(adapter="mine").chat("Hi", max_new_tokens=1, logprobs=0).logprobs
        assert kl(expected, ours) < kl(expected, plain) / 20
        assert kl(tiny.reference_logits(whole, ids)[-1:], plain) < 0.005
    done = native(runtime, pack_for_emulator(bundle, tmp_path / "pack"), "--adapter=mine", "Hi")
    assert json.loads(done.stdout)["logprobs"][0]["logprob"] == pytest.approx(reply.logprob, abs=1e-5)


def test_graphs_that_take_adapters_only_in_their_layers_say_how_to_change_that(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs no compiler")
    whole, _ = save_seeing_model(tmp_path / "base", "smolvlm")
    adapted = save_lora(tmp_path / "all", whole, tmp_path / "base")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Design, "_adapts_embeddings", lambda *_: False)
        bundle = export(tmp_path, [], adapter_rank=4)
    with pytest.raises(qnn_llama.UsageError, match="--adapter NAME="):
        qnn_llama.adapt(bundle, tmp_path / "all", name="all")
    for name, parameter in adapted.named_parameters():  # as after training on text alone
        if "lora_B" in name and "text_model" not in name:
            parameter.data.zero_()
    adapted.save_pretrained(tmp_path / "text")
    qnn_llama.adapt(bundle, tmp_path / "text", name="text")
    qnn_llama.export(bundle, soc="SM8750", adapter_rank=4, output=bundle)
    assert not any(source.startswith("encoder.") for source in Bundle(bundle).adapters.load("text"))
    qnn_llama.export(bundle, soc="SM8650", adapter={"all": tmp_path / "all"}, output=bundle)
    assert any(source.startswith("encoder.") for source in Bundle(bundle).adapters.load("all"))


def test_a_chat_keeps_its_conversation_when_an_adapter_cannot_take_it_over(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exporter, "host_problem", lambda: "this test needs no compiler")
    whole, _ = save_seeing_model(tmp_path / "base", "smolvlm")
    save_lora(tmp_path / "all", whole, tmp_path / "base")
    with qnn_llama.load(export(tmp_path, ["all"])) as model:
        (session := model.session()).chat("Hi", images=IMAGE, max_new_tokens=1)
        terminal = Terminal(SimpleNamespace(session=session, raw=False), model.tokenizer, model.session)
        with pytest.raises(qnn_llama.UsageError, match="see images differently"):
            terminal._command("/adapter", "all")
        assert terminal.chat.session is session and len(session.messages) == 2
