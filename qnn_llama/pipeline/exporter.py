"""An export from start to end: check, quantize, compile while measuring quality, and publish."""

import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from qnn_llama import bundle as files
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import (
    DRAFT_FOLDER,
    Binary,
    Draft,
    Manifest,
    Quality,
    Retrieval,
    StageError,
    file_records,
    read_manifest,
    write_manifest,
)
from qnn_llama.bundle.npu_memory import npu_warning
from qnn_llama.bundle.weights import load_weights
from qnn_llama.checkpoint import Checkpoint
from qnn_llama.cpu.stages import write_stage
from qnn_llama.data.passages import CANDIDATES
from qnn_llama.errors import BundleError, CheckpointError, RuinedError, UsageError
from qnn_llama.evaluation.quality.reference import source_checkpoint
from qnn_llama.evaluation.quality.retrieval import held_out_texts, measure_retrieval
from qnn_llama.evaluation.quality.streaming import Simulation, held_out_samples, measure
from qnn_llama.evaluation.quality.verdict import model_ruin, remedy, ruin, ruin_sentence
from qnn_llama.evaluation.report.page import write_report
from qnn_llama.evaluation.report.traffic import spill_warning, step_traffic
from qnn_llama.files import readable_size, write_text
from qnn_llama.htp.compiler import qairt_version
from qnn_llama.htp.libraries import host_problem
from qnn_llama.htp.stages import Build, background_compilers, compiling
from qnn_llama.memory import release_freed_memory
from qnn_llama.model.blocks import CACHE
from qnn_llama.pipeline.adapters import ADAPTER_REMEDY, Lora, Told, add_adapter, keep_adapters
from qnn_llama.pipeline.cores import SharedCores
from qnn_llama.pipeline.design import Design
from qnn_llama.pipeline.drafts import check_can_draft, draft_cost, draft_request, place_draft
from qnn_llama.pipeline.needs import check_needs
from qnn_llama.pipeline.origins import FromBundle, open_origin
from qnn_llama.pipeline.request import ExportRequest
from qnn_llama.pipeline.staging import Staging, check_destination, staged, staging_folder
from qnn_llama.progress import Progress
from qnn_llama.quantizers.calibration.encodings import choose_encodings
from qnn_llama.quantizers.transforms.damping import choose_damping
from qnn_llama.quantizers.transforms.transformed import TransformedModel, load_settings
from qnn_llama.runner.embedding.framing import Framed
from qnn_llama.text.tokenizer import Tokenizer

Measured = tuple[Quality | None, tuple[StageError, ...], Quality | None]  # the last is on the user's data


