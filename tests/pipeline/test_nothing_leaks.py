"""What is shipped holds no path or name of the machine that made it."""

import gzip
import shutil
import socket
import sys
from pathlib import Path

import pytest

import qnn_llama
from qnn_llama.cli import main
from support import tiny
from support.adapters import save_lora
from support.checkpoints import edit_json

pytestmark = pytest.mark.htp
CLIENT = "acme-secret"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Every input lies in a folder or file that is named after a client."""
    home = tmp_path_factory.mktemp(CLIENT)
    models = tiny.tiny_model(), tiny.tiny_model(num_hidden_layers=1, hidden_size=32)
    model, draft, lora, calib = (home / f"{CLIENT}-{name}" for name in ("model", "draft", "lora", "rows.txt"))
    for folder, each in zip((model, draft), models, strict=True):
        tiny.save_checkpoint(folder, each)
        for name in ("config.json", "tokenizer_config.json"):
            edit_json(folder / name, _name_or_path=str(folder), name_or_path=str(folder))
    save_lora(lora, models[0], home / "gone")
    calib.write_text("the quick brown fox\n" * 40)
    options = {"draft": draft, "adapter": {"mine": lora}, "calib": calib, "context": 48, "prefill": 16}
    tokenizer = shutil.copy(model / "tokenizer.json", home / f"{CLIENT}.json")
    return qnn_llama.export(model, soc="SM8650", tokenizer=tokenizer, output=home / CLIENT, **options)


@pytest.mark.parametrize(
    "options", [("app", "--system", "Hi"), ("executorch",), ("genie",)], ids=lambda o: o[0]
)
def test_no_byte_of_a_pack_names_the_host(bundle, options, tmp_path):
    with pytest.raises(SystemExit) as ended:
        main(["pack", str(bundle), "-o", str(tmp_path / "pack"), "--for", *options])
    assert ended.value.code == 0
    folders = (tmp_path.parent, Path.home(), Path.cwd(), sys.prefix, Path(qnn_llama.__file__).parent)
    # A short name would turn up among the weights by chance.
    names = [name for name in (CLIENT, socket.gethostname(), *map(str, folders)) if len(name) > 4]
    files = [path for path in (tmp_path / "pack").rglob("*") if path.is_file()]
    assert len(files) > 2
    for path in files:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gzip" else path.read_bytes()
        assert [name for name in names if name.encode() in data or name in path.name] == [], path
