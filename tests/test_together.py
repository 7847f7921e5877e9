"""The features combined: a model that sees, with an adapter, for two chips, on its way to each target."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from qnn_llama.htp.emulator import Emulator
from qnn_llama.htp.twin import emulator_twin
from qnn_llama.targets.aihub.recording import sim_calls
from support.adapters import save_lora
from support.vision import photo, save_seeing_model

pytestmark = pytest.mark.htp


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    model, _ = save_seeing_model(folder / "model", "smolvlm")
    save_lora(folder / "lora", model, folder / "model", strength=0.1)
    photo(40, 30).save(folder / "photo.jpg")
    options = {"context": 96, "prefill": 16, "image_size": 32, "adapter": {"mine": folder / "lora"}}
    return qnn_llama.export(folder / "model", soc="SM8650,SM8750", output=folder / "bundle", **options)


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        assert ended.value.code == 0, err
        return out, err

    return command


def test_a_pack_answers_as_the_emulator_does_with_no_checkpoint(everything, command, tmp_path):
    bundle = shutil.copytree(everything, tmp_path / "moved")
    command(
        "pack",
        bundle,
        "--for",
        "app",
        "--emulator",
        "--soc",
        "SM8650",
        "--system",
        "Hi",
        "-o",
        tmp_path / "pack",
    )
    asked = ("What is it?", "--image", everything.with_name("photo.jpg"), "--max-new-tokens", 8, "--json")
    replies = [
        json.loads(command("run", *source, *asked, *adapter)[0])["tokens"]
        for adapter in ((), ("--adapter", "mine"))
        for source in ([tmp_path / "pack"], [bundle, "--engine", "htp", "--system", "Hi"])
    ]
    assert replies[0] == replies[1] != replies[2] == replies[3]


def test_ai_hub_would_get_inputs_for_every_graph(everything):
    bundle = Bundle(everything)
    twin, recordings = emulator_twin(bundle), list(sim_calls(bundle))
    assert {each.graph.name for each in recordings} == {g.name for b in bundle.binaries for g in b.graphs}
    with closing(Emulator(twin.folder)) as emulator:
        for each in recordings:
            binary = next(binary for binary in twin.binaries if binary.stage == each.binary.stage)
            graph = next(graph for graph in binary.graphs if graph.name == each.graph.name)
            outputs = emulator.execute(
                binary, graph, [np.ascontiguousarray(each.inputs[p.name]) for p in graph.inputs]
            )
            for port, codes in zip(graph.outputs, outputs, strict=True):
                np.testing.assert_allclose(port.encoding.decode(codes), each.outputs[port.name], atol=0.05)


def test_genie_gets_the_text_model_and_says_so(everything, command, tmp_path):
    _, notes = command(
        "pack", everything, "--for", "genie", "--soc", "SM8750", "--prefill", 8, "-o", tmp_path / "genie"
    )
    assert "no adapters" in notes
    assert "no images" in notes


def test_show_has_it_all(everything, command):
    facts = json.loads(command("show", everything, "--json")[0])
    assert (facts["socs"], facts["adapters"]) == (["SM8650", "SM8750"], ["mine"])
    assert facts["images"]["most_tokens"] == 7
    assert facts["images"]["tile_ddr_bytes"] > facts["weight_bytes"]["image_encoder"] > 16_000
    decode, prefill = facts["graphs"]
    moved = decode["ddr_read_bytes"] + decode["ddr_write_bytes"]
    assert moved / 60e9 < decode["estimated_seconds"] < prefill["estimated_seconds"]
    assert "up to 7 tokens" in command("show", everything)[0]
