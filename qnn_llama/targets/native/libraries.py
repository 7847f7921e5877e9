"""ONNX Runtime, its QNN plugin and Qualcomm's libraries: from their wheels for this host, from Maven for Android."""

import platform
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from qnn_llama.errors import UnsupportedHost
from qnn_llama.files import cache_folder, replacing_folder
from qnn_llama.htp.libraries import library_folder
from qnn_llama.progress import Progress

RUNTIME, PLUGIN = "libonnxruntime.so", "libonnxruntime_providers_qnn.so"
ANDROID_QAIRT = "2.51.0"
# Each package, and a library that it must hold.
CPU_PACKAGE = {"com.microsoft.onnxruntime:onnxruntime-android:1.29.0": RUNTIME}
ONNX_PACKAGES = CPU_PACKAGE | {"com.qualcomm.qti:onnxruntime-android-qnn:2.7.0": PLUGIN}
QNN_PACKAGE = {f"com.qualcomm.qti:qnn-runtime:{ANDROID_QAIRT}": "libQnnHtp.so"}
# Not the compiler, nor the GPU's and the CPU's back ends: only what loads a finished binary on the NPU.
_NEEDED = re.compile(
    r"libonnxruntime(_providers_\w+)?\.so|libQnn(System|Htp(V\d+(Stub|Skel))?)\.so|libqnnhtpv\d+\.cat"
)
NOTICE = re.compile(
    r"(\w+[_-]|ThirdParty|un)?(licen[cs]e|notices?|copying|copyright)([._-].*)?", re.IGNORECASE
)
_NOTICES_FOLDER = "notices"


def host_libraries() -> dict[str, Path]:
    """By their paths from the folder that is to hold them."""
    runtime, plugin = _package("onnxruntime"), _package("onnxruntime_qnn")
    if sys.platform == "win32":
        return _windows_libraries(runtime, plugin)
    qnn = library_folder() if platform.machine() == "x86_64" else plugin
    libraries = {path.name: path for path in sorted(qnn.iterdir()) if _NEEDED.fullmatch(path.name)}
    libraries |= {RUNTIME: next(runtime.glob(f"capi/{RUNTIME}.*")), PLUGIN: plugin / PLUGIN}
    # The wheel's libraries look for its C++ runtime in a folder of this name, beside their own.
    bundled = plugin.with_name(f"{plugin.name}.libs")
    return libraries | {f"../{bundled.name}/{path.name}": path for path in sorted(bundled.glob("*"))}


def android_libraries(packages: dict[str, str], progress: Progress) -> list[Path]:
    """Fetched once, by Maven, so that the user's own mirror and proxy settings hold."""
    folders = {package: _folder(package) for package in packages}
    for package, folder in folders.items():
        if not (folder / _NOTICES_FOLDER).is_dir():
            with replacing_folder(folder) as scratch:
                progress.note(f"Fetching {package}")
                _unpack(_fetch(package, scratch), scratch)
                if not (scratch / packages[package]).is_file():
                    raise UnsupportedHost(
                        f"{package} has no {packages[package]} for arm64. Upgrade qnn-llama."
                    )
    return [path for folder in folders.values() for path in sorted(folder.glob("lib*"))]


def package_notices(package: str) -> list[Path]:
    """The licence notices in a package that android_libraries has fetched."""
    return sorted((_folder(package) / _NOTICES_FOLDER).iterdir())


def _folder(package: str) -> Path:
    return cache_folder() / "android" / package.replace(":", "_")


def _windows_libraries(runtime: Path, plugin: Path) -> dict[str, Path]:
    qnn = plugin / "libs" / "amd64" if platform.machine() == "AMD64" else plugin
    if not (qnn / "QnnHtp.dll").is_file():
        raise UnsupportedHost(
            "This is an x64 Python on Windows on Arm, with x64 libraries. Install qnn-llama in a Python for ARM64."
        )
    paths = [runtime / "capi" / "onnxruntime.dll", *sorted(qnn.iterdir())]
    as_on_linux = {path: re.sub(r"(.*)\.dll", r"lib\1.so", path.name) for path in paths}
    return {path.name: path for path in paths if _NEEDED.fullmatch(as_on_linux[path])}


def _package(name: str) -> Path:
    spec = find_spec(name) if sys.platform in ("linux", "win32") else None
    if not (spec and spec.origin):
        raise UnsupportedHost(
            f"The runtime for this host needs Linux or Windows, with {name} installed. Elsewhere, use "
            "--target android."
        )
    return Path(spec.origin).parent


def _fetch(package: str, folder: Path) -> Path:
    if not (maven := shutil.which("mvn")):
        raise UnsupportedHost(f"Fetching {package} needs Maven, and mvn isn't on the PATH. Install it.")
    command = [maven, "--batch-mode", "dependency:copy", f"-Dartifact={package}:aar", "-DoutputDirectory=."]
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    archive = next(folder.glob("*.aar"), None)
    if done.returncode or not archive:
        errors = re.findall(r"\[ERROR\] (.+)", done.stdout) or [done.stderr.strip()]
        raise UnsupportedHost(
            f"Maven couldn't fetch {package}: {errors[0]}\nCheck the network, and try again."
        )
    return archive


def _unpack(archive: Path, folder: Path) -> None:
    (folder / _NOTICES_FOLDER).mkdir()
    with zipfile.ZipFile(archive) as opened:
        for member in (PurePosixPath(item.filename) for item in opened.infolist() if not item.is_dir()):
            if member.parent.name == "arm64-v8a" and _NEEDED.fullmatch(member.name):
                (folder / member.name).write_bytes(opened.read(str(member)))
            elif NOTICE.fullmatch(member.name):
                (folder / _NOTICES_FOLDER / member.name).write_bytes(opened.read(str(member)))
    archive.unlink()
