"""Plans a pack, compiles it from the bundle's quantized weights, and writes its settings."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qnn_llama.bundle import Bundle
from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.files import write_text
from qnn_llama.htp.compiler import CompileJob, binary_identity, compile_binary, unshared_note
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.layout import default_shapes
from qnn_llama.model.quantized import Encoding, is_half
from qnn_llama.model.steps import StepShape
from qnn_llama.progress import Progress
from qnn_llama.quantizers.recipes.recipe import npu_weight_bytes
from qnn_llama.targets.genie import settings
from qnn_llama.targets.genie.folder import is_current, writing
from qnn_llama.targets.genie.graphs import Part, part_graph, with_genies_own
from qnn_llama.text.tokenizer import Tokenizer

SAMPLE_PROMPT_FILE = "sample_prompt.txt"
SAMPLE_QUESTION = "What is the capital of France?"
# Above this many weights, the embedding and the head get binaries of their own, to spare the compiler memory.
_SMALL_TABLE = 1 << 26


@dataclass(frozen=True)
class PackOptions:
    """What isn't given is as in the bundle."""

    emulator: bool = False
    context: int | None = None
    prefill: int | None = None
    cache_bits: int | None = None


class Pack:
    """Everything that can be refused without compiling is refused when this is made."""

    def __init__(self, bundle: Bundle, options: PackOptions) -> None:
        self.bundle, self.emulator = bundle, options.emulator
        self.shapes = _shapes(bundle, options)
        self.context, self.prefill = self.shapes[-1].context, self.shapes[-1].width
        settings.check_expressible(bundle.config, self.context)
        self._tokenizer = Tokenizer(bundle.tokenizer)
        self._encodings = _encodings(bundle, options.cache_bits)
        self._parts = _parts(bundle, range(settings.vocabulary(bundle.config, self._tokenizer)))
        count = len(self._parts)
        self.binaries = [f"model_part_{number}_of_{count}.bin" for number in range(1, count + 1)]

    @property
    def longest_prompt(self) -> int:
        return self.context - self.prefill

    @property
    def files(self) -> list[str]:
        """Those that Genie loads."""
        return [*self.binaries, settings.CONFIG_FILE, settings.HTP_CONFIG_FILE, settings.TOKENIZER_FILE]

    def prompt(self, message: str) -> str:
        """The text that Genie must be given for a user's message: it applies no chat template itself."""
        tokenizer, text = self._tokenizer, self._render(message)
        turns = [{"role": "user", "content": message}]
        ids = tokenizer.encode_chat(turns) if tokenizer.has_template else tokenizer.encode(message)
        if not message:
            raise UsageError("The prompt is empty. Give --prompt some text.")
        if tokenizer.encode(text, special=True)[-len(ids) :] != ids:
            raise UsageError("The prompt spells a special token, which Genie would obey. Leave that out.")
        if len(ids) > self.longest_prompt:
            raise ContextOverflow(
                f"The prompt has {len(ids)} tokens, and Genie takes {self.longest_prompt}: the context of "
                f"{self.context} less the prefill width. Give a shorter --prompt, or a longer --context."
            )
        return text

    def write(self, output: Path, progress: Progress) -> None:
        output, texts = output.resolve(), self._texts()
        jobs = [self._job(index) for index in range(len(self._parts))]
        built = [(binary_identity(job.graphs), job.shares) for job in jobs]
        identity = repr((self.bundle.fingerprint, self._encodings, built, texts))
        key = hashlib.sha256(identity.encode()).hexdigest()
        if note := settings.generation_note(self._tokenizer.spec.generation):
            progress.note(note)
        if self.bundle.manifest.draft:
            progress.note("This pack leaves the draft model out. `pack --for app` takes it along.")
        if is_current(output, key):
            progress.note(f"{output} holds this pack already.")
            return
        weights = npu_weight_bytes(self.bundle.config, self.bundle.manifest.quantization.matrices)
        if not self.emulator and (note := unshared_note(self.bundle.chip, len(self.shapes), weights)):
            progress.note(note)
        with writing(output, key) as folder:
            advance = progress.stage("Compiling for Genie", len(self._parts))
            for name, text in texts.items():
                write_text(folder / name, text)
            for job, name in zip(jobs, self.binaries, strict=True):
                compile_binary(job, folder / name)
                advance()

    def _job(self, index: int) -> CompileJob:
        bundle, part, graphs = self.bundle, self._parts[index], []
        for shape in reversed(self.shapes):
            role = "token" if shape.width == 1 else "prompt"
            name = f"{role}_ar{shape.width}_cl{shape.context}_{index + 1}_of_{len(self._parts)}"
            graphs.append(part_graph(name, bundle.config, part, shape, bundle.layout.damped_from))
        files = [bundle.file(name) for name in part.weight_files]
        return CompileJob(graphs, with_genies_own(self._encodings), files, bundle.chip, not self.emulator)

    def _texts(self) -> dict[str, str]:
        config, chip, tokenizer = self.bundle.config, self.bundle.chip, self._tokenizer
        dialog = settings.dialog_config(config, tokenizer, self.context, self.binaries, chip, self.emulator)
        return {
            settings.CONFIG_FILE: json.dumps(dialog, indent=2),
            settings.HTP_CONFIG_FILE: json.dumps(settings.htp_config(chip, self.emulator), indent=2),
            settings.TOKENIZER_FILE: tokenizer.spec.tokenizer_json,
            SAMPLE_PROMPT_FILE: self._render(SAMPLE_QUESTION),
        }

    def _render(self, message: str) -> str:
        if not self._tokenizer.has_template:
            return message
        return self._tokenizer.render([{"role": "user", "content": message}], add_generation_prompt=True)


