"""Run with an earlier release's code, whose folder is the argument, beside the checkpoint `model`."""

import sys
from pathlib import Path

import numpy as np
import torch

import qnn_llama

assert qnn_llama.__file__.startswith(sys.argv[1])
torch.set_num_threads(1)


def record(folder, engine, **adapter):
    """What test_released_formats.py's `assert_as_recorded` repeats."""
    name = f"{engine}_{adapter['adapter']}" if adapter else engine
    with qnn_llama.load(folder, engine) as model:
        session = model.session("Olá", **adapter)
        reply = session.chat("Hi", max_new_tokens=8, temperature=0, top_k=0).tokens
        session.save(f"{name}.session")
        np.savez(name, logits=model.logits(range(20), **adapter), reply=reply, next=session.feed([5, 6]))


sizes = {"soc": "SM8650", "context": 64, "prefill": 8, "output": "bundle"}
if not Path("lora").exists():
    qnn_llama.export("model", shards=2, **sizes)
    for engine in ("float", "sim", "htp"):
        record("bundle", engine)
else:
    from qnn_llama.bundle import Bundle
    from qnn_llama.progress import Progress
    from qnn_llama.quantizers import job
    from qnn_llama.targets.app.packing import write_pack

    job.count_replies = lambda *_: None  # it takes minutes, and only adds rows to the table of continuations
    bundle = Bundle(qnn_llama.export("model", draft="draft", adapter={"tuned": "lora"}, **sizes))
    assert bundle.plan.shortlist and bundle.draft.plan.shortlist
    write_pack(bundle, Path("pack"), [bundle.chip], "Be brief.", True, Progress())
    write_pack(bundle, Path("device_pack"), [bundle.chip], None, False, Progress())
    record("bundle", "sim", adapter="tuned")
    record("bundle", "htp", adapter="tuned")
    record("bundle", "htp")
    with qnn_llama.load("pack") as model, qnn_llama.load("pack/draft") as draft:
        reply = model.session().chat("Hi", top_k=0).tokens
        np.savez("pack", logits=model.logits(range(8)), draft=draft.logits(range(8)), reply=reply)
