"""Writes a pack from a bundle."""

import gzip
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import safe_open

from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle, adapters, pack
from qnn_llama.bundle.chips import CPU, Chip
from qnn_llama.bundle.manifest import DRAFT_FOLDER, Binary, file_records
from qnn_llama.bundle.older import OBSOLETE_IN_PACK
from qnn_llama.bundle.pack import ASSET_PACK_BYTES, Pack, PackedChip, PackManifest
from qnn_llama.bundle.weights import EMBEDDING_FILE, save_arrays
from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.evaluation.quality.verdict import model_ruin
from qnn_llama.files import check_replaceable, readable_size, replacing_folder
from qnn_llama.htp.libraries import host_problem
from qnn_llama.htp.twin import programs_for
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.sequence import common_prefix
from qnn_llama.runner.session.model import HostModel
from qnn_llama.targets.app.expectations import expectation
from qnn_llama.targets.engines import open_engine
from qnn_llama.text.checks import text_checks
from qnn_llama.text.template import as_datetime, wall_clock
from qnn_llama.text.tokenizer import Tokenizer

_OWN_FILES = re.compile(
    r"(draft/)?(pack\.(json|sha256)|tokenizer\.json\.gzip|(tables|continuations|embedding_\d+)\.safetensors"
    r"|system\.session|[A-Z][A-Z0-9]+/((layers|head|encoder)_\d+_\d+(\.bin|_\w+\.onnx)|\w+_w\d+_c\d+\.onnx)"
    r"|cpu/(layers|head|encoder)_\d+_\d+\.(bin|onnx))"
)


def write_pack(
    bundle: Bundle,
    output: Path,
    chips: Sequence[Chip],
    system: str | None,
    emulator: bool,
    progress: Progress,
    for_play: bool = True,
) -> Pack:
    """Only a pack `for_play` is held to the size of binary that Google Play delivers."""
    output, bundles = output.resolve(), [bundle.for_chip(chip) for chip in chips]
    bundles.sort(key=lambda each: each.chip == CPU)
    _check_replaceable(output, bundle)
    names = list(bundle.adapters.checksums())
    for name in names:
        bundle.adapters.load(name)
    date = wall_clock()
    system_ids = None if system is None else _system_ids(bundle, system, date)
    programs = [programs_for(each, emulator, progress) for each in bundles]
    with replacing_folder(output) as folder:
        binaries = tuple(_copy(b, each.folder, folder, for_play) for each in programs for b in each.binaries)
        if continuations := bundle.optional_file(CONTINUATIONS_FILE):
            shutil.copyfile(continuations, folder / CONTINUATIONS_FILE)
        if draft := bundle.draft:
            write_pack(draft, folder / DRAFT_FOLDER, chips, None, emulator, progress, for_play)
        embedding = _write_embedding(bundle, folder)
        save_arrays(folder / pack.TABLES_FILE, bundle.tables)
        tokenizer = gzip.compress(bundle.tokenizer.tokenizer_json.encode(), mtime=0)
        (folder / pack.TOKENIZER_FILE).write_bytes(tokenizer)
        if system and system_ids:
            _write_system_session(bundles[0], system, system_ids, date, folder / pack.SYSTEM_FILE, progress)
        manifest = PackManifest(
            name=output.name,  # the bundle's may be that of a folder of the host
            fingerprint=bundle.fingerprint,
            qairt_version=bundle.manifest.qairt_version,
            emulator=emulator,
            plan=bundle.plan,
            binaries=binaries,
            chips={each.chip.name: _packed_chip(each) for each in bundles},
            embedding=embedding,
            chat=Tokenizer(bundle.tokenizer).chat,
            system=system,
            files=file_records(folder),
            draft=bundle.manifest.draft,
            ruin=model_ruin(bundle.manifest),
            expectation=None if bundle.config.pooling else expectation(bundle, progress),
        )
        for name in names:
            bundle.adapters.ship(name, adapters.Adapters(folder, bundle.fingerprint))
        finish_pack(folder, manifest)
        _check_replaceable(output, bundle)  # compiling takes minutes, in which the folder may have changed
    return Pack(output)


