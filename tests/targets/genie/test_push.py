"""--push, through the real adb and adbd. A script stands in for genie-t2t-run, which is built for Android."""

import pytest

from qnn_llama.bundle import Bundle
from qnn_llama.targets.adb.device import HOME
from support.android import ARM, SKEL, fake_sdk
from support.phone import script

pytestmark = pytest.mark.adb
PROGRAM = "bin/aarch64-android/genie-t2t-run"
# Looks for what the real one loads, where the real one would, and repeats its prompt.
STAND_IN = """set -e
[ "$1 $3" = "-c --prompt_file" ]
for name in $(grep -oE '[a-z0-9_]+[.](bin|json)' "$2"); do [ -s "$name" ]; done
for name in Genie QnnHtp QnnSystem QnnHtpV75Stub QnnHtpNetRunExtensions; do
    [ -s "$LD_LIBRARY_PATH/lib$name.so" ]
done
[ -s "${ADSP_LIBRARY_PATH%%;*}/libQnnHtpV75Skel.so" ]
cat "$4"
"""


@pytest.fixture
def sdk(phone, legible, tmp_path):
    phone.set_properties(ARM)
    folder = fake_sdk(tmp_path / "qairt", Bundle(legible).manifest.qairt_version)
    for name in ("libGenie.so", "libQnnHtpNetRunExtensions.so"):
        (folder / "lib/aarch64-android" / name).write_text("library")
    (folder / PROGRAM).parent.mkdir(parents=True)
    script(folder / PROGRAM, STAND_IN)
    return folder


def test_a_pack_is_pushed_once_and_prompts_arrive_unchanged(phone, legible, sdk, pack, tmp_path):
    output, message = tmp_path / "my pack's", "'a' \"$(id)\" `b`;\n你好"
    code, out, _ = pack(legible, output, "--push", "--sdk", sdk, "--prompt", message)
    assert (code, out) == (0, f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n")
    (binary,) = phone.path(HOME / "genie").glob("my_pack_s*/*.bin")
    assert binary.read_bytes() == (output / binary.name).read_bytes()
    pushed = binary.stat().st_mtime_ns, binary.stat().st_ino
    assert "capital of France" in pack(legible, output, "--push", "--sdk", sdk)[1]
    assert (binary.stat().st_mtime_ns, binary.stat().st_ino) == pushed

    script(sdk / PROGRAM, "echo 'Could not create context from binary: err 1002' >&2; exit 3")
    code, out, err = pack(legible, output, "--push", "--sdk", sdk)
    assert (code, out) == (1, "")
    assert all(part in err for part in ("status 3", "err 1002", "--cache-bits 8"))


@pytest.mark.parametrize(
    ("properties", "missing", "reason"),
    [
        ({"ro.soc.model": "SM8550"}, None, "--soc SM8550"),
        ({"ro.product.cpu.abi": "x86_64"}, None, "--emulator"),
        ({}, PROGRAM, "genie-t2t-run is missing"),
        ({}, SKEL, "libQnnHtpV75Skel.so is missing"),
    ],
)
def test_the_phone_and_sdk_are_checked_first(
    phone, legible, sdk, pack, tmp_path, properties, missing, reason
):
    phone.set_properties(properties)
    if missing:
        (sdk / missing).unlink()
    code, _, err = pack(legible, tmp_path / "pack", "--push", "--sdk", sdk)
    assert (code, reason in err) == (1, True)
    assert not (tmp_path / "pack").exists()
