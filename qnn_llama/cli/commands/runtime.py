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
    target: Annotated[Literal["host", "android"], typer.Option(help="Where it will run.")] = "host",
    ndk: Annotated[str | None, typer.Option(help=f"{NDK_HELP} Default: ${NDK_VARIABLES[0]}.")] = None,
    libraries: Annotated[
        bool, typer.Option(help="Add ONNX Runtime and QNN, and for Android the Kotlin library.")
    ] = True,
) -> None:
    """Build qnn-chat and the C library, which run a pack with no Python."""
    from qnn_llama.targets.native import runtime

    if target == "host" and ndk:
        raise UsageError("--ndk is for Android. Add --target android, or leave it out.")
    if target == "android" and not (ndk := ndk or next(filter(None, map(os.getenv, NDK_VARIABLES)), None)):
        raise UsageError("Building for Android needs its NDK. Give the folder with --ndk.")
    folder = user_path(output)
    with Lines() as progress:
        runtime.build_runtime(folder, user_path(ndk) if ndk else None, progress, with_libraries=libraries)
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
