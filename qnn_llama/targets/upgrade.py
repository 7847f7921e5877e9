"""Rewrites a bundle or a pack in today's format, from its own files. bundle/older.py knows the older formats."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from qnn_llama.bundle import Bundle, is_bundle, manifest, older, pack
from qnn_llama.bundle.adapters import FOLDER as ADAPTERS
from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.folder import CheckedFolder
from qnn_llama.bundle.manifest import DRAFT_FOLDER, Binary, FileRecord, calls_bytes, file_records
from qnn_llama.bundle.pack import PackManifest
from qnn_llama.bundle.timing import speed_of
from qnn_llama.bundle.weights import save_arrays
from qnn_llama.errors import BundleError, UsageError
from qnn_llama.files import is_swappable, replacing_folder, user_path
from qnn_llama.htp.compiler import CompileJob, compile_binary, qairt_version
from qnn_llama.htp.stages import Build, compiling
from qnn_llama.model.layout import Layout
from qnn_llama.model.plan import Route
from qnn_llama.progress import Progress
from qnn_llama.targets.app.packing import finish_pack
from qnn_llama.text.tokenizer import Tokenizer


def upgrade_folder(path: str | Path, progress: Progress) -> bool:
    """Works on a copy made of hard links, which then takes the folder's place. False if there is nothing to do."""
    source = user_path(path).resolve()
    is_pack = pack.is_pack(source)
    content = pack.read_pack_content(source) if is_pack else manifest.read_content(source)
    if content["format_version"] == (pack if is_pack else manifest).FORMAT_VERSION:
        return False
    for parent in (source.parent, user_path(path).absolute().parent):  # the draft's folder may be a link
        if (parent / DRAFT_FOLDER).resolve() == source and (pack.is_pack(parent) or is_bundle(parent)):
            raise UsageError(
                f"{path} is the draft model of {parent}, which holds its checksums. Upgrade {parent}, which does both."
            )
    if not is_swappable(source):
        raise UsageError(
            f"upgrade replaces its folder whole, and {source} is a mount point or holds the working folder. "
            "Run it from outside that folder, or on a copy."
        )
    listed = {source / part for name in content["files"] for part in (name, *Path(name).parents)}
    with replacing_folder(source) as folder:
        _link_tree(source, folder, listed)
        (_upgrade_pack if is_pack else _upgrade_bundle)(source, folder, progress)
        _remove(folder, older.OBSOLETE_IN_PACK if is_pack else older.OBSOLETE_IN_BUNDLE)
    return True


def _link_tree(source: Path, target: Path, listed: Collection[Path]) -> None:
    """The user's symbolic links stay links. Those of listed files are followed, as a hub's cache has them."""
    for path in source.iterdir():
        copy = target / path.name
        if path.is_symlink() and not (path in listed and path.exists()):
            copy.symlink_to(path.readlink())
        elif path.is_dir():
            copy.mkdir()
            _link_tree(path, copy, listed)
        else:
            try:
                copy.hardlink_to(path.resolve())
            except OSError:
                shutil.copy2(path, copy)


def _remove(folder: Path, names: re.Pattern[str]) -> None:
    for path in list(folder.rglob("*")):
        if names.fullmatch(path.relative_to(folder).as_posix()) and not path.is_dir():
            path.unlink()


def _with_draft(files: dict[str, FileRecord], folder: Path, names: list[str]) -> dict[str, FileRecord]:
    """With the records of the draft model's files as they are now."""
    own = {name: record for name, record in files.items() if not name.startswith(f"{DRAFT_FOLDER}/")}
    return own | file_records(folder, (f"{DRAFT_FOLDER}/{name}" for name in names))


def _upgrade_bundle(source: Path, folder: Path, progress: Progress) -> list[str]:
    """Reads `source` and writes to its copy. Returns the names of the bundle's files."""
    bundle = Bundle(source)
    new = replace(bundle.manifest, layout=Layout(**vars(bundle.layout)))
    for name in new.files:
        bundle.file(name)
    if (plan := new.layout.plan(bundle.config)) != bundle.plan or new.faulty_binaries:
        chips = tuple(map(find_chip, bundle.socs))
        build = Build(bundle.config, new.layout, bundle.encodings, bundle.file, chips, for_device=True)
        version, advance = qairt_version(), progress.stage("Compiling", len(build.targets))
        with TemporaryDirectory() as records, compiling(build, folder, Path(records), advance) as wait:
            binaries = wait()
        files = new.files | file_records(folder, (binary.file for binary in binaries))
        new = replace(
            new, plan=plan, binaries=binaries, files=files, qairt_version=version, faulty_binaries=False
        )
    if new.draft:
        names = _upgrade_bundle(source / DRAFT_FOLDER, folder / DRAFT_FOLDER, progress)
        new = replace(new, files=_with_draft(new.files, folder, names))
    manifest.write_manifest(folder, new)
    return [manifest.MANIFEST, *new.files]


