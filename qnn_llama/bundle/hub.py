"""Takes a bundle or a pack from the Hugging Face hub, into the hub's own cache."""

import re
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from os.path import getmtime
from pathlib import Path, PurePosixPath

from qnn_llama.bundle import adapters, is_bundle, manifest, pack
from qnn_llama.errors import BundleError
from qnn_llama.files import user_path

_LISTING_SECONDS = 15
ChooseChips = Callable[[pack.PackManifest], Collection[str]]


def locate(name: str | Path, chips: ChooseChips) -> Path:
    """The folder of that name, or else of the hub's owner/name[@revision]. Of a pack, only those chips are fetched."""
    path, hub_id = user_path(name), re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?", str(name))
    # Where the first part is a folder here, the rest is a typing error, which the hub needn't hear of.
    if isinstance(name, Path) or not hub_id or Path(path.parts[0]).exists():
        return path
    from huggingface_hub import HfApi, errors, snapshot_download

    repo, revision = hub_id.groups()
    try:
        listing = HfApi().model_info(repo, revision=revision, timeout=_LISTING_SECONDS)
    except Exception as error:  # the hub passes on the errors of whichever HTTP client it uses
        with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
            cached = Path(
                snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
            )
            if pack.is_pack(cached) or is_bundle(cached):
                return cached if revision or _is_whole(cached, chips) else _last_whole(repo, cached, chips)
        raise _failure(name, error) from error
    return _download(repo, revision, {file.rfilename for file in listing.siblings or []}, chips)


def _download(repo: str, revision: str | None, listed: set[str], chips: ChooseChips) -> Path:
    from huggingface_hub import hf_hub_download

    def fetch(name: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except Exception as error:
            raise _failure(repo, error) from error

    if not (index := next((each for each in (pack.MANIFEST, manifest.MANIFEST) if each in listed), None)):
        raise BundleError(
            f"{repo} is neither a bundle nor a pack. If it is a checkpoint, export it, or give --engine float."
        )
    folder = fetch(index, revision).parent
    commit = folder.name  # so that all files are of one upload
    if index == pack.MANIFEST:
        fetch(pack.CHECKSUM, commit)
    wanted = _needed(folder, chips)
    wanted |= {name for name in listed if PurePosixPath(name).parent.name == adapters.FOLDER}
    for name in sorted(wanted & listed):
        fetch(name, commit)
    return folder


def _needed(folder: Path, chips: ChooseChips) -> set[str]:
    if not (folder / pack.MANIFEST).exists():
        return set(manifest.read_content(folder)["files"])
    content = pack.current_manifest(folder)
    others = content.chips.keys() - set(chips(content))
    return {name for name in content.files if others.isdisjoint(PurePosixPath(name).parts)}


def _is_whole(folder: Path, chips: ChooseChips) -> bool:
    with suppress(BundleError):
        return all((folder / name).exists() for name in _needed(folder, chips))
    return False


def _last_whole(repo: str, newest: Path, chips: ChooseChips) -> Path:
    """`show`, or a download that was cut, leaves the newest upload with only some of its files."""
    branches = {ref.read_text() for ref in (newest.parents[1] / "refs").rglob("*") if ref.is_file()}
    for each in sorted(newest.parent.iterdir(), key=getmtime, reverse=True):
        if each.name not in branches and _is_whole(each, chips):
            warnings.warn(f"The hub is out of reach, so this is the cached {repo}@{each.name}.", stacklevel=4)
            return each
    return newest


def _failure(name: str | Path, error: Exception) -> BundleError:
    return BundleError(
        f"{name} doesn't exist here, and the Hugging Face hub didn't give it: {' '.join(str(error).split())} "
        "Check the spelling and the network. If it is private, run `hf auth login` or set HF_TOKEN."
    )
