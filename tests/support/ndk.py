"""Links for Android with no NDK, which no package registry serves. What it links can be inspected, but not run."""

import re
import shlex
import subprocess
from pathlib import Path

import yaml

from qnn_llama.targets.native.cargo import ANDROID_API, ANDROID_TARGET
from support.native import need_programs
from support.phone import script

RUST = Path("/usr/local/lib/qnn-llama-rust/bin")  # the oldest release that the crate supports
GCC = "aarch64-linux-gnu-gcc"
SYMBOLS = Path(__file__).parents[1] / "runner/android/app/symbols.yaml"


def rust_environment():
    need_programs(RUST / "cargo", installer=".ci/install-rust-targets")
    return {"RUSTC": str(RUST / "rustc"), "CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER": "cc"}


def android_symbols():
    """By library: those in symbols.yaml, and those that Rust's standard library got from a real NDK."""
    symbols = {library: set(names.split()) for library, names in yaml.safe_load(SYMBOLS.read_text()).items()}
    (std,) = RUST.parent.glob(f"lib/rustlib/{ANDROID_TARGET}/lib/libstd-*.so")
    text = subprocess.check_output(["readelf", "--wide", "--dyn-syms", "--version-info", std], text=True)
    for library, version in re.findall(r"File: (\S+) .*\n.*Name: LIBC .*Version: (\d+)", text):
        symbols[library] |= set(re.findall(rf"GLOBAL .* UND (\w+)@LIBC \({version}\)", text))
    return symbols


def write_library(path, symbols):
    """For arm64, with an empty function for each symbol."""
    need_programs(GCC)
    code = "".join(f".globl {name}\n.type {name}, %function\n{name}: ret\n" for name in sorted(symbols))
    kind = ["-c"] if path.suffix == ".a" else ["-shared", "-nostdlib", f"-Wl,-soname,{path.name}"]
    subprocess.run([GCC, *kind, "-xassembler", "-", "-o", path], input=code, text=True, check=True)


def write_ndk(folder):
    """Its libraries have only android_symbols(), and its linker refuses any other."""
    programs, libraries = folder / "toolchains/llvm/prebuilt/linux-x86_64/bin", folder / "lib"
    for each in (programs, libraries):
        each.mkdir(parents=True, exist_ok=True)
    for library, symbols in android_symbols().items():
        write_library(libraries / library, symbols)
    lld = RUST.parent / "lib/rustlib/x86_64-unknown-linux-gnu/bin/gcc-ld"
    # As in NDK r26 and r27, pages have 4 KB unless the build says otherwise. A program has no start files.
    options = "-Wl,-z,max-page-size=4096,--no-undefined,--error-limit=0,--entry=main"
    command = [GCC, "-fuse-ld=lld", f"-B{lld}", "-nostdlib", f"-L{libraries}", options]
    script(programs / f"{ANDROID_TARGET}{ANDROID_API}-clang", f'exec {shlex.join(command)} "$@"')
