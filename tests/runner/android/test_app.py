"""From build-runtime to an app: the library for Android, the sample's APKs, and the sample under Robolectric.

The NDK, the SDK and the Maven packages of ONNX Runtime and QNN are stand-ins. The rest is what a user runs.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

import qnn_llama
from qnn_llama.bundle import pack
from qnn_llama.cli import main
from qnn_llama.targets.native import aar, libraries
from qnn_llama.targets.native.cargo import SOURCES
from support import gradle, kotlin, ndk
from support.native import need_programs, pack_for_app

pytestmark = pytest.mark.slow_build
WORK = Path(os.environ["CARGO_TARGET_DIR"]) / "android"
BUILDS = ("debug", "release")
CASES = re.findall(r"@Test fun `(.+)`", (kotlin.TESTS / "app/SampleTest.kt").read_text())
PACKAGES = {
    "onnxruntime-android": ["onnxruntime"],
    "onnxruntime-android-qnn": ["onnxruntime_providers_qnn"],
    "qnn-runtime": ["QnnHtp", "QnnSystem", "QnnHtpV73Stub", "QnnHtpV75Stub", "QnnHtpV79Stub"],
}
MANIFEST = """<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="other">
<uses-sdk android:minSdkVersion="24" /></manifest>"""
# Android's lint is slow. The debug build gets an ONNX Runtime of its own from another AAR.
ADDED_TO_THE_SAMPLE = """
android.lint.checkReleaseBuilds = false
dependencies { debugImplementation(files("other/onnxruntime-android.aar")) }
"""


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def elf(option, path):
    return output_of("readelf", "--wide", option, path)


def dynamic_symbols(path):
    """The names that it must find elsewhere, and those that it offers."""
    found = re.findall(r" (GLOBAL|WEAK) +\w+ +(\w+) (\w+)", elf("--dyn-syms", path))
    imports = {name for binding, section, name in found if (binding, section) == ("GLOBAL", "UND")}
    return imports, {name for _, section, name in found if section != "UND"}


def write_package(package, folder):
    name = package.split(":")[1]
    with zipfile.ZipFile(path := folder / f"{name}.aar", "w") as archive:
        archive.writestr("AndroidManifest.xml", MANIFEST)
        for library in (folder / f"lib{each}.so" for each in PACKAGES[name]):
            ndk.write_library(library, [])
            archive.writestr(f"jni/arm64-v8a/{library.name}", library.read_bytes())
            library.unlink()
            if version := re.search(r"V(\d+)Stub", library.name):
                archive.writestr(f"jni/arm64-v8a/{library.name.replace('Stub', 'Skel')}", f"v{version[1]}")
    return path


@pytest.fixture(scope="module")
def android_runtime(tmp_path_factory):
    need_programs("java", "mvn", installer="apt-get install default-jdk-headless maven")
    folder = tmp_path_factory.mktemp("android")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ndk.rust_environment() | {"CARGO_TARGET_DIR": str(WORK)}).items():
            patch.setenv(name, value)
        patch.setenv("PATH", str(ndk.RUST), prepend=os.pathsep)
        patch.setattr(libraries, "cache_folder", lambda: folder / "cache")
        patch.setattr(libraries, "_fetch", write_package)
        ndk.write_ndk(WORK / "ndk")  # at a new path, cargo would compile every crate again
        arguments = ["--target", "android", "--ndk", str(WORK / "ndk"), "--soc", "SM8650,SM8750,cpu"]
        with pytest.raises(SystemExit) as ended:
            main(["build-runtime", *arguments, "-o", str(folder / "runtime")])
    assert ended.value.code == 0, f"If the linker lacks a symbol, see {ndk.SYMBOLS}"
    return folder / "runtime"


@pytest.fixture(scope="module")
def built(android_runtime, tmp_path_factory):
    """The sample's build folder."""
    need_programs(gradle.GRADLE, "zipalign", "apksigner", installer=".ci/install-app-tools")
    folder = tmp_path_factory.mktemp("app")
    gradle.write_sdk(folder / "sdk")
    sample = shutil.copytree(kotlin.SAMPLE, folder / "sample", ignore=shutil.ignore_patterns("build", ".*"))
    (sample / "other").mkdir()
    write_package("other:onnxruntime-android", sample / "other")
    with (sample / "build.gradle.kts").open("a") as file:
        file.write(ADDED_TO_THE_SAMPLE)
    gradle.run(sample, folder / "sdk", f"-Pruntime={android_runtime}", "assembleDebug", "assembleRelease")
    return sample / "build"