class Export:
    """Making one refuses whatever can't work, before any long step."""

    def __init__(self, request: ExportRequest, progress: Progress) -> None:
        self._request, self._progress, self._started = request, progress, time.perf_counter()
        origin = self._origin = open_origin(request)
        self._output = request.destination(origin.name, origin.ptq)
        check_destination(self._output)
        told: Told = "checkpoint" if request.checkpoint else "model" if origin.checkpoint else None
        if request.checkpoint:
            progress.note(f"Using the checkpoint {self._base.base or self._base.name}.")
        self._loras = {name: Lora.open(source, self._base, told) for name, source in request.adapters.items()}
        in_embeddings = any(lora.changes_embeddings for lora in self._loras.values())
        self._design = Design(request, origin, [lora.rank for lora in self._loras.values()], in_embeddings)
        self._recipe, self._layout = self._design.recipe, self._design.layout
        for lora in self._loras.values():
            lora.check_fits(self._base, self._layout, shlex.quote(request.model))
        self._kept = self._kept_binaries()
        self._draft = self._draft_export()

    def _kept_binaries(self) -> tuple[Binary, ...]:
        """A bundle's binaries for its NPUs, if only cpu comes or goes, or if this host couldn't compile them."""
        if not isinstance(origin := self._origin, FromBundle):
            return ()
        earlier, request, problem = origin.earlier, self._request, host_problem()
        binaries = tuple(each for each in earlier.manifest.binaries if each.soc != CPU.name)
        is_same = (
            [soc for soc in earlier.socs if soc != CPU.name] == [chip.name for chip in request.npus]
            and replace(earlier.layout, damped_from=None) == self._layout
            and earlier.plan == self._layout.plan(origin.config)
            and self._recipe == origin.recipe
            and not earlier.binaries_fault
        )
        if is_same and (problem or len(earlier.socs) != len(request.chips)):
            return binaries
        if binaries and problem and request.npus and self._output == earlier.path.resolve():
            raise UsageError(
                f"This would replace the binaries of {request.model}, and Qualcomm's compiler can't run here, as "
                f"{problem}. Give another -o, or export on x86-64 Linux."
            )
        return ()

    def _draft_export(self) -> "Export | None":
        output = Staging(staging_folder(self._output)).scratch / DRAFT_FOLDER
        if (request := draft_request(self._request, self._origin, self._layout, output)) is None:
            return None
        draft = Export(request, self._progress)
        check_can_draft(draft._origin, self._origin, self._layout)
        return draft

    @cached_property
    def _base(self) -> Checkpoint:
        return self._origin.checkpoint or source_checkpoint(
            Bundle(self._request.model), self._request.checkpoint
        )

    def run(self) -> Path:
        path, ruined = self._make()
        if self._request.report:
            write_report(Bundle(path), self._request.report, self._progress)
        if ruined:
            kept = f", and the earlier one in {self._output}" * (path != self._output)
            raise RuinedError(f"{ruined} The bundle is kept in {path}{kept}.", path)
        return path

    def _make(self) -> tuple[Path, str]:
        """The bundle, and what is ruined in it. A ruined one never takes the place of a sound one."""
        self._announce()
        try:
            with staged(self._output, self._origin.key) as staging:
                self._build(staging)
                bundle = Bundle(staging.bundle)
                self._note_spills(bundle)
                self._add_adapters(bundle)
                ruined = self._ruined(bundle)
                if ruined and _is_sound(self._output):
                    raise RuinedError(ruined, staging.bundle)
        except RuinedError as error:
            return error.path or self._output, str(error)
        except OSError as error:
            raise BundleError(
                f"Can't write {self._output}: {error}. Finished steps and any earlier bundle are kept: "
                "make room or mend the cause, and run the same export again."
            ) from error
        return self._output, ruined

    def _announce(self) -> None:
        origin, chips, note = self._origin, self._request.chips, self._progress.note
        written = sum(path.stat().st_size for path in staging_folder(self._output).rglob("*"))
        check_needs(self._design.needs, self._output, written)
        note(f"Exporting {origin.name} for {', '.join(map(str, chips))} as {origin.ptq}.")
        if self._request.npus and not self._kept and (problem := host_problem()):
            note(
                f"Qualcomm's compiler can't run here, as {problem}. The model will be quantized, not compiled "
                "for an NPU."
            )
        designs = [export._design for export in (self, self._draft) if export]
        device, counted = sum(each.device_bytes for each in designs), sum(each.npu_bytes for each in designs)
        note(
            f"This needs {self._design.needs} here, and {readable_size(device)} of memory on the device."
            + f" QNN counts {readable_size(counted)} for the NPU." * bool(counted)
        )
        for text in filter(None, [*self._design.notes, npu_warning(counted)]):
            note(text)

    def _build(self, staging: Staging) -> None:
        origin, config, folder = self._origin, self._origin.config, staging.bundle
        draft = self._build_draft(folder)
        quantization, ranges = origin.write_weights(staging, self._output, self._progress)
        activations = quantization.activations | {CACHE: self._recipe.activations[CACHE]}
        damped_from = None if self._recipe.half else choose_damping(config, ranges)
        layout = replace(self._layout, damped_from=damped_from)
        encodings = choose_encodings(
            config, ranges, activations, layout.adapter_rank, damped_from, layout.adapts_embeddings
        )
        if self._kept and origin.earlier:
            layout, encodings = origin.earlier.layout, origin.earlier.stored_encodings
        elif origin.earlier and origin.earlier.stored_encodings.items() >= encodings.items():
            # The fingerprint covers those that no graph reads too.
            encodings = origin.earlier.stored_encodings
        write_text(folder / files.RANGES_FILE, files.RANGES.dump_json(ranges, indent=1).decode())
        write_text(folder / files.ENCODINGS_FILE, files.ENCODINGS.dump_json(encodings, indent=1).decode())
        write_text(folder / files.TOKENIZER_FILE, origin.tokenizer.tokenizer_json)

        release_freed_memory()
        build = Build(
            config, layout, layout.with_gates(encodings), folder.joinpath, self._request.npus, for_device=True
        )
        binaries, (quality, stage_errors, own_quality) = self._compile_and_measure(build, staging)
        retrieval, own_retrieval = self._retrieval(build, folder) if config.pooling else (None, None)
        for_cpu = self._lower_for_cpu(build, folder)
        compiler = origin.earlier.manifest.qairt_version if self._kept and origin.earlier else ""
        manifest = Manifest(
            soc=self._request.chips[0].name,
            other_socs=tuple(chip.name for chip in self._request.chips[1:]),
            qairt_version=compiler or (qairt_version() if binaries else ""),
            source=origin.source,
            config=config,
            chat=origin.tokenizer.chat,
            quantization=replace(quantization, activations=activations),
            quality=quality,
            own_quality=own_quality,
            stage_errors=stage_errors,
            layout=layout,
            plan=layout.plan(config),
            binaries=binaries + for_cpu,
            files=file_records(folder),
            export_seconds=time.perf_counter() - self._started,
            draft=draft,
            retrieval=retrieval,
            own_retrieval=own_retrieval,
        )
        write_manifest(folder, manifest)

    def _build_draft(self, folder: Path) -> Draft | None:
        shutil.rmtree(folder / DRAFT_FOLDER, ignore_errors=True)  # an interrupted export may have had another
        if self._draft is None:
            return None
        path, ruined = self._draft._make()
        if ruined:
            self._progress.note(
                "Warning: quantizing ruined the draft model. Replies are the same, but slower."
            )
        place_draft(path, folder)
        return Draft(self._draft._origin.name, draft_cost(self._draft._design, self._design))

    def _note_spills(self, bundle: Bundle) -> None:
        for on_chip in map(bundle.for_chip, self._request.npus):
            steps = [step_traffic(on_chip, shape) for shape in bundle.layout.shapes if on_chip.is_compiled]
            if steps and (text := spill_warning(steps, bool(bundle.config.pooling))):
                self._progress.note(f"{text} That is on {on_chip.chip.name}.")

    def _add_adapters(self, bundle: Bundle) -> None:
        calib, progress = self._request.quantization.calib, self._progress
        for name, lora in self._loras.items():
            if lora.merged.base:
                progress.note(
                    f"The adapter {name} names a base that isn't here, and is added to {self._base.name}."
                )
            made = add_adapter(bundle, name, lora, self._base, calib, progress)
            own = f", and {made.own_quality.kl:.4f} on your data" if made.own_quality else ""
            progress.note(f"With the adapter {name}, KL from float is {made.quality.kl:.4f}{own}.")
        for earlier in dict.fromkeys((Path(self._request.model), self._output)):
            for name in keep_adapters(earlier, bundle):
                progress.note(f"The adapter {name} doesn't fit the new graphs. Add it again with `adapt`.")

    def _ruined(self, bundle: Bundle) -> str:
        manifest = bundle.manifest
        if finding := model_ruin(manifest):
            advice = "Try a wider --ptq." if bundle.config.pooling else remedy(manifest.own_quality)
            return f"{ruin_sentence('the model', finding)} {advice}"
        findings = {name: ruin(*bundle.adapters.qualities(name)) for name in self._loras}
        sentences = [ruin_sentence(f"the adapter {name}", text) for name, text in findings.items() if text]
        return " ".join([*sentences, ADAPTER_REMEDY]) if sentences else ""

    def _compile_and_measure(self, build: Build, staging: Staging) -> tuple[tuple[Binary, ...], Measured]:
        if self._kept or host_problem() or not build.chips:
            for stale in (*staging.scratch.glob("compiled_*"), staging.bundle / "binaries"):
                shutil.rmtree(stale, ignore_errors=True)
            for binary in self._kept:
                assert self._origin.earlier
                (staging.bundle / binary.file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._origin.earlier.file(binary.file), staging.bundle / binary.file)
            return self._kept, self._quality(build, staging.bundle, SharedCores(0, 0))
        cores = SharedCores(background_compilers(build.compiler_peaks), len(build.targets))
        advance = cores.counting(self._progress.stage("Compiling", len(build.targets)))
        with compiling(build, staging.bundle, _records_folder(build, staging), advance) as wait:
            with cores:
                measured = self._quality(build, staging.bundle, cores)
            release_freed_memory()
            return wait(), measured

    def _lower_for_cpu(self, build: Build, folder: Path) -> tuple[Binary, ...]:
        shutil.rmtree(folder / "binaries" / CPU.name, ignore_errors=True)  # an interrupted export's
        stages = build.layout.stages if CPU in self._request.chips else ()
        return tuple(write_stage(build.config, build.layout, build.encodings, s, folder) for s in stages)

    def _quality(self, build: Build, folder: Path, cores: SharedCores) -> Measured:
        origin, earlier = self._origin, self._origin.earlier
        known: Measured = (None, (), None)
        if earlier:
            known = earlier.manifest.quality, earlier.manifest.stage_errors, earlier.manifest.own_quality
        if origin.config.pooling or (
            earlier and build.layout.with_gates(earlier.stored_encodings) == build.encodings and known[0]
        ):
            return known
        checkpoint = None
        with suppress(CheckpointError):  # a bundle compiles without its checkpoint
            checkpoint = self._base
        # Where a bundle's figures can't be measured anew, those that showed ruin still stand.
        if (
            not origin.checkpoint
            and (known[2] or not checkpoint)
            and (ruin(known[0], None) or ruin(None, known[2]))
        ):
            return known
        if checkpoint is None:
            return None, (), None
        model = TransformedModel(checkpoint, load_settings(folder / files.TRANSFORMS_FILE))
        simulation = Simulation(origin.config, lambda name: load_weights(folder / name), build.encodings)
        samples = held_out_samples(origin.config, Tokenizer(origin.tokenizer))
        advance = self._progress.stage("Measuring quality", len(origin.config.layers) + 1)
        general = measure(model, simulation, samples, cores.adjusting(advance), by_stage=True)
        if not origin.own_samples:
            return *general, None
        advance = self._progress.stage("Measuring quality on your data", len(origin.config.layers) + 1)
        return *general, measure(model, simulation, origin.own_samples, cores.adjusting(advance))[0]

    def _retrieval(self, build: Build, folder: Path) -> tuple[Retrieval | None, Retrieval | None]:
        """On the built-in text, and on the user's. A bundle's figures stand, as its weights do."""
        origin, config = self._origin, self._origin.config
        if isinstance(origin, FromBundle):
            return origin.earlier.manifest.retrieval, origin.earlier.manifest.own_retrieval
        model = TransformedModel(origin.checkpoint, load_settings(folder / files.TRANSFORMS_FILE))
        simulation = Simulation(config, lambda name: load_weights(folder / name), build.encodings)

        def measured(title: str, texts: list[Framed]) -> Retrieval:
            return measure_retrieval(
                model, simulation, texts, self._progress.stage(title, len(config.layers))
            )

        general = measured("Measuring quality", held_out_texts(config, origin.tokenizer))
        own = held_out_texts(config, origin.tokenizer, origin.own_documents) if origin.own_documents else []
        if origin.own_documents and len(own) < CANDIDATES:
            self._progress.note(
                "The calibration data has too few rows to hold some out and measure quality on."
            )
        return general, measured("Measuring quality on your data", own) if len(own) >= CANDIDATES else None


def _is_sound(bundle: Path) -> bool:
    try:
        manifest = read_manifest(bundle)
    except BundleError:
        return False
    return not model_ruin(manifest)


def _records_folder(build: Build, staging: Staging) -> Path:
    """Binaries that an interrupted export finished are good only for the very same build."""
    records = staging.scratch / f"compiled_{build.identity()}"
    if not records.exists():
        for stale in (*staging.scratch.glob("compiled_*"), staging.bundle / "binaries"):
            shutil.rmtree(stale, ignore_errors=True)
    return records