def _shapes(bundle: Bundle, options: PackOptions) -> list[StepShape]:
    """A token graph and a prompt graph for each context."""
    given = None if options.context is None else (options.context,)
    wanted = default_shapes(given, options.prefill, bundle.layout.shapes)
    contexts, width = tuple(shape.context for shape in wanted), max(wanted).width
    # Genie loads a graph whose cache input is just as long as its cache output, and then generates nonsense.
    if 2 in contexts:
        raise UsageError("Genie needs a context of at least 3 tokens. Give a longer --context.")
    if 2 * width in contexts:
        width //= 2
    return sorted({StepShape(each, context) for context in contexts for each in (1, width)})


def _encodings(bundle: Bundle, cache_bits: int | None) -> Mapping[str, Encoding]:
    """Genie runs an 8- or 16-bit cache, so by default the pack computes what `eval` measured."""
    if is_half(bundle.encodings):
        # A quantized mask saturates every score, so there the leftovers in unused slots do no harm.
        raise UsageError(
            "Genie can't run an fp16 bundle reliably: it doesn't clear a float16 cache, and what was in that "
            "memory gets past its mask. Export with --ptq 16a16w or 16a8w, or run it with --engine adb."
        )
    activations = bundle.manifest.quantization.activations
    if cache_bits in (None, 8 if activations[CACHE] == "uint8" else 16):
        return bundle.encodings
    if cache_bits != 8:
        raise UsageError(f"pack can only narrow a cache to 8 bits. Leave out --cache-bits {cache_bits}.")
    from qnn_llama.quantizers.calibration.encodings import choose_encodings

    return choose_encodings(
        bundle.config, bundle.ranges, activations | {CACHE: "uint8"}, damped_from=bundle.layout.damped_from
    )


def _parts(bundle: Bundle, ids: range) -> list[Part]:
    config, shards, nothing = bundle.config, bundle.layout.shards, range(0)
    if len(shards) == 1 and config.vocab_size * config.hidden_size <= _SMALL_TABLE:
        return [Part(True, shards[0].span, ids)]
    end = len(config.layers)
    layers = [Part(False, shard.span, nothing) for shard in shards]
    return [Part(True, nothing, nothing), *layers, Part(False, range(end, end), ids)]
