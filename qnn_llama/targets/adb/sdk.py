"""The QNN libraries that a phone needs, from Qualcomm's Maven package or from the user's QAIRT SDK."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from qnn_llama.bundle.chips import CPU, Chip
from qnn_llama.targets.adb.device import DeviceError, quoted
from qnn_llama.targets.native.libraries import ANDROID_QAIRT

GET_SDK = "Qualcomm's Software Center has it as Qualcomm AI Runtime Community Edition."
# Where vendors keep the DSP's system libraries, which the skel needs.
_DSP_FOLDERS = ("/vendor/lib/rfsa/adsp", "/vendor/dsp/cdsp", "/system/lib/rfsa/adsp", "/dsp")


def sdk_version(sdk: Path) -> str:
    # Not with PyYAML, which Windows on Arm may lack.
    with suppress(OSError):
        text = (sdk / "sdk.yaml").read_text("utf-8", errors="replace")
        if found := re.search(r"""^version *: *["']?(\d+\.\d+[\w.]*)""", text, re.MULTILINE):
            return found[1]
    raise DeviceError(f"{sdk} isn't a QAIRT SDK: it has no sdk.yaml with a version. {GET_SDK}")


def check_release(sdk: Path | None, compiled_with: str) -> None:
    version = sdk_version(sdk) if sdk else ANDROID_QAIRT
    if _release(version) < _release(compiled_with):
        raise DeviceError(
            f"The phone's libraries would come from QAIRT {version} ({sdk or 'the Maven package'}), which can't "
            f"load binaries compiled with QAIRT {compiled_with}. Use an SDK at least that new. {GET_SDK}"
        )


def agent_libraries(agent: Path, sdk: Path | None, chip: Chip, compiled_with: str) -> list[Path]:
    """All that the agent loads on this chip. `agent` is the folder that build-agent made."""
    onnx_runtime = sorted(agent.glob("libonnxruntime*.so"))
    if chip == CPU:
        return onnx_runtime
    if sdk:
        return onnx_runtime + phone_libraries(sdk, chip, compiled_with)
    check_release(None, compiled_with)
    libraries = [agent / name for name in _library_names(chip)]
    if missing := next((path.name for path in libraries if not path.is_file()), None):
        raise DeviceError(
            f"Qualcomm's Maven package has no {missing}, which {chip} needs. Run `qnn-llama build-agent` with "
            f"--sdk, and a QAIRT SDK that has lib/hexagon-v{chip.hexagon}. {GET_SDK}"
        )
    return onnx_runtime + libraries


def phone_libraries(sdk: Path, chip: Chip, compiled_with: str) -> list[Path]:
    """All of one release, no older than the compiler's, or QNN would fail with error 1008 or 5000."""
    version, hexagon = sdk_version(sdk), chip.hexagon
    check_release(sdk, compiled_with)
    android, dsp = sdk / "lib" / "aarch64-android", sdk / "lib" / f"hexagon-v{hexagon}" / "unsigned"
    libraries = [(dsp if name.endswith("Skel.so") else android) / name for name in _library_names(chip)]
    for library in libraries:
        if not library.is_file():
            raise DeviceError(
                f"{library} is missing, and {chip} needs it. Unpack the whole SDK again, or if QAIRT {version} "
                f"has no Hexagon v{hexagon}, use a later one."
            )
        # A link may lead into another release.
        home = next((folder for folder in library.resolve().parents if (folder / "sdk.yaml").is_file()), sdk)
        if sdk_version(home) != version:
            raise DeviceError(
                f"{library.name} is from QAIRT {sdk_version(home)} ({home}), and the other libraries from "
                f"{version}. Stub and skel must be of one release: unpack the whole SDK again."
            )
    return libraries


def library_paths(folder: PurePosixPath) -> str:
    """Shell assignments that put the pushed libraries before any that came with the phone."""
    dsp = ";".join([str(folder), *_DSP_FOLDERS])  # the DSP's loader splits at semicolons, not colons
    return f"LD_LIBRARY_PATH={quoted(folder)} ADSP_LIBRARY_PATH={quoted(dsp)}"


def _library_names(chip: Chip) -> list[str]:
    parts = ("Htp", "System", f"HtpV{chip.hexagon}Stub", f"HtpV{chip.hexagon}Skel")
    return [f"libQnn{part}.so" for part in parts]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
