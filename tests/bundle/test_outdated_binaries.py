"""Release 977b15c compiled linear attention, and GELU in float16, into binaries that can give NaN."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.cli import main
from support import tiny
from support.logits import kl, some_ids
from support.releases import checked_out
from support.vision import save_seeing_model

pytestmark = [pytest.mark.htp, pytest.mark.slow_build]
EXPORT = """
import qnn_llama
from qnn_llama.cli import main
from qnn_llama.quantizers import job

job.count_replies = lambda *_: None
qnn_llama.export("model", soc="SM8650", context=64, prefill=16, output="bundle")
qnn_llama.export("gemma", soc="SM8650", ptq="fp16", context=16, prefill=1, output="half")
qnn_llama.export("seeing", soc="SM8650", ptq="fp16", context=96, prefill=1, output="eyes")
main(["pack", "bundle", "--for", "app", "-o", "pack"])
"""


@pytest.fixture(scope="module")
def model():
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model = tiny.tiny_model("qwen3_5_text", layer_types=["linear_attention", "full_attention"], **sizes)
    mixer = model.model.layers[0].linear_attn  # with decays as transformers starts them
    mixer.A_log.data, mixer.dt_bias.data = torch.tensor([5.0, 8, 11, 13]).log(), torch.ones(4)
    return model


@pytest.fixture(scope="module")
def stored(model, tmp_path_factory):
    folder, code = tmp_path_factory.mktemp("stored"), checked_out("977b15c", tmp_path_factory.mktemp("code"))
    tiny.save_checkpoint(folder / "model", model)
    tiny.save_checkpoint(folder / "gemma", tiny.tiny_model("gemma", num_hidden_layers=1))
    save_seeing_model(folder / "seeing", "smolvlm")
    environment = os.environ | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-c", EXPORT], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code, " ".join("".join(capsys.readouterr()).split())

    return command


def test_every_command_that_rests_on_the_binaries_names_the_remedy(stored, command, tmp_path):
    bundle = stored / "bundle"
    for arguments, expected in [
        (["show", bundle], 0),
        (["verify", bundle], 1),
        (["pack", bundle, "--for", "app", "-o", tmp_path / "app"], 1),
        (["pack", bundle, "--for", "executorch", "-o", tmp_path / "programs"], 1),
    ]:
        code, said = command(*arguments)
        assert code == expected, arguments
        assert "NaN" in said
        assert f"qnn-llama upgrade {bundle}" in said
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["half", "eyes"])
def test_a_gelu_in_float16_counts_too(stored, command, name):
    assert "NaN" in command("show", stored / name)[1]


def test_the_bundle_still_runs_on_this_machine(stored, model):
    with qnn_llama.load(stored / "bundle", "htp") as loaded:
        assert kl(tiny.reference_logits(model, some_ids(40)), loaded.logits(some_ids(40))) < 0.01


def test_upgrade_compiles_the_bundle_again(stored, command, tmp_path):
    bundle = shutil.copytree(stored / "bundle", tmp_path / "bundle")
    assert command("upgrade", bundle)[0] == 0
    assert Bundle(bundle).fingerprint == Bundle(stored / "bundle").fingerprint
    assert "NaN" not in command("show", bundle)[1]
    assert command("pack", bundle, "--for", "app", "-o", tmp_path / "pack")[0] == 0
    # The emulator can't run a device's binaries, but they name their ops, such as those that clip an input.
    limit, name = b".limit", "binaries/layers_0_2.bin"
    assert limit in (bundle / name).read_bytes()
    assert limit not in (stored / "bundle" / name).read_bytes()


@pytest.mark.parametrize("name", ["upgrade", "show"])
def test_its_pack_is_refused(name, stored, command):
    before = (stored / "pack/pack.json").read_bytes()
    code, said = command(name, stored / "pack")
    assert code == 1
    assert "NaN" in said
    assert "qnn-llama upgrade BUNDLE" in said
    assert (stored / "pack/pack.json").read_bytes() == before
