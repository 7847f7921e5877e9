import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import qnn_llama
from qnn_llama.htp.libraries import host_problem
from support import tiny
from support.native import emulator_pack, runtime, stand_in  # noqa: F401 (fixtures)
from support.phone import phone, running_phone  # noqa: F401 (fixtures)
from support.seeing import seeing_export  # noqa: F401 (a fixture)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that load ONNX Runtime themselves
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Tiny models gain nothing from threads, and lose much when another process has the cores.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def reference():
    """The tiny Llama, as transformers runs it."""
    return tiny.tiny_model()


@pytest.fixture(scope="session")
def checkpoint(reference, tmp_path_factory):
    """The tiny Llama's folder."""
    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"), reference)


def pytest_runtest_setup(item):
    """A host that can't compile skips those tests, but CI may not."""
    if item.get_closest_marker("htp"):
        require_htp()


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """The tiny Llama's 16a8w bundle: widths 1, 16 and 32, in contexts of 64 and 256. Don't change it."""
    require_htp()
    output = tmp_path_factory.mktemp("bundle") / "tiny"
    return qnn_llama.export(checkpoint, soc="SM8650", context=(64, 256), prefill=32, output=output)


@pytest.fixture(scope="session")
def cpu_bundle(checkpoint, tmp_path_factory):
    """The same for cpu alone. Don't change it."""
    output = tmp_path_factory.mktemp("cpu_bundle") / "tiny"
    return qnn_llama.export(checkpoint, soc="cpu", context=(64, 256), prefill=32, output=output)


def require_htp():
    if problem := host_problem():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Qualcomm's compiler can't run: {problem}")