def apk(built, build):
    return built / f"outputs/apk/{build}/qnn-llama-sample-{build}.apk"


def merged_manifest(built, build):
    return next(built.glob(f"intermediates/packaged_manifests/{build}/*/AndroidManifest.xml"))


@pytest.mark.parametrize("name", ["lib/libqnn_llama.so", "bin/qnn-chat"])
def test_it_needs_only_what_android_has_and_is_aligned_for_16_kb_pages(android_runtime, name):
    path, symbols = android_runtime / name, ndk.android_symbols()
    needed = re.findall(r"NEEDED.*\[(.+)\]", elf("--dynamic", path))
    imports, _ = dynamic_symbols(path)
    assert "malloc" in imports
    assert imports <= {symbol for library in needed for symbol in symbols[library]}
    assert set(re.findall(r"LOAD .* (0x\w+)", elf("--segments", path))) == {"0x4000"}


def test_the_compiler_has_no_warning(android_runtime):
    assert "warning" not in (WORK / "build.log").read_text()


@pytest.mark.parametrize("target", ["android_runtime", "runtime"])
def test_it_exports_the_header_and_jni_and_no_more(request, target):
    declared = set(re.findall(r"\b(qnn_llama_\w+)\(", (SOURCES / "include/qnn_llama.h").read_text()))
    _, exports = dynamic_symbols(request.getfixturevalue(target) / "lib/libqnn_llama.so")
    assert exports == declared | {"Java_qnn_llama_Native_exchange"}


def test_the_notices_name_the_crates_that_are_linked(android_runtime):
    crates, *texts = (android_runtime / "licenses/crates.txt").read_text().split("=" * 100)
    names = set(re.findall(r"^(\S+) \d", crates, re.M))
    assert {"llguidance", "tokenizers", "regex-syntax"} <= names
    assert not {"syn", "serde_derive", "windows-sys"} & names
    assert any("serde 1." in text and "Permission is hereby granted" in text for text in texts)


@pytest.mark.parametrize("build", BUILDS)
def test_the_apk_is_aligned_and_signed_and_the_library_adds_no_permission(built, build):
    output_of("zipalign", "-c", "4", apk(built, build))
    output_of("apksigner", "verify", apk(built, build))
    manifest = merged_manifest(built, build).read_text()
    own = (kotlin.SAMPLE / "src/main/AndroidManifest.xml").read_text()
    added = r'<(?:uses-permission|provider|service|receiver)\s+android:name="(.+?)"'
    assert re.findall(added, manifest) == re.findall(added, own) == ["android.permission.INTERNET"]
    assert 'android:name="libcdsprpc.so"' in manifest and 'android:extractNativeLibs="true"' in manifest


@pytest.mark.parametrize("build", BUILDS)
def test_the_apk_has_the_wanted_chips_with_their_skels_as_assets(built, build, android_runtime):
    root = zipfile.Path(apk(built, build))
    native, assets = root / "lib/arm64-v8a", root / aar.ASSETS
    assert {path.name for path in native.iterdir()} - {libraries.RUNTIME} == {
        *("libqnn_llama.so", aar.RENAMED_RUNTIME, libraries.PLUGIN),
        *(f"libQnn{name}.so" for name in ("Htp", "System", "HtpV75Stub", "HtpV79Stub")),
    }
    assert (native / "libqnn_llama.so").read_bytes() == (android_runtime / "lib/libqnn_llama.so").read_bytes()
    assert sorted(path.read_text() for path in (assets / "skels").iterdir()) == ["v75", "v79"]
    for notice in ("crates.txt", "qualcomm/Qualcomm_LICENSE.pdf", "onnxruntime/ThirdPartyNotices.txt"):
        assert (assets / "licenses" / notice).read_bytes() == (
            android_runtime / "licenses" / notice
        ).read_bytes()


