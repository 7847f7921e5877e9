"""A loopback server that speaks the protocol of the Hugging Face hub, and serves one folder as me/tiny."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if "/me/tiny" not in self.path:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            files = [
                {"rfilename": str(f.relative_to(hub.folder))} for f in hub.folder.rglob("*") if f.is_file()
            ]
            return self.reply(200, json.dumps({"id": "me/tiny", "sha": COMMIT, "siblings": files}).encode())
        if hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        file = hub.folder / self.path.split("/resolve/")[1].partition("/")[2]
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


@contextmanager
def serving_as_hub(folder, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked, server.gated = folder, set(), False
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()
