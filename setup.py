"""Package list and folder mapping. Metadata and tool settings are in pyproject.toml."""

from setuptools import find_packages, setup

# These top-level names belong to other projects on PyPI, so ours install inside qnn_llama.
NESTED = ("quantizers", "runner")

# The crate's sources, for build-runtime and build-agent. Its build folder and lock file stay out.
NATIVE = (
    "native/Cargo.toml",
    "native/build.rs",
    "native/include/*.h",
    "native/src/**/*.rs",
    "native/src/**/*.json",
    "native/examples/**/*.rs",
)
ANDROID = ("android/library/*.*", "android/library/src/**/*.kt")

packages = find_packages(
    include=["qnn_llama", "qnn_llama.*"], exclude=[f"qnn_llama.{name}*" for name in NESTED]
)
packages += [f"qnn_llama.{name}" for name in find_packages(include=[f"{name}*" for name in NESTED])]

setup(
    packages=packages,
    package_dir={"qnn_llama": "qnn_llama"} | {f"qnn_llama.{name}": name for name in NESTED},
    package_data={
        "qnn_llama": ["py.typed"],
        "": ["*.jinja", "*.yaml", "texts/*", *NATIVE, *ANDROID],
    },
)
