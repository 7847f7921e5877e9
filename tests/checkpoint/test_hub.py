"""The real hub client against a loopback server that speaks its protocol."""

import pytest
from huggingface_hub import constants

import qnn_llama
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.errors import CheckpointError
from support.checkpoints import assert_same_weights, edit_json
from support.hub import disconnect, serving_as_hub


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with serving_as_hub(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


def test_downloads_only_what_is_needed_and_then_needs_no_network(hub, reference, checkpoint):
    (hub.folder / "model.safetensors").unlink()
    reference.save_pretrained(hub.folder, max_shard_size="150KB")
    needed = {file.name for file in hub.folder.iterdir()}
    for spare in ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.model", "modeling.py"):
        (hub.folder / spare).touch()
    online = open_checkpoint("me/tiny")
    assert (online.name, hub.asked) == ("me/tiny", needed)
    disconnect(hub)
    assert open_checkpoint("me/tiny").tokenizer == online.tokenizer
    assert_same_weights(open_checkpoint("me/tiny"), checkpoint)


def test_a_dry_run_fetches_no_weights(hub):
    online = qnn_llama.export("me/tiny", soc="SM8650", dry_run=True)
    assert hub.asked == {file.name for file in hub.folder.iterdir()} - {"model.safetensors"}
    disconnect(hub)
    assert qnn_llama.export("me/tiny", soc="SM8650", dry_run=True).download_bytes == online.download_bytes
    with pytest.raises(CheckpointError, match="cached"):
        open_checkpoint("me/tiny")


def test_an_unsupported_model_is_refused_before_its_weights(hub):
    edit_json(hub.folder / "config.json", model_type="mamba")
    with pytest.raises(CheckpointError, match="mamba"):
        open_checkpoint("me/tiny")
    assert hub.asked == {"config.json"}


def test_gated(hub):
    hub.gated = True
    with pytest.raises(CheckpointError, match=r"gated.*/me/tiny.*hf auth login"):
        open_checkpoint("me/tiny")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("me/tniy", "spelling"), ("./out/my model", "Check the path"), ("stories.pt", "no file"), ("", "empty")],
)
def test_missing(hub, name, advice):
    with pytest.raises(CheckpointError, match=advice):
        open_checkpoint(name)


def test_no_network(hub, monkeypatch):
    disconnect(hub)
    with pytest.raises(CheckpointError, match="Check the network"):
        open_checkpoint("me/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="Unset HF_HUB_OFFLINE"):
        open_checkpoint("me/tiny")
