"""How far a layer's state drifts over a whole context, in each type that it can have.

uv run scripts/bench_states.py WORK

Random weights hide range problems, so it trains a small LFM2 and a small Qwen3.5, on the bytes of Python's own
library. Weights have 16 bits, so that what is left is the activations' and the state's error. Models and bundles are
kept in WORK, and those that are there already are used again.
"""

import argparse
import math
import sysconfig
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import qnn_llama
from qnn_llama.bundle import is_bundle
from qnn_llama.evaluation.quality.metrics import kl_divergence

CONTEXT, BATCH, TRAINED_TOKENS = 1024, 4, 128
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
KINDS = {
    "lfm2": {"full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "full_attention_interval": 3,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 32,
    },
}
HELD_OUT = "argparse.py"


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def train(kind: str, ids: torch.Tensor, steps: int, folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # decays underflow, and denormal numbers are slow
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=CONTEXT, **SIZES, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        # transformers starts every head with a memory of one token. These start with 5 to 5,000, as published ones do.
        if name.endswith("A_log"):
            parameter.data = torch.linspace(math.log(0.2), math.log(2), len(parameter))
        if name.endswith("dt_bias"):
            parameter.data = torch.logspace(-3, -1, len(parameter)).expm1().log()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        batch = ids[torch.randint(len(ids) - TRAINED_TOKENS, (BATCH, 1)) + torch.arange(TRAINED_TOKENS)]
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    print(f"{kind}: {loss.item():.2f} nats a byte after {steps} steps", flush=True)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))


def drift(bundle: Path, engine: str, ids: list[int], expected: torch.Tensor) -> str:
    """The mean KL in each quarter of the context, token by token and then in chunks."""
    with qnn_llama.load(bundle, engine) as model:
        session = model.session()
        both = np.stack([session.feed([token]) for token in ids]), model.logits(ids)
    quarters = (kl_divergence(expected, torch.from_numpy(logits)).view(4, -1).mean(1) for logits in both)
    return " | ".join(" ".join(f"{kl:.1e}" for kl in each) for each in quarters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    parser.add_argument("--engines", nargs="+", default=["sim", "htp"])
    options = parser.parse_args()
    library, tokenizer = Path(sysconfig.get_path("stdlib")), byte_tokenizer()
    texts = {path.name: path.read_text("utf-8") for path in sorted(library.glob("[a-h]*.py"))}
    ids = tokenizer.encode(texts.pop(HELD_OUT)).ids[:CONTEXT]
    for kind in options.kinds:
        if not ((folder := options.work / kind) / "tokenizer.json").exists():
            train(kind, torch.tensor(tokenizer.encode("".join(texts.values())).ids), options.steps, folder)
        with torch.no_grad():
            reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
            expected = reference(torch.tensor([ids])).logits[0]
        for dtype in ("float16", "uint16"):
            bundle, recipe = options.work / f"{kind}-{dtype}", options.work / f"{dtype}.yaml"
            recipe.write_text(f"activations: {{state: {dtype}}}")
            if not is_bundle(bundle):
                sizes = {"context": CONTEXT, "prefill": 64}
                qnn_llama.export(folder, soc="SM8650", ptq="16a16w", recipe=recipe, output=bundle, **sizes)
            for engine in options.engines:
                print(f"| {kind} | {dtype} | {engine} | {drift(bundle, engine, ids, expected)} |", flush=True)


if __name__ == "__main__":
    main()