def test_an_app_keeps_its_own_onnx_runtime_beside_ours(built, tmp_path):
    with zipfile.ZipFile(apk(built, "debug")) as archive:
        for name in (libraries.RUNTIME, aar.RENAMED_RUNTIME):
            path = archive.extract(f"lib/arm64-v8a/{name}", tmp_path)
            assert re.findall(r"SONAME.*\[(.+)\]", elf("--dynamic", path)) == [name]


def test_shrinking_keeps_the_names_that_jni_needs(built):
    mapping = (built / "outputs/mapping/release/mapping.txt").read_text()
    renamed = dict(re.findall(r"^(qnn\.llama\.\S+) -> (\S+):", mapping, re.M))
    assert renamed["qnn.llama.Session"] != "qnn.llama.Session"
    assert renamed["qnn.llama.Native"] == "qnn.llama.Native"
    with zipfile.ZipFile(apk(built, "release")) as archive:
        code = archive.read("classes.dex")
    for name in (b"exchange", b"hear", b"take"):
        assert bytes([len(name)]) + name + b"\0" in code  # as a dex file stores a string


def write_pack(source, folder, max_new_tokens):
    """Its replies take the likeliest token, and have no end token."""
    manifest = pack.Pack(shutil.copytree(source, folder)).manifest
    sampling = {"max_new_tokens": max_new_tokens}
    generation = dataclasses.replace(manifest.chat.generation, sampling=sampling | {"top_k": 1})
    chat = dataclasses.replace(manifest.chat, stop_ids=(), generation=generation)
    pack.write_pack_manifest(folder, dataclasses.replace(manifest, chat=chat))


@pytest.fixture(scope="module")
def robolectric(built, runtime, emulator_pack, cpu_bundle, tmp_path_factory):
    """What one JVM printed as it ran all the cases."""
    folder = tmp_path_factory.mktemp("robolectric")
    write_pack(emulator_pack, folder / "brief", 12)
    write_pack(pack_for_app(cpu_bundle, folder / "cpu"), folder / "endless", 10**9)
    with qnn_llama.load(folder / "brief", "npu") as model:
        (folder / "reply.txt").write_text(model.session().chat("Hi").text)
    environment = kotlin.install_library(runtime, folder / "app")
    (installed := folder / "app/jni/arm64-v8a").joinpath(libraries.RUNTIME).write_text("the app's own")
    (config := folder / "com/android/tools/test_config.properties").parent.mkdir(parents=True)
    config.write_text(
        f"android_merged_manifest={merged_manifest(built, 'debug')}\n"
        f"android_resource_apk={apk(built, 'debug')}\nandroid_custom_package=qnn.llama.sample\n"
    )
    (sample,) = built.glob("intermediates/built_in_kotlinc/debug/*/classes")
    properties = {
        "java.library.path": installed,
        "java.io.tmpdir": folder,
        "robolectric.offline": "true",
        "robolectric.usePreinstrumentedJars": "false",
        "robolectric.dependency.dir": kotlin.android_jar().parent,
    }
    options = [f"-D{name}={value}" for name, value in properties.items()]
    class_path = os.pathsep.join([str(folder), str(sample), kotlin.robolectric_class_path(folder)])
    return kotlin.junit(["tests.SampleTest"], len(CASES), class_path, options, folder, environment)


@pytest.mark.parametrize("name", CASES)
def test_the_sample(robolectric, name):
    kotlin.assert_passed(robolectric, "SampleTest", name)
