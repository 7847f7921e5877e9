"""Trains a LoRA for each of two tasks, adds both to one compiled bundle, and compares them with PEFT.

uv run scripts/bench_adapters.py wiki.test.raw WORK

The adapters and bundles are kept in WORK, and those that are there already are used again.
"""

import subprocess
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
import typer
from tasks import TASKS, Conversation, conversations

import qnn_llama
from qnn_llama.bundle import Bundle, is_bundle
from qnn_llama.evaluation.quality.metrics import kl_divergence
from qnn_llama.evaluation.report.traffic import step_traffic

RANK, STEPS, BATCH, TEST_ROWS = 16, 60, 4, 10
Tokenizer = transformers.PreTrainedTokenizerBase


def float_model() -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(qnn_llama.DEFAULT_MODEL, dtype=torch.float32)


def chat_ids(tokenizer: Tokenizer, messages: Conversation) -> list[int]:
    asking = messages[-1]["role"] == "user"
    return tokenizer.apply_chat_template(messages, add_generation_prompt=asking)["input_ids"]


def train(task: str, tokenizer: Tokenizer, folder: Path) -> None:
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model, rows = peft.get_peft_model(float_model(), settings), conversations(task, STEPS * BATCH)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEPS, pct_start=0.1)
    for start in range(0, len(rows), BATCH):
        batch = rows[start : start + BATCH]
        ids = [chat_ids(tokenizer, row) for row in batch]
        inputs = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        answers = inputs["attention_mask"].bool().clone()
        for number, row in enumerate(batch):
            answers[number, : len(chat_ids(tokenizer, row[:-1]))] = False
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model.get_decoder()(**inputs).last_hidden_state
            logits = model.lm_head(hidden[:, :-1][answers[:, 1:]])
        torch.nn.functional.cross_entropy(logits.float(), inputs["input_ids"][answers]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def kl_to_peft(bundle: Path, task: str, folder: Path, texts: dict[str, list[list[int]]]) -> str:
    reference, cells = peft.PeftModel.from_pretrained(float_model(), folder), []
    with qnn_llama.load(bundle) as model, torch.no_grad():
        for name, sequences in texts.items():
            expected = (reference(torch.tensor([ids])).logits[0] for ids in sequences)
            ours = (torch.from_numpy(model.logits(ids, adapter=task)) for ids in sequences)
            cells.append(f"{torch.cat(list(map(kl_divergence, expected, ours))).mean():.4f} on {name}")
    return ", ".join(cells)


def decode_bytes(path: Path) -> int:
    bundle = Bundle(path)
    return step_traffic(bundle, min(bundle.plan.shapes)).total_bytes


def main(text: Path, work: Path) -> None:
    """The first 8 windows of 512 tokens of TEXT are scored."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(qnn_llama.DEFAULT_MODEL, padding_side="right")
    plain, bundle = work / "plain", work / "adaptable"
    for task in (task for task in TASKS if not (work / task).exists()):
        train(task, tokenizer, work / task)
    if not is_bundle(plain):
        qnn_llama.export(soc="SM8650", output=plain)
    if not is_bundle(bundle):
        qnn_llama.export(plain, soc="SM8650", adapter_rank=RANK, output=bundle)
    print(f"A decode step: {decode_bytes(bundle):,} bytes, and {decode_bytes(plain):,} without adapters")
    ids = tokenizer(text.read_text("utf-8")[:40_000])["input_ids"]
    windows = [ids[start : start + 512] for start in range(0, 8 * 512, 512)]
    tests = {task: conversations(task, TEST_ROWS, seed=1) for task in TASKS}
    for task, rows in tests.items():
        started, folder = time.perf_counter(), work / task
        command = [sys.executable, "-m", "qnn_llama", "adapt", bundle, folder, "--name", task]
        subprocess.run(command, check=True)
        print(f"{task}: adapt took {time.perf_counter() - started:.0f} s", flush=True)
        texts = {text.name: windows, "its task": [chat_ids(tokenizer, row) for row in rows]}
        print(f"{task}: KL to PEFT {kl_to_peft(bundle, task, folder, texts)}", flush=True)
    right = dict.fromkeys(TASKS, 0)
    with qnn_llama.load(bundle) as model:
        sessions = {task: model.session(adapter=task) for task in TASKS}
        for number in range(TEST_ROWS):
            for task, session in sessions.items():
                *question, answer = tests[task][number]
                right[task] += session.chat(question, max_new_tokens=64).text == answer["content"]
    print(f"Answering by turns, right of {TEST_ROWS}: {right}")


if __name__ == "__main__":
    typer.run(main)
