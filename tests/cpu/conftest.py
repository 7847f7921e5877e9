import shutil
from contextlib import closing
from functools import cache
from types import SimpleNamespace

import pytest

import qnn_llama
from support import tiny, vision
from support.adapters import save_lora
from support.families import FAMILIES
from support.native import pack_for_app
from support.runners import Both, Native


@pytest.fixture(scope="session")
def cpu_pack(cpu_bundle, tmp_path_factory):
    """Don't change it."""
    return pack_for_app(cpu_bundle, tmp_path_factory.mktemp("cpu_pack") / "my pack")


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A model that sees, in two shards, with an adapter that also changes its encoder."""
    folder = tmp_path_factory.mktemp("seeing")
    model, processor = vision.save_seeing_model(source := folder / "model", "smolvlm")
    adapted = save_lora(folder / "lora", model, source, strength=0.1)
    options = {
        "ptq": "16a16w",
        "context": 160,
        "prefill": 16,
        "shards": 2,
        "adapter": {"mine": folder / "lora"},
    }
    bundle = qnn_llama.export(source, soc="cpu", output=folder / "bundle", **options)
    pack = pack_for_app(bundle, folder / "pack")
    return SimpleNamespace(bundle=bundle, pack=pack, model=model, adapted=adapted, processor=processor)


@pytest.fixture
def both_on(stand_in, runtime):
    """Loads a pack in both runners, on the real ONNX Runtime, and opens session 0."""
    with closing(Native(stand_in)) as native:

        def load(pack, **session):
            both = Both(native)
            native.call("load", pack=pack, options={"library_folder": runtime / "lib"})
            both.reference.call("load", pack=pack, options={}, script={})
            both.call("open", session=0, options=session)
            return both

        yield load


@pytest.fixture(scope="session")
def cpu_family(tmp_path_factory):
    """By name: transformers' model, and its bundle with a shard for each layer."""

    @cache
    def export(family):
        reference, folder = FAMILIES[family](), tmp_path_factory.mktemp(family)
        options = {
            "ptq": "16a16w",
            "context": 64,
            "prefill": 16,
            "shards": reference.config.num_hidden_layers,
        }
        source = tiny.save_checkpoint(folder / "model", reference)
        return reference, qnn_llama.export(source, soc="cpu", output=folder / "bundle", **options)

    return export


@pytest.fixture
def copied(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")