def finish_pack(folder: Path, manifest: PackManifest) -> PackManifest:
    """Writes the manifest, with all that a runtime needn't work out: the wrappers and the checks of its text."""
    from qnn_llama.targets.app.wrappers import write_wrappers  # running a pack needn't import onnx

    binaries: list[Binary] = []
    for soc in manifest.chips:
        own = [binary for binary in manifest.binaries if binary.soc == soc]
        binaries += own if soc == CPU.name else write_wrappers(folder, manifest.plan, own, manifest.emulator)
    wrappers = file_records(folder, (wrapper.file for binary in binaries for wrapper in binary.wrappers))
    spec = pack.read_tokenizer(folder / pack.TOKENIZER_FILE, manifest.chat)
    checks = () if manifest.plan.pooling else text_checks(Tokenizer(spec))
    if (draft := manifest.draft) and Path(draft.name).is_absolute():
        draft = replace(draft, name="a local model")
    files = manifest.files | wrappers
    shipped = adapters.Adapters(folder, manifest.fingerprint)
    paths = (shipped.path(name).relative_to(folder).as_posix() for name in shipped.checksums())
    finished = replace(manifest, binaries=tuple(binaries), files=files, checks=checks, draft=draft)
    finished = replace(finished, optional_files=file_records(folder, paths))
    pack.write_pack_manifest(folder, finished)
    return finished


def _packed_chip(bundle: Bundle) -> PackedChip:
    chip = bundle.chip
    if chip == CPU:
        return PackedChip(chip.hexagon, chip.soc_model, (), {}, bundle.plan.dynamic_form())
    return PackedChip(chip.hexagon, chip.soc_model, chip.parts, bundle.estimated_seconds())


def _copy(binary: Binary, source: Path, folder: Path, for_play: bool) -> Binary:
    if for_play and (size := (source / binary.file).stat().st_size) > ASSET_PACK_BYTES:
        raise UsageError(
            f"{binary.file} has {readable_size(size)}, and one of Google Play's asset packs holds "
            f"{readable_size(ASSET_PACK_BYTES)}. Export the bundle again with more --shards."
        )
    (folder / binary.soc).mkdir(exist_ok=True)

    def copied(name: str) -> str:
        shutil.copyfile(source / name, folder / binary.soc / Path(name).name)
        return f"{binary.soc}/{Path(name).name}"

    wrappers = tuple(replace(wrapper, file=copied(wrapper.file)) for wrapper in binary.wrappers)
    return replace(binary, file=copied(binary.file), wrappers=wrappers)


def _write_embedding(bundle: Bundle, folder: Path) -> tuple[str, ...]:
    source, rows = bundle.file(EMBEDDING_FILE), bundle.plan.vocabulary
    count = source.stat().st_size * 51 // 50 // ASSET_PACK_BYTES + 1  # with room for headers and uneven rows
    names = tuple(f"embedding_{number}.safetensors" for number in range(count))
    with safe_open(source, "numpy") as embedding:
        for number, name in enumerate(names):
            part = slice(rows * number // count, rows * (number + 1) // count)
            arrays = {key: embedding.get_slice(key)[part] for key in embedding.offset_keys()}
            save_arrays(folder / name, arrays)
    return names


def _system_ids(bundle: Bundle, system: str, date: int) -> list[int]:
    """The ids that every conversation with this system prompt starts with."""
    bundle.plan.check_generates("--system")
    tokenizer = Tokenizer(bundle.tokenizer)
    chats = ([{"role": "system", "content": system}, {"role": "user", "content": text}] for text in "Ab")
    first, second = (tokenizer.encode_chat(chat, now=as_datetime(date)) for chat in chats)
    ids = first[: common_prefix(first, second)]
    if len(first) >= (context := bundle.plan.shapes[-1].context):
        raise ContextOverflow(
            f"The system prompt comes to {len(ids)} tokens, and the context holds {context}. "
            "Shorten it, or export a larger --context."
        )
    if not (ids and system.strip()):
        raise UsageError("The system prompt is empty. Give --system some text, or leave it out.")
    return ids


def _write_system_session(
    bundle: Bundle, system: str, ids: list[int], date: int, path: Path, progress: Progress
) -> None:
    """The emulator gives the very codes that a device would. sim's differ in a last bit here and there."""
    engine = "cpu" if bundle.chip == CPU else "sim" if host_problem() else "htp"
    progress.note(f"Computing the cache of the system prompt's {len(ids)} tokens on the {engine} engine.")
    with HostModel(open_engine(bundle, engine, progress=progress), bundle.tokenizer) as model:
        model.save_system_prompt(system, ids, date, path)
        if model.tokenizer.template_reads("strftime_now"):
            progress.note(
                "The chat template prints the date, and with this system prompt it stays today's. "
                "If the model must know the date, leave out --system and give the prompt in your app."
            )
    path.chmod(path.parent.stat().st_mode & 0o666)


def _check_replaceable(output: Path, bundle: Bundle) -> None:
    def is_ours(name: str) -> bool:
        if name.startswith(f"{adapters.FOLDER}/"):  # one that only this pack has would be lost
            return (bundle.path / name).is_file()
        return bool(_OWN_FILES.fullmatch(name) or OBSOLETE_IN_PACK.fullmatch(name))

    check_replaceable(output, pack.is_pack(output), is_ours)
