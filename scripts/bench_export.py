"""Time and peak memory of an export, all its processes together, with the traffic of the result.

uv run scripts/bench_export.py smollm2 WORK --against OTHER_CHECKOUT --busy
uv run scripts/bench_export.py llama-3.2-1b WORK --context 4096 --ptq 16a4w_block
uv run scripts/bench_export.py llama-3.2-1b WORK --layers 2

A Llama shape gets SmolLM2's tokenizer and random weights. Other options go to `qnn-llama export`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from qnn_llama import DEFAULT_MODEL

CHECKOUT = Path(__file__).resolve().parents[1]
COMMON = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "intermediate_size": 8192,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
SHAPES = {
    "llama-3.2-1b": {"hidden_size": 2048, "num_attention_heads": 32, "head_dim": 64, "num_hidden_layers": 16},
    "llama-3.2-3b": {
        "hidden_size": 3072,
        "num_attention_heads": 24,
        "head_dim": 128,
        "num_hidden_layers": 28,
    },
}


def write_random_checkpoint(folder: Path, config: dict) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import save_file

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads")
    )
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    files = [{"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}]
    files += [
        {f"layers.{n}.{name}": shape for name, shape in layer.items()}
        for n in range(config["num_hidden_layers"])
    ]
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    places = {}
    for number, shapes in enumerate(files):
        tensors = {
            f"model.{name}.weight": (
                0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)
            ).bfloat16()
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"model-{number:05}.safetensors")
        places |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(DEFAULT_MODEL, name), folder / name)
    (folder / "config.json").write_text(json.dumps(config))


def timed_export(title: str, checkout: Path, bundle: Path, arguments: list[str]) -> float:
    """Prints the times, and the largest sum of resident memory over the processes. Returns the seconds."""
    command = [
        sys.executable,
        checkout / "scripts/export_llama.py",
        "--soc",
        "SM8650",
        "-o",
        bundle,
        *arguments,
    ]
    started, peak = os.times(), 0
    process = psutil.Popen(command, env=os.environ | {"PYTHONPATH": str(checkout)})
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    _, _, user, system, seconds = (now - before for now, before in zip(os.times(), started, strict=True))
    print(
        f"\n{title}: {seconds:.0f} s, {user + system:.0f} s of processor time, peak memory {peak / 1e9:.2f} GB"
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help=f"smollm2, {', '.join(SHAPES)}, or any model that export takes")
    parser.add_argument("work", type=Path, help="a folder for the checkpoint and the bundle")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--against", type=Path, help="also export with this other checkout's code")
    parser.add_argument("--busy", action="store_true", help="also export while a process keeps a core busy")
    options, passed_on = parser.parse_known_args()
    source = DEFAULT_MODEL if options.model == "smollm2" else options.model
    if options.model in SHAPES:
        config = (
            COMMON | SHAPES[options.model] | ({"num_hidden_layers": options.layers} if options.layers else {})
        )
        folder = options.work / f"{options.model}-{config['num_hidden_layers']}-layers"
        if not (folder / "config.json").exists():
            write_random_checkpoint(folder, config)
        source = str(folder)
    options.work.mkdir(parents=True, exist_ok=True)
    # A folder for each export, because it would reuse the weights of a bundle beside it.
    runs, arguments = Path(tempfile.mkdtemp(prefix="export-", dir=options.work)), [source, *passed_on]
    seconds = timed_export("Whole export", CHECKOUT, runs / "plain/bundle", arguments)
    subprocess.run([sys.executable, "-m", "qnn_llama", "show", runs / "plain/bundle"], check=True)
    if options.against:
        other = timed_export(
            "The other checkout", options.against.resolve(), runs / "other/bundle", arguments
        )
        print(f"This checkout takes {seconds / other:.2f} times as long.")
    if options.busy:
        spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            busy = timed_export("With a busy core", CHECKOUT, runs / "busy/bundle", arguments)
        finally:
            spinner.kill()
        print(f"That is {busy / seconds:.2f} times as long.")


if __name__ == "__main__":
    main()
