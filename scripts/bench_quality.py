"""The quality table: each scheme exported, scored on sim against float, and compared with the emulator.

uv run scripts/bench_quality.py wiki.test.raw WORK
uv run scripts/bench_quality.py wiki.test.raw WORK --rows 16a4w:best --other code.py chats.jsonl

Bundles are kept in WORK, and one that is there already is scored again without exporting.
"""

import argparse
from contextlib import suppress
from pathlib import Path

import torch

import qnn_llama
from qnn_llama.bundle import Bundle, is_bundle
from qnn_llama.data.documents import DataFile
from qnn_llama.evaluation.quality.metrics import kl_divergence
from qnn_llama.evaluation.quality.scoring import evaluation_samples

ROUNDED = ("16a8w", "16a4w_block", "16a4w", "8a8w")  # the schemes in which the effort matters
ROWS = [f"{scheme}:{effort}" for scheme in ROUNDED for effort in ("fast", "best")]
ROWS += ["16a16w:fast", "fp16:fast"]


def emulator_kl(path: Path, text: Path, tokens: int) -> tuple[float, float]:
    """KL(sim || emulator) and KL(float || sim), on the text's first tokens."""
    (sample,) = evaluation_samples(Bundle(path), DataFile(text), 1, tokens)
    logits = []
    for engine in ("float", "sim", "htp"):
        with qnn_llama.load(path, engine) as model:
            logits.append(torch.from_numpy(model.logits(sample.ids)))
    exact, simulated, emulated = logits
    return float(kl_divergence(simulated, emulated).mean()), float(kl_divergence(exact, simulated).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="its first 8 windows of 512 tokens are scored")
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default=qnn_llama.DEFAULT_MODEL)
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="SCHEME:EFFORT")
    parser.add_argument("--other", nargs="*", type=Path, default=[], help="more texts, 2 windows of each")
    parser.add_argument("--emulator-tokens", type=int, default=128, help="0 leaves the emulator out")
    options = parser.parse_args()
    for row in options.rows:
        scheme, effort = row.split(":")
        path = options.work / f"{scheme}-{effort}"
        if not is_bundle(path):
            with suppress(qnn_llama.RuinedError):  # its figures are wanted too
                qnn_llama.export(options.model, soc="SM8650", ptq=scheme, effort=effort, output=path)
        quality = qnn_llama.evaluate(path, text=options.text)
        cells = [
            f"KL {quality.kl:.4f}",
            f"perplexity {quality.perplexity:.2f} ({quality.float_perplexity:.2f})",
            f"top-1 {quality.top1:.1%}",
            f"export {Bundle(path).manifest.export_seconds:.0f} s",
        ]
        for text in options.other:
            cells.append(f"{text.name} KL {qnn_llama.evaluate(path, text=text, windows=2).kl:.4f}")
        if options.emulator_tokens:
            emulated, simulated = emulator_kl(path, options.text, options.emulator_tokens)
            cells.append(f"emulator to sim {emulated:.4f} (sim to float {simulated:.4f})")
        print(" | ".join([scheme, effort, *cells]), flush=True)


if __name__ == "__main__":
    main()
