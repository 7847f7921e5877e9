"""The public functions. Each imports what it needs when called, so that a mistake is reported at once."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from qnn_llama import DEFAULT_MODEL
from qnn_llama.bundle import CONTINUATIONS_FILE, Bundle, is_bundle
from qnn_llama.bundle.chips import CPU, Chip, find_chip
from qnn_llama.bundle.hub import locate
from qnn_llama.bundle.manifest import Quality
from qnn_llama.bundle.pack import Pack, is_pack
from qnn_llama.errors import UsageError
from qnn_llama.evaluation.report.report_file import check_report_path
from qnn_llama.files import user_path
from qnn_llama.model.layout import model_shapes
from qnn_llama.progress import Progress
from qnn_llama.runner.engines.cpu import thread_count
from qnn_llama.runner.engines.host import Engine
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.model import Drafting, HostModel
from qnn_llama.runner.speculation.continuations import Continuations
from qnn_llama.targets.adb.deploy import adb_engine, adb_model
from qnn_llama.targets.app.options import NpuOptions
from qnn_llama.targets.engines import check_engine_name, check_torch, open_engine

if TYPE_CHECKING:
    from qnn_llama.evaluation.quality.subject import Subject, Unexported
    from qnn_llama.evaluation.quality.task import TaskScore
    from qnn_llama.evaluation.verify.findings import Verification
    from qnn_llama.pipeline.adapters import Adaptation

File = str | Path
Folder = TypeVar("Folder", Bundle, Pack)


def export(
    model: File = DEFAULT_MODEL,
    *,
    soc: str | Sequence[str],
    ptq: str | None = None,
    context: int | Sequence[int] | None = None,
    prefill: int | None = None,
    output: File | None = None,
    calib: File | Sequence[File] = (),
    effort: str | None = None,
    shards: int | None = None,
    cache_bits: int | None = None,
    head_bits: int | str | None = None,
    embedding_bits: int | None = None,
    recipe: File | None = None,
    size_budget: float | None = None,
    params: File | None = None,
    tokenizer: File | None = None,
    report: File | None = None,
    adapter: Mapping[str, File] | None = None,
    adapter_rank: int | None = None,
    image_size: int | None = None,
    draft: File | None = None,
    checkpoint: File | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Any:
    """Quantize and compile `model` for some chips, and return the bundle's folder. docs/export.md has the options.

    `model` is a Hugging Face id, a checkpoint, or a bundle whose quantized weights are to be compiled again.
    With `dry_run`, it returns a `DryRun` in place of that Path: the sizes and the speed, from the model's config alone.
    """
    from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest

    request = ExportRequest(
        model=_model_name(model),
        chips=_chips(soc),
        quantization=QuantizationRequest(
            ptq=ptq,
            effort=effort,
            calib=_paths(calib),
            recipe=_path(recipe),
            head_bits=head_bits,
            embedding_bits=embedding_bits,
            size_budget_mb=size_budget,
        ),
        output=_path(output),
        contexts=_contexts(context),
        prefill=prefill,
        cache_bits=cache_bits,
        shards=shards,
        params=_path(params),
        tokenizer=_path(tokenizer),
        report=_path(report),
        adapters={name: str(source) for name, source in (adapter or {}).items()},
        adapter_rank=adapter_rank,
        image_size=image_size,
        draft=None if draft is None else _model_name(draft),
        checkpoint=_model_name(checkpoint) if checkpoint else None,
    )
    if packed := next((each for each in (model, draft) if each and is_pack(user_path(each))), None):
        raise UsageError(
            f"{packed} is a pack, which can't be exported again. Give the bundle that it came from."
        )
    request.check()
    check_torch("Export")

    if dry_run:
        from qnn_llama.pipeline.dry_run import estimate_export

        return estimate_export(request)
    from qnn_llama.pipeline.exporter import Export

    return Export(request, progress or Progress()).run()


def adapt(
    bundle: File,
    adapter: File,
    *,
    name: str,
    calib: File | Sequence[File] = (),
    checkpoint: File | None = None,
    progress: Progress | None = None,
) -> "Adaptation":
    """Add a PEFT LoRA to a bundle, or replace the one of that name, with no compiling. See docs/adapters.md."""
    opened = Bundle(bundle)
    opened.plan.check_generates("adapt")
    opened.adapters.check_writable(name)
    check_torch("adapt")

    from qnn_llama.evaluation.quality.reference import source_checkpoint
    from qnn_llama.pipeline.adapters import Lora, add_adapter, refuse_ruined

    base = source_checkpoint(opened, checkpoint)
    lora = Lora.open(str(adapter), base, "checkpoint" if checkpoint else None)
    lora.check_fits(base, opened.layout, shlex.quote(str(bundle)))
    return refuse_ruined(add_adapter(opened, name, lora, base, _paths(calib), progress or Progress()))


def load(
    path: File,
    engine: str | None = None,
    kv_updater: str = "smart_mask",
    *,
    context: int | Sequence[int] | None = None,
    prefill: int | None = None,
    serial: str | None = None,
    checkpoint: File | None = None,
    params: File | None = None,
    tokenizer: File | None = None,
    power: str | None = None,
    provider_options: Mapping[str, str] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Load a bundle or a pack, from a folder or a Hugging Face id, or a checkpoint on the float engine.

    Unless told, a bundle runs on sim, or on cpu if it is for that alone. A pack takes an NPU that fits, or else cpu.
    `context`, `prefill`, `params` and `tokenizer` are for a checkpoint. `checkpoint` says where a bundle's has moved.
    `power` and `provider_options` are for a real NPU: see docs/device.md. `threads` is for cpu.
    """
    from qnn_llama.targets.app.engines import choose_chip, pack_engine

    if engine is not None:
        check_engine_name(engine)
    progress, options = progress or Progress(), NpuOptions.checked(power, provider_options)
    thread_count(threads)
    options = replace(options, threads=threads)
    if engine != "float":
        path = locate(
            path, lambda pack: pack.chips if engine == "adb" else [choose_chip(pack, str(path), engine)]
        )
    packed, started = is_pack(user_path(path)), time.perf_counter()
    if (power or provider_options) and (engine not in ("npu", "adb") if engine else not packed):
        raise UsageError("A power mode and provider options are for the npu and adb engines. Leave them out.")
    if packed:
        if (
            engine not in (None, "npu", "cpu", "adb")
            or context
            or prefill
            or checkpoint
            or params
            or tokenizer
        ):
            raise UsageError(
                f"{path} is a pack, which runs only on the npu, cpu and adb engines, and as it was made. "
                "Leave the other options out, or give the bundle that it came from."
            )
        pack = Pack(path)
        if engine == "adb":
            return adb_model(pack, kv_updater, options, serial, progress)
        if serial:
            raise UsageError(
                "A serial names a device for the adb engine. Choose that engine, or leave it out."
            )
        spec, soc = pack.tokenizer, choose_chip(pack.manifest, str(pack.path), engine)
        opened, drafting = _open_engines(pack, pack.draft, partial(pack_engine, soc=soc, options=options))
        return HostModel(
            opened, spec, kv_updater, time.perf_counter() - started, pack.system_session, drafting
        )
    if engine == "float" and not is_bundle(user_path(path)):
        check_torch("The float engine")
        from qnn_llama.checkpoint import open_checkpoint
        from qnn_llama.runner.engines.pytorch import float_engine

        source = open_checkpoint(path, params=_path(params), tokenizer=_path(tokenizer), base=checkpoint)
        opened = float_engine(source, model_shapes(source.config, _contexts(context), prefill))
        return HostModel(opened, source.tokenizer, kv_updater, time.perf_counter() - started)
    bundle = Bundle(path)
    shapes = bundle.layout.shapes
    if params or tokenizer or model_shapes(bundle.config, _contexts(context), prefill, shapes) != shapes:
        raise UsageError(
            "A bundle's context, prefill width and tokenizer are fixed. Leave them out, or compile other "
            f"sizes with `qnn-llama export {path} --soc {bundle.chip.name} --context N`."
        )
    if engine == "adb":
        return adb_model(bundle, kv_updater, options, serial, progress)
    engine = engine or ("cpu" if bundle.chip == CPU else "sim")
    if threads and engine != "cpu":
        raise UsageError("threads is for the cpu engine. Choose that engine, or leave it out.")
    spec = bundle.tokenizer
    opener = partial(open_engine, name=engine, checkpoint=checkpoint, threads=threads, progress=progress)
    opened, drafting = _open_engines(bundle, None if engine == "float" else bundle.draft, opener)
    return HostModel(opened, spec, kv_updater, time.perf_counter() - started, drafting=drafting)


