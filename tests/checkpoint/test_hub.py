"""The real hub client against a loopback server that speaks its protocol."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import qnn_llama
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.errors import CheckpointError
from support.checkpoints import assert_same_weights, edit_json

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if "/me/tiny" not in self.path:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in hub.folder.iterdir()]
            return self.reply(200, json.dumps({"id": "me/tiny", "sha": COMMIT, "siblings": files}).encode())
        if hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        file = hub.folder / self.path.rsplit("/", 1)[1]
        hub.asked.add(file.name)
        body = file.read_bytes()
        return self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.gated = folder, set(), False
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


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
