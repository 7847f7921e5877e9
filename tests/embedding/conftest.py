from functools import cache
from types import SimpleNamespace

import pytest

from support.embedders import MODELS, quick_export


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By name: the checkpoint's folder, and sentence-transformers' model. Don't change them."""

    @cache
    def save(name):
        folder = tmp_path_factory.mktemp("embedder")
        return SimpleNamespace(folder=folder, reference=MODELS[name](folder))

    return save


@pytest.fixture(scope="session")
def exported(saved, tmp_path_factory):
    """By name and chip, with a shard for each layer."""

    @cache
    def export(name, soc="cpu"):
        output = tmp_path_factory.mktemp("embedder") / "bundle"
        return quick_export(saved(name).folder, soc=soc, shards=2, output=output)

    return export
