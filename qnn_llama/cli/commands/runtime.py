"""qnn-llama build-runtime and build-agent: compiling what runs on a device."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from qnn_llama.cli.commands.doctor import Sdk
from qnn_llama.cli.output import Lines
from qnn_llama.errors import UsageError
from qnn_llama.files import user_path

NDK_VARIABLES = ["ANDROID_NDK_ROOT", "ANDROID_NDK_HOME"]
NDK_HELP = "The folder of the Android NDK."


def build_runtime(
    output: Annotated[str, typer.Option("--output", "-o", help="The folder for bin/, include/ and lib/.")],
    target: Annotated[
        Literal["host", "jvm", "android"],
        typer.Option(help="Where it will run. jvm is this host, with the Kotlin library as a jar."),
    ] = "host",
    ndk: Annotated[str | None, typer.Option(help=f"{NDK_HELP} Default: ${NDK_VARIABLES[0]}.")] = None,
    libraries: Annotated[
        bool, typer.Option(help="Add ONNX Runtime and QNN, and for Android the Kotlin library.")
    ] = True,
    soc: Annotated[
        list[str] | None,
        typer.Option(
            help="The chips that the app is for, such as SM8650,SM8750, or cpu alone. Default: all."
        ),
    ] = None,
    sdk: Annotated[
        str | None,
        typer.Option(help="A QAIRT SDK, to use in place of Qualcomm's Maven package. Needs --soc."),
    ] = None,
) -> None:
    """Build qnn-chat and the C library, which run a pack with no Python."""
    from qnn_llama.bundle.chips import CPU, find_chip
    from qnn_llama.targets.adb.sdk import phone_libraries
    from qnn_llama.targets.native import runtime
    from qnn_llama.targets.native.libraries import ANDROID_QAIRT

    for name, value in {"--ndk": ndk, "--soc": soc, "--sdk": sdk}.items():
        if value and target != "android":
            raise UsageError(f"{name} is for Android. Add --target android, or leave it out.")
    if (soc or sdk) and not libraries:
        raise UsageError("--soc and --sdk choose among the libraries. Leave them out, or --no-libraries.")
    if sdk and not soc:
        raise UsageError("An SDK has libraries for many chips. Name those that the app is for with --soc.")
    if target == "android" and not (ndk := ndk or next(filter(None, map(os.getenv, NDK_VARIABLES)), None)):
        raise UsageError("Building for Android needs its NDK. Give the folder with --ndk.")
    chips = [find_chip(name) for names in soc or () for name in names.split(",")]
    source = None
    if sdk:
        if not (npus := [chip for chip in chips if chip != CPU]):
            raise UsageError(
                "The CPU needs nothing of an SDK. Leave out --sdk, or add a Snapdragon to --soc."
            )
        paths = [path for chip in npus for path in phone_libraries(user_path(sdk), chip, ANDROID_QAIRT)]
        source = runtime.Sdk(user_path(sdk), paths)
    folder, ndk_folder = user_path(output), user_path(ndk) if ndk else None
    with Lines() as progress:
        runtime.build_runtime(
            folder,
            ndk_folder,
            progress,
            with_libraries=libraries,
            chips=chips,
            sdk=source,
            with_jar=target == "jvm",
        )
    print(folder)


def build_agent(
    ndk: Annotated[Path | None, typer.Option(envvar=NDK_VARIABLES, help=NDK_HELP)] = None,
    sdk: Sdk = None,
    host: Annotated[bool, typer.Option("--host", help="Build for this host and the HTP emulator.")] = False,
) -> None:
    """Build the program that --engine adb runs on the phone."""
    from qnn_llama.targets.adb.build import build_for_android, host_agent

    with Lines() as progress:
        if host:
            print(host_agent(progress))
        elif ndk:
            print(build_for_android(ndk, sdk, progress))
        else:
            raise UsageError("Give --ndk to build for a phone, or --host to build for this machine.")
