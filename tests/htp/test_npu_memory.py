"""Our count of the NPU's memory, against what QNN logs as ONNX Runtime's real plugin loads the binaries."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.npu_memory import npu_bytes
from qnn_llama.evaluation.report.summary import summarize_pack
from qnn_llama.progress import Progress
from qnn_llama.targets.app.packing import write_pack

pytestmark = pytest.mark.htp

# QNN can't load shared weights here. It prints its count first, and then the process crashes.
LOAD = """
import sys, onnxruntime, onnxruntime_qnn as plugin
onnxruntime.set_default_logger_severity(0)
onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
options = onnxruntime.SessionOptions()
options.log_severity_level = 0
options.add_provider_for_devices(devices[:1], {"backend_path": plugin.get_qnn_htp_path()})
onnxruntime.InferenceSession(sys.argv[1], options, enable_fallback=False)
"""


def logged_bytes(pack, binary):
    command = [sys.executable, "-c", LOAD, pack.file(binary.wrappers[0].file)]
    log = subprocess.run(command, capture_output=True, check=False, cwd=pack.path.parent).stderr
    assert log.count(b"estimated PD size ~") == len(binary.graphs)
    return int(re.findall(rb"Setting context \d+ reserved space to (\d+)", log)[0])


@pytest.mark.parametrize("shared", [True, False])
def test_the_count_is_qnns(bundle, tmp_path, shared):
    opened = Bundle(bundle)
    pack = write_pack(opened, tmp_path / "pack", [opened.chip], None, not shared, Progress())
    binaries = pack.manifest.binaries
    assert {binary.shared_weights for binary in binaries} == {shared}
    logged = [logged_bytes(pack, binary) for binary in binaries]
    assert [binary.npu_bytes for binary in binaries] == pytest.approx(logged, rel=0.003)
    assert summarize_pack(pack)["npu_memory_bytes"] == pytest.approx(sum(logged), rel=0.003)

    # Earlier releases recorded no count.
    older = [
        npu_bytes(replace(b, npu_bytes=0), pack.manifest.files[b.file].size, pack.plan) for b in binaries
    ]
    assert older == pytest.approx(logged, rel=0.03)