def _open_engines(
    folder: Folder, draft: Folder | None, opener: Callable[[Folder], Engine]
) -> tuple[Engine, Drafting]:
    file, record = folder.optional_file(CONTINUATIONS_FILE), folder.manifest.draft
    table, engine = Continuations(file) if file else None, opener(folder)
    with ExitStack() as unless_opened:
        unless_opened.callback(engine.close)
        drafting = Drafting(table, opener(draft) if draft else None, record.cost if record else 0.0)
        unless_opened.pop_all()
    return engine, drafting


def evaluate(
    bundle: File,
    engine: str = "sim",
    *,
    text: File | None = None,
    checkpoint: File | None = None,
    windows: int = 8,
    window: int = 512,
    serial: str | None = None,
    adapter: str | None = None,
    report: File | None = None,
    progress: Progress | None = None,
) -> Quality:
    """An engine's perplexity, KL and top-1 agreement against float, on the first windows of a text file."""
    progress = progress or Progress()
    subject = _subject(bundle, engine, checkpoint, adapter, serial, report, progress)

    from qnn_llama.data.documents import DataFile
    from qnn_llama.evaluation.quality.scoring import evaluation_samples, score
    from qnn_llama.evaluation.report.page import write_text_report

    file = None if text is None else DataFile(text)
    samples = evaluation_samples(subject.bundle, file, windows, window)
    for note in file.notes if file else ():
        progress.note(note)
    quality = score(subject, samples, progress)
    if report:
        write_text_report(subject, user_path(report), progress, quality, file)
    return quality


