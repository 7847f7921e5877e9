"""The native runtime's own processor time for each generated token, and its memory.

    python scripts/bench_native.py TEXT_FILE

The model has Llama-3.2-1B's shapes at context 4096. A scripted back end stands in for the NPU: it writes every
output, and recites the text. Its own time is left out. The reply is the last 512 tokens of the context.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from huggingface_hub import hf_hub_download

from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.progress import Progress
from qnn_llama.targets.native.cargo import compiled
from qnn_llama.text.spec import TokenizerSpec

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.stand_in import HashModel

CONFIG = ModelConfig("llama", 128_256, 2048, 8192, 32, 8, 64, 131_072, 1e-5, (Rope(64),), (Layer(0),) * 16)
CONTEXT, REPLY = 4096, 512
SIZES = {"contexts": (CONTEXT,), "prefill": 128, "chained": True}
SAMPLINGS = {
    "greedy": {},
    "top-k 40, top-p 0.9": {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1},
    "top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="one with Llama 3's tokens")
    parser.add_argument("--cache", default="uint8", choices=["uint8", "uint16"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        with compiled(None, Progress(), also=["--examples"]) as built:
            program = shutil.copy(built / "examples" / "stand-in", folder)
            print(f"libqnn_llama.so: {(built / 'libqnn_llama.so').stat().st_size / 1e6:.1f} MB")
        (folder / "text").write_text(arguments.text.read_text("utf-8")[: 8 * CONTEXT], "utf-8")
        model = HashModel(folder / "pack", CONFIG, cache=arguments.cache, **SIZES)
        tokenizer = Path(hf_hub_download(arguments.tokenizer, "tokenizer.json")).read_text("utf-8")
        command = [program, "bench", model.write_pack(TokenizerSpec(tokenizer)), folder / "text"]
        cache_bytes = sum(cache.heads * cache.size for cache in model.plan.caches) * CONTEXT
        cache_bytes *= np.dtype(arguments.cache).itemsize
        print("| Sampling | Speculating | ms a token | Tokens a call | MB loading | MB chatting |")
        print("|---|---|---|---|---|---|")
        for label, sampling in SAMPLINGS.items():
            for speculate in (False, True):
                options = json.dumps(sampling | {"max_new_tokens": REPLY, "seed": 1, "speculate": speculate})
                outputs = (subprocess.check_output([*command, options]) for _ in range(arguments.repeats))
                print(f"| {label} | {speculate} | {figures(list(map(json.loads, outputs)), cache_bytes)} |")


def figures(runs: list[dict[str, float]], cache_bytes: int) -> str:
    """Memory is the process's peak, without the KV cache."""
    milliseconds = statistics.median(run["ms_per_token"] for run in runs)
    loading = max(1024 * run["load_peak_kb"] for run in runs)
    chatting = max(1024 * run["peak_kb"] - cache_bytes for run in runs)
    per_call = runs[0]["tokens"] / runs[0]["decode_calls"]
    return f"{milliseconds:.2f} | {per_call:.2f} | {loading / 1e6:.0f} | {chatting / 1e6:.0f}"


if __name__ == "__main__":
    main()
