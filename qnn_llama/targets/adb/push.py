"""Keeps a folder on a device equal to some files here, sending only what changed.

A file takes its name only after the device has computed its checksum. A receipt in .pushed/ then records
that checksum with the file's size, inode and time, so an untouched file needn't be read again.
"""

import hashlib
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from qnn_llama.errors import BundleError
from qnn_llama.files import sha256
from qnn_llama.progress import Progress
from qnn_llama.targets.adb.checks import free_bytes, megabytes
from qnn_llama.targets.adb.device import HOME, Device, DeviceError, quoted

_STAT = "TZ=UTC stat -c '%s %i %y'"


@dataclass(frozen=True)
class Upload:
    path: Path
    sha256: str
    other_name: str | None = None

    @classmethod
    def of(cls, path: Path, other_name: str | None = None) -> "Upload":
        return cls(path, sha256(path), other_name)

    @property
    def name(self) -> str:
        """On the device."""
        return self.other_name or self.path.name


@dataclass(frozen=True)
class _Pushed:
    sha256: str | None  # None if the file was touched since
    size: int


def folder_name(name: str) -> str:
    """A name of the user's as one that is plain to any shell. Different names stay different."""
    if re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return re.sub(r"\W+", "_", name, flags=re.ASCII)[:48] + "-" + digest[:8]


def push(device: Device, folder: PurePosixPath, uploads: Sequence[Upload], progress: Progress) -> list[str]:
    """Returns the names that were sent. Files of an earlier push that aren't among `uploads` are removed."""
    present = _pushed(device, folder)
    current = {u.name for u in uploads if (old := present.get(u.name)) and old.sha256 == u.sha256}
    missing = [upload for upload in uploads if upload.name not in current]
    outdated = sorted(present.keys() - current)
    needed = sum(upload.path.stat().st_size for upload in missing)
    if not (missing or outdated):
        return []
    device.shell(f"rm -f {quoted(folder)}/.partial-*")  # left by a pulled cable
    free = free_bytes(device, folder) + sum(present[name].size for name in outdated)
    if needed > free:
        raise DeviceError(
            f"{device.serial} has {megabytes(free)} free, and the files need {megabytes(needed)}. Make "
            f"room: earlier models lie in {HOME}, and can be deleted."
        )
    if outdated:
        paths = [path for name in outdated for path in (folder / name, folder / ".pushed" / name)]
        device.shell(quoted("rm", "-f", *paths))
    advance = progress.stage(f"Pushing {megabytes(needed)} to {folder}", len(missing))
    for upload in missing:
        _send(device, folder, upload)
        advance()
    return [upload.name for upload in missing]


def _pushed(device: Device, folder: PurePosixPath) -> dict[str, _Pushed]:
    receipts = quoted(folder / ".pushed")
    listing = device.shell(
        f"mkdir -p {receipts} && cd {receipts} && for name in *; do "
        f'if [ -f "$name" ]; then echo "$name/$(cat "./$name")/$({_STAT} "../$name" 2>/dev/null)"; fi; done'
    )
    present = {}
    for line in listing.splitlines():
        name, receipt, stat = line.split("/")
        checksum, _, recorded = receipt.partition(" ")
        present[name] = _Pushed(checksum if stat == recorded else None, int(stat.partition(" ")[0] or 0))
    return present


def _send(device: Device, folder: PurePosixPath, upload: Upload) -> None:
    name = upload.name
    target, receipt = folder / name, folder / ".pushed" / name
    partial = folder / f".partial-{secrets.token_hex(4)}"  # another process may be pushing too
    try:
        device.copy(upload.path, partial)
        arrived = device.shell(quoted("sha256sum", partial), timeout=None).split()[0]
        if arrived != upload.sha256 and arrived == sha256(upload.path):
            raise BundleError(
                f"{upload.path} doesn't match its checksum. Try again, or copy the model again."
            )
        if arrived != upload.sha256:
            raise DeviceError(
                f"{name} arrived on {device.serial} damaged or cut short. Check the cable and retry."
            )
    except (BundleError, DeviceError):
        with suppress(DeviceError):
            device.shell(quoted("rm", "-f", partial))
        raise
    device.shell(
        f"{quoted('chmod', '755', partial)} && {quoted('mv', '-f', partial, target)} && "
        f'echo {quoted(arrived)} "$({_STAT} {quoted(target)})" > {quoted(receipt)}'
    )
