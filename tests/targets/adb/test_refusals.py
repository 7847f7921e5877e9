"""An arm64 phone: what is refused beforehand, what is pushed, and what QNN's errors become."""

import json
import shutil

import pytest

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.errors import EngineError
from qnn_llama.progress import Progress
from qnn_llama.runner.remote.qnn_errors import explain_log
from qnn_llama.targets.adb.checks import Phone, check_chip, check_memory, memory_bytes
from qnn_llama.targets.adb.device import HOME, DeviceError, find_device
from support.android import ARM, SKEL, STUB, fake_agent, fake_sdk
from support.phone import script

pytestmark = pytest.mark.adb


class Notes(Progress, list):
    note = list.append


@pytest.fixture
def sdk(phone, bundle, tmp_path, monkeypatch):
    """The phone is an arm64 with nothing pushed, and the agent is built with this SDK."""
    phone.set_properties(ARM)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = fake_sdk(tmp_path / "qairt", Bundle(bundle).manifest.qairt_version)
    fake_agent(folder, "exit 1")
    home, kept = phone.path(HOME), tmp_path / "kept"
    home.mkdir(exist_ok=True)
    home.rename(kept)  # spares the other tests a push of the emulator
    yield folder
    shutil.rmtree(home, ignore_errors=True)
    kept.rename(home)


def refusal(phone, bundle):
    with pytest.raises(DeviceError) as raised:
        qnn_llama.load(bundle, "adb")
    assert not phone.path(HOME).exists()
    return str(raised.value)


def test_another_snapdragon_is_refused_with_the_command_that_recompiles(phone, bundle, sdk):
    phone.set_properties({"ro.soc.model": "SM8550"})
    message = refusal(phone, bundle)
    assert "SM8650 (Snapdragon 8 Gen 3)" in message
    assert "SM8550 (Snapdragon 8 Gen 2)" in message
    assert f"`qnn-llama export {bundle} --soc SM8550 -o {bundle}-SM8550`" in message


def test_an_exynos_is_refused(phone, bundle, sdk):
    phone.set_properties({"ro.soc.manufacturer": "Samsung", "ro.soc.model": "s5e9945"})
    message = refusal(phone, bundle)
    assert all(part in message for part in ("SM8650", "Samsung s5e9945", "qnn-llama export"))


def test_32_bit_android_is_refused(phone, bundle, sdk):
    phone.set_properties({"ro.product.cpu.abi": "armeabi-v7a"})
    assert "armeabi-v7a" in refusal(phone, bundle)


@pytest.mark.parametrize(("soc", "warnings"), [("SM8650-AB", 0), ("sm8650P", 0), ("", 1)])
def test_variants_of_the_chip_pass_and_an_unnamed_one_warns(phone, bundle, soc, warnings):
    phone.set_properties({"ro.soc.model": soc})
    check_chip(Phone.ask(find_device()), Bundle(bundle).chip, bundle, notes := Notes())
    assert len(notes) == warnings


def test_a_model_beyond_the_phones_memory_is_refused(phone, bundle, sdk):
    script(
        phone.root / "system/bin/cat",
        'case $1 in /proc/meminfo) set /props/memory;; esac; exec /bin/cat "$@"',
    )
    phone.set_properties({"memory": "MemTotal:     64 kB\nMemAvailable:    32 kB\n"})
    assert "16a4w_block" in refusal(phone, bundle)
    assert memory_bytes(find_device()) == (65536, 32768)
    check_memory(Phone.ask(find_device()), 40_000, notes := Notes())
    assert "Close apps" in notes[0]


def test_an_agent_that_isnt_built_gets_the_command(phone, bundle, sdk, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    assert "qnn-llama build-agent --ndk" in refusal(phone, bundle)


def test_libraries_older_than_the_compiler_are_refused_with_both_versions(phone, bundle, sdk):
    fake_sdk(sdk, "2.9.0")  # older, though it sorts later as text
    message = refusal(phone, bundle)
    assert "QAIRT 2.9.0" in message
    assert f"QAIRT {Bundle(bundle).manifest.qairt_version}" in message


def test_stub_and_skel_of_different_releases_are_refused_with_both_versions(phone, bundle, sdk, tmp_path):
    fake_sdk(sdk, "2.60.0")
    (sdk / SKEL).unlink()
    (sdk / SKEL).symlink_to(fake_sdk(tmp_path / "other", "2.58.0") / SKEL)
    message = refusal(phone, bundle)
    assert all(part in message for part in ("libQnnHtpV75Skel.so", "2.58.0", "2.60.0"))


@pytest.mark.parametrize("library", [SKEL, STUB])
def test_a_missing_library_is_named(phone, bundle, sdk, library):
    (sdk / library).unlink()
    assert f"{sdk / library} is missing" in refusal(phone, bundle)


def test_a_phone_gets_the_shared_binaries_and_one_releases_libraries(phone, bundle, sdk):
    fake_agent(sdk, 'printf "%s\\n" "$PWD" "$LD_LIBRARY_PATH" "$ADSP_LIBRARY_PATH" > /tmp/started')
    runtime = HOME / "runtime"
    phone.path(runtime).mkdir(parents=True)
    phone.path(runtime / "libQnnHtpV75Skel.so").write_text("2.28.0")  # as an earlier experiment left it
    with pytest.raises(EngineError):
        qnn_llama.load(bundle, "adb")

    manifest = Bundle(bundle).manifest
    folder, libraries, dsp_libraries = phone.path("/tmp/started").read_text().splitlines()
    assert libraries == dsp_libraries.split(";")[0] == str(runtime)
    assert ":" not in dsp_libraries
    assert [path.read_text() for path in phone.path(runtime).glob("*.so")] == [manifest.qairt_version] * 4
    for binary in manifest.binaries:
        pushed = phone.path(folder) / "SM8650" / f"{binary.stage.name}.bin"
        assert pushed.read_bytes() == (bundle / binary.file).read_bytes()


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("<E> Failed to map weights buffer to device! err: 1002", "--cache-bits 8"),
        ("Failed to create device. Error: QNN_DEVICE_ERROR_INVALID_CONFIG: x", "libQnnHtpV75Skel.so"),
        ("Failed to create device_handle for Backend ID 6, error=14001", "libQnnHtpV75Skel.so"),
        ("<E> Unable to load Remote symbols 1008", "different QAIRT releases"),
        ("Can't create context from binary. Error 5000.", "older than the compiler"),
        ("<E> Failed to create context from binary with err 0x138d", "another chip"),
    ],
)
def test_qnns_errors_are_explained_with_the_raw_line_kept(phone, bundle, sdk, line, advice):
    fake_agent(sdk, f"echo {json.dumps(line)} >&2; exit 1")
    with pytest.raises(EngineError) as raised:
        qnn_llama.load(bundle, "adb")
    assert advice in str(raised.value)
    assert line in str(raised.value)


def test_numbers_that_arent_errors_get_no_advice():
    assert explain_log("read 1002 bytes of 5000, error 7") == []