def evaluate_task(
    bundle: File,
    task: File,
    engine: str | None = None,
    *,
    match: str | Callable[[str, str], object] = "exact",
    context: int | None = None,
    adapter: str | None = None,
    checkpoint: File | None = None,
    rows: int | None = None,
    system: str | None = None,
    serial: str | None = None,
    report: File | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> "TaskScore":
    """Answer a file's test rows on an engine, sim unless told, and on float, and score both.

    `bundle` may be a checkpoint, which is scored on float alone, at `context`. `match` names a rule, or is a function
    of an answer and an expected answer. `options` are those of Session.chat.
    """
    from qnn_llama.evaluation.quality.matching import find_match

    progress, rule = progress or Progress(), find_match(match)
    is_checkpoint = engine in (None, "float") and not (
        is_bundle(user_path(bundle)) or is_pack(user_path(bundle))
    )
    if is_checkpoint and (adapter or serial or report):
        raise UsageError(
            f"{bundle} isn't a bundle, which --adapter, --serial and --report need. Leave them out, or export it. "
            "To score a LoRA before that, give its folder as the model."
        )
    if context and not is_checkpoint:
        raise UsageError("A bundle's context is fixed. Leave --context out, or give a checkpoint.")
    subject = (
        _unexported(bundle, checkpoint, context)
        if is_checkpoint
        else _subject(bundle, engine or "sim", checkpoint, adapter, serial, report, progress)
    )

    from qnn_llama.data.documents import DataFile
    from qnn_llama.evaluation.quality.subject import Subject
    from qnn_llama.evaluation.quality.task import score_task
    from qnn_llama.evaluation.report.page import write_task_report

    result = score_task(subject, file := DataFile(task, images=True), rule, rows, system, options, progress)
    if report and isinstance(subject, Subject):
        write_task_report(subject, user_path(report), result, file)
    return result


def _unexported(model: File, base: File | None, context: int | None) -> "Unexported":
    check_torch("eval")
    from qnn_llama.checkpoint import open_checkpoint
    from qnn_llama.evaluation.quality.subject import Unexported

    source = open_checkpoint(model, base=base)
    if base and not source.base:
        raise UsageError(f"--checkpoint names an adapter's base, and {model} is a whole model. Leave it out.")
    if source.tokenizer is None:
        raise UsageError(
            f"{source.name} has no tokenizer, which answering needs. Put its file beside the weights."
        )
    subject = Unexported(source, source.tokenizer, model_shapes(source.config, _contexts(context), None))
    subject.plan.check_generates("eval")
    return subject


def _subject(
    bundle: File,
    engine: str,
    checkpoint: File | None,
    adapter: str | None,
    serial: str | None,
    report: File | None,
    progress: Progress,
) -> "Subject":
    check_engine_name(engine)
    opened = Bundle(bundle)
    opened.plan.check_generates("eval")
    if report:
        check_report_path(user_path(report))

    check_torch("eval")
    from qnn_llama.evaluation.quality.subject import Subject

    def open_compiled() -> Model:
        if engine == "adb":
            return adb_model(opened, "smart_mask", NpuOptions(), serial, progress)
        return HostModel(open_engine(opened, engine, progress=progress), opened.tokenizer)

    return Subject(opened, engine, open_compiled, checkpoint, adapter)


def verify(
    bundle: File,
    engine: str | None = None,
    *,
    checkpoint: File | None = None,
    serial: str | None = None,
    adapter: str | None = None,
    progress: Progress | None = None,
) -> "Verification":
    """Compare each form of the model with the one before it, as far as `engine`: htp, or cpu if there is no NPU."""
    opened = Bundle(bundle, checksums=False)  # it reports a damaged file, and goes on to locate the damage
    check_engine_name(name := engine or ("cpu" if opened.chip == CPU else "htp"))

    check_torch("verify")
    from qnn_llama.evaluation.verify.verification import verify_bundle

    def opener() -> Engine:
        if name == "adb":
            return adb_engine(opened, serial, progress or Progress())
        return open_engine(opened, name, progress=progress)

    return verify_bundle(opened, name, opener, checkpoint, adapter, progress or Progress())


def _model_name(model: File) -> str:
    return str(user_path(model)) if str(model).startswith("~") else str(model)


def _path(file: File | None) -> Path | None:
    return None if file is None else user_path(file)


def _paths(files: File | Sequence[File]) -> tuple[Path, ...]:
    return tuple(map(user_path, [files] if isinstance(files, str | Path) else files))


def _chips(soc: str | Sequence[str]) -> tuple[Chip, ...]:
    names = ",".join([soc] if isinstance(soc, str) else soc).split(",")
    return tuple(sorted(dict.fromkeys(map(find_chip, names)), key=lambda chip: chip == CPU))


def _contexts(context: int | Sequence[int] | None) -> tuple[int, ...] | None:
    return None if context is None else tuple(context) if isinstance(context, Sequence) else (context,)
