"""The licence notices that go with the libraries for Android, by their paths in a folder of notices."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qnn_llama.progress import Progress
from qnn_llama.targets.native.libraries import NOTICE, RUNTIME, package_notices

# Whose notices, and the wheel that has them in case the package for Android doesn't.
_WHEELS = {"onnxruntime": "onnxruntime", "qualcomm": "onnxruntime_qnn"}
_RULE = f"\n{'=' * 100}\n"


def library_notices(packages: Mapping[str, str], sdk: Path | None, progress: Progress) -> dict[str, bytes]:
    """Those in the Maven packages and the SDK, and those in the same projects' wheels where they are installed."""
    found: dict[str, dict[str, Path]] = {}
    for package, library in packages.items():
        owner = "onnxruntime" if library == RUNTIME else "qualcomm"
        own = {f"{package.split(':')[1]}/{path.name}": path for path in package_notices(package)}
        found.setdefault(owner, _in_wheel(_WHEELS[owner])).update(own)
    if sdk:
        found["qualcomm"] |= {f"qairt/{path.name}": path for path in _notices_in(sdk)}
    for owner in (owner for owner, paths in found.items() if not paths):
        progress.note(
            f"No licence notice for {owner} is on this host. Add those in the wheel of {_WHEELS[owner]} to your app."
        )
    return {
        f"{owner}/{name}": path.read_bytes() for owner, paths in found.items() for name, path in paths.items()
    }


def crate_notices(metadata: Mapping[str, Any]) -> bytes:
    """From `cargo metadata`. Crates with the same text share one copy of it."""
    lines = [
        "libqnn_llama.so holds Rust's standard library (MIT OR Apache-2.0), and code of these crates.",
        "",
    ]
    users: dict[str, list[str]] = {}
    for crate in sorted(_linked_crates(metadata), key=lambda crate: (crate["name"], crate["version"])):
        name = f"{crate['name']} {crate['version']}"
        facts = (name, crate["license"], *crate["authors"], crate["repository"])
        lines.append(", ".join(filter(None, facts)))
        for path in _notices_in(Path(crate["manifest_path"]).parent):
            users.setdefault(path.read_text("utf-8", "replace").strip(), []).append(name)
    texts = (f"{', '.join(names)}:\n\n{text}\n" for text, names in users.items())
    return _RULE.join(["\n".join(lines), *texts]).encode()


def _linked_crates(metadata: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Not those that only run during the build."""
    crates = {crate["id"]: crate for crate in metadata["packages"]}
    needs = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    reached = [metadata["resolve"]["root"]]
    for each in reached:
        for need in needs[each]:
            crate = crates[need["pkg"]]
            is_macro = any("proc-macro" in target["kind"] for target in crate["targets"])
            is_normal = any(use["kind"] is None for use in need["dep_kinds"])
            if is_normal and not is_macro and crate["id"] not in reached:
                reached.append(crate["id"])
                yield crate


def _in_wheel(name: str) -> dict[str, Path]:
    spec = find_spec(name)
    paths = _notices_in(Path(spec.origin).parent) if spec and spec.origin else []
    return {path.name: path for path in paths}


def _notices_in(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if NOTICE.fullmatch(path.name) and path.is_file()]
