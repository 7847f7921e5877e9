"""Runs Android's Gradle plugin with no Android SDK, which no package registry serves."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

from support import kotlin
from support.native import unavailable

GRADLE = Path("/usr/local/lib/qnn-llama-gradle/bin/gradle")
API, BUILD_TOOLS = 36, "36.0.0"
# The plugin brings its own aapt2, D8 and R8, and only looks whether these exist.
TOOLS = (
    "aapt",
    "aapt2",
    "aidl",
    "dexdump",
    "split-select",
    "zipalign",
    "llvm-rs-cc",
    "core-lambda-stubs.jar",
)
# The real android.jar has no private members, which in ours name these classes.
R8_RULES = "".join(f"-dontwarn {name}.**\n" for name in ("com.android.internal", "jdk.internal", "sun"))
_NOT_SERVED = r"Plugin \[id: .* was not found|Could not (find|resolve|download) com\.android\..*"
PROPERTIES = """
android.builder.sdkDownload=false
kotlin.compiler.execution.strategy=in-process
org.gradle.jvmargs=-Xmx3g -XX:TieredStopAtLevel=1 -XX:+UseParallelGC
"""


def write_sdk(folder):
    """Its android.jar has Android 12's classes, whatever level it claims. So it proves nothing about API levels."""
    platform, tools = folder / f"platforms/android-{API}", folder / f"build-tools/{BUILD_TOOLS}"
    for each in (platform, tools, folder / "platform-tools"):
        each.mkdir(parents=True)
    (platform / "source.properties").write_text(f"AndroidVersion.ApiLevel={API}\nPkg.Revision=1\n")
    (platform / "build.prop").write_text(f"ro.build.version.sdk={API}\n")
    (tools / "source.properties").write_text(f"Pkg.Revision={BUILD_TOOLS}\n")
    (folder / "platform-tools/source.properties").write_text(f"Pkg.Revision={BUILD_TOOLS}\n")
    for name in TOOLS:
        zipfile.ZipFile(tools / name, "w").close()
    java_base = Path(shutil.which("java")).resolve().parents[1] / "jmods/java.base.jmod"
    if not java_base.is_file():
        unavailable(f"needs a JDK that has {java_base}")
    android = ("android/", "org/json/", "org/xmlpull/", "dalvik/", "resources.arsc", "AndroidManifest.xml")
    sources = [
        (kotlin.android_jar(), "", android),
        (java_base, "classes/", ("classes/java/", "classes/javax/")),
    ]
    with zipfile.ZipFile(platform / "android.jar", "w") as jar:
        for path, root, wanted in sources:
            with zipfile.ZipFile(path) as source:
                for name in source.namelist():
                    if name.startswith(wanted) and not name.endswith("/"):
                        jar.writestr(zipfile.ZipInfo(name.removeprefix(root)), source.read(name))


def run(project, sdk, *arguments):
    """It changes the project, so give it a copy."""
    (project / "gradle.properties").write_text(PROPERTIES)
    (project / "stand-in.pro").write_text(R8_RULES)
    with (project / "build.gradle.kts").open("a") as file:
        file.write('android.defaultConfig.proguardFile("stand-in.pro")\n')
    done = subprocess.run(
        [GRADLE, "--no-daemon", "--console=plain", "--project-dir", project, *arguments],
        env=os.environ | {"ANDROID_HOME": str(sdk), "ANDROID_USER_HOME": str(project / ".android")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode and (lack := re.search(_NOT_SERVED, done.stdout)):
        unavailable(f"needs Android's Gradle plugin and its tools from a Maven repository: {lack[0]}")
    assert done.returncode == 0, done.stdout
