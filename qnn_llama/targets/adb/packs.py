"""The packs that the adb engine makes of bundles, which the user's cache folder keeps for the next load."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import MANIFEST
from qnn_llama.bundle.pack import FORMAT_VERSION, Pack
from qnn_llama.errors import BundleError
from qnn_llama.files import cache_folder, sha256
from qnn_llama.progress import Progress
from qnn_llama.targets.app.packing import write_pack

KEPT_PACKS = 2  # enough to compare two models by turns


@contextmanager
def cached_pack(bundle: Bundle, emulator: bool, progress: Progress) -> Iterator[Pack]:
    """For the bundle's current chip. No other process deletes it inside the block. Its adapters may be out of date."""
    (home := cache_folder() / "packs").mkdir(parents=True, exist_ok=True)
    times = [(bundle.path / name).stat().st_mtime_ns for name in bundle.manifest.files]
    release = (version("qnn-llama"), FORMAT_VERSION)
    identity = (release, bundle.chip.name, emulator, sha256(bundle.path / MANIFEST), times)
    folder = home / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    with FileLock(home.with_suffix(".lock")), ExitStack() as stack:
        others = sorted(set(home.iterdir()) - {folder}, key=lambda path: path.stat().st_mtime, reverse=True)
        for other in others[KEPT_PACKS - 1 :]:
            shutil.rmtree(other, ignore_errors=True)
        pack = None
        with suppress(BundleError):
            pack = Pack(folder)
        if pack is None:
            shutil.rmtree(folder, ignore_errors=True)
            if not all(map(bundle.is_intact, bundle.manifest.files)):
                # verify runs a damaged bundle. Its pack gets fresh checksums, so no later load may find it.
                folder = Path(stack.enter_context(TemporaryDirectory(dir=home.parent)), "pack")
            progress.note(f"Packing the bundle for the device, in {folder}")
            pack = write_pack(bundle, folder, [bundle.chip], None, emulator, progress, for_play=False)
        folder.touch()
        try:
            yield pack
        except BundleError:  # it may be this copy that is damaged
            shutil.rmtree(folder, ignore_errors=True)
            raise