def _upgrade_pack(source: Path, folder: Path, progress: Progress) -> list[str]:
    """Reads `source` and writes to its copy. Returns the names of the pack's files."""
    content = pack.read_pack_content(source)
    older.check_convertible(source, content)
    converted = pack.parse_pack_manifest(source, older.converted_pack(content))
    new = _without_absent_chips(converted, source, progress)
    records = {name: FileRecord(**record) for name, record in content["files"].items()}
    checked = CheckedFolder(source, records, pack.REMEDY)
    for name in new.files:
        if not name.startswith(f"{DRAFT_FOLDER}/"):
            checked.file(name)
    spec = pack.read_tokenizer(folder / pack.TOKENIZER_FILE, replace(new.chat, conventions=None))
    new = replace(new, chat=Tokenizer(spec).chat)  # with today's conventions
    if not new.plan.heads:
        head = older.recovered_head(content, next(iter(new.chips)), checked.file)
        new = _with_head(new, head, folder, progress)
    if content["format_version"] < pack.FORMAT_VERSION:
        chips = {
            soc: replace(chip, estimated_seconds=_estimated_seconds(new, soc))
            for soc, chip in new.chips.items()
        }
        new = replace(new, chips=chips)
    if new.draft:
        checked.file(f"{DRAFT_FOLDER}/{pack.MANIFEST}")
        names = _upgrade_pack(source / DRAFT_FOLDER, folder / DRAFT_FOLDER, progress)
        new = replace(new, files=_with_draft(new.files, folder, names))
    adapters = Adapters(folder, new.fingerprint)
    for name in () if (folder / ADAPTERS).is_symlink() else adapters.checksums():
        with suppress(BundleError, UsageError):  # what is no adapter of this model's stays as it is
            adapters.ship(name, adapters)
    return [pack.MANIFEST, pack.CHECKSUM, *finish_pack(folder, new).files]


def _estimated_seconds(old: PackManifest, soc: str) -> dict[str, float]:
    """A pack has no graphs to estimate by. Its earlier figures give what a wider step's arithmetic adds."""
    speed, earlier, plan = speed_of(find_chip(soc)), old.chips[soc].estimated_seconds, old.plan
    binaries = [binary for binary in old.binaries if binary.soc == soc]

    def seconds(route: Route) -> float:
        narrowest = min(
            (earlier[step.name] for step in plan.steps if step.context == route.context), default=0
        )
        reading = calls_bytes(binaries, route.calls) / speed.bandwidth_gb_s / 1e9
        return len(route.calls) * speed.call_seconds + reading + earlier.get(route.name, 0) - narrowest

    return earlier | {route.name: seconds(route) for route in plan.steps + plan.heads}


def _without_absent_chips(old: PackManifest, source: Path, progress: Progress) -> PackManifest:
    """An app may have left out the folders of other chips than its own."""
    absent = [soc for soc in old.chips if not any((source / soc).glob("*.bin"))]
    if len(absent) == len(old.chips):
        raise BundleError(f"{source} is damaged: it has the binaries of no chip. {pack.REMEDY}")
    for soc in absent:
        progress.note(f"{source} has no folder {soc}, so the upgraded pack isn't for that chip.")
    return replace(
        old,
        chips={soc: chip for soc, chip in old.chips.items() if soc not in absent},
        binaries=tuple(binary for binary in old.binaries if binary.soc not in absent),
        files={name: record for name, record in old.files.items() if Path(name).parts[0] not in absent},
    )


def _with_head(
    old: PackManifest, head: older.RecoveredHead, folder: Path, progress: Progress
) -> PackManifest:
    version, plan = qairt_version(), replace(old.plan, heads=head.layout.plan(head.config).heads)
    stages = head.layout.heads
    advance = progress.stage("Compiling the head", len(old.chips) * len(stages))
    binaries = list(old.binaries)
    for soc in old.chips:
        chip, made = find_chip(soc), []
        for stage in stages:
            graphs = head.layout.graphs(head.config, stage)
            job = CompileJob(graphs, head.encodings, [head.weights], chip, share_weights=not old.emulator)
            name = f"{soc}/{stage.name}.bin"
            made.append(Binary(soc, stage, name, job.shares, *compile_binary(job, folder / name)))
            advance()
        binaries += made
    save_arrays(folder / pack.TABLES_FILE, head.position_tables)
    written = [pack.TABLES_FILE, *(binary.file for binary in binaries[len(old.binaries) :])]
    files = old.files | file_records(folder, written)
    return replace(old, plan=plan, binaries=tuple(binaries), files=files, qairt_version=version)
