import json
import re
from dataclasses import replace
from datetime import datetime
from unittest.mock import Mock

import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Quality
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.cli.quality import quality_lines
from qnn_llama.data import sequences
from qnn_llama.data.documents import read_documents
from qnn_llama.evaluation.quality.verdict import warning
from qnn_llama.evaluation.report.summary import summarize
from qnn_llama.model.graph import Tensor
from qnn_llama.model.pytorch.samples import Sample
from qnn_llama.pipeline import exporter
from qnn_llama.pipeline.origins import open_origin
from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest
from qnn_llama.quantizers.calibration.encodings import choose_encoding
from qnn_llama.quantizers.calibration.ranges import RangeRecorder
from qnn_llama.quantizers.job import QuantizationJob
from qnn_llama.text.tokenizer import Tokenizer
from support import tiny


def test_calibration_sees_role_tokens_and_first_and_late_positions(tmp_path):
    checkpoint = open_checkpoint(
        tiny.save_checkpoint(tmp_path, tiny.tiny_model(max_position_embeddings=4096))
    )
    chats = [
        ({"role": "user", "content": f"Question {n}?"}, {"role": "assistant", "content": "Yes."})
        for n in range(99)
    ]
    passages = sequences.shuffled_passages(checkpoint.config, Tokenizer(checkpoint.tokenizer), chats, 2000)
    samples = sequences.as_samples(checkpoint.config, passages)
    assert [len(sample.ids) for sample in samples] == [512] * 4
    assert tiny.byte_tokenizer().decode(samples[0].ids).startswith("<|im_start|>user\nQuestion")
    assert min(sample.first_position for sample in samples) == 0
    assert max(sample.first_position for sample in samples) + 512 == 4096


@pytest.mark.htp
def test_one_tokens_huge_activations_dont_spoil_the_others(tmp_path):
    """As in real models, one neuron fires hugely on the token that starts a turn, and nowhere else."""
    model = tiny.tiny_model()
    with torch.no_grad():
        embedding, mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
        embedding[:, 0] = 0
        embedding[257] = torch.eye(64)[0] * 50
        model.model.layers[0].self_attn.o_proj.weight[0] = 0
        mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = torch.eye(64)[0] * 6
        mlp.down_proj.weight[:, 0] = torch.eye(64)[1]
    source = tiny.save_checkpoint(tmp_path / "model", model)
    facts = {
        ptq: summarize(
            Bundle(qnn_llama.export(source, soc="SM8650", ptq=ptq, context=32, output=tmp_path / ptq))
        )
        for ptq in ("16a8w", "8a8w")
    }
    assert facts["16a8w"]["quality"]["kl"] < 0.003
    assert facts["8a8w"]["quality"]["kl"] < 0.02
    assert "layers.0.down" in facts["8a8w"]["kept_at_16_bits"]
    assert "layers.1.qkv" not in facts["8a8w"]["kept_at_16_bits"]


CHAT = [{"role": "user", "content": "Ticket 7 is late"}, {"role": "assistant", "content": "Sorry."}]


def test_text_that_is_already_in_the_template_keeps_its_role_tokens(checkpoint, tmp_path):
    theirs = tiny.byte_tokenizer()
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"text": theirs.apply_chat_template(CHAT, tokenize=False)})
    )
    (document,) = read_documents(tmp_path / "rows.jsonl")
    ids = sequences.encode_document(Tokenizer(open_checkpoint(checkpoint).tokenizer), document)
    assert ids == theirs.apply_chat_template(CHAT, return_dict=False)


def test_tools_and_calls_are_rendered_as_in_training_or_else_kept_as_text(checkpoint, tmp_path):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}{% endfor %}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "track", "description": "Finds a parcel"}}]
    call = {"name": "track", "arguments": {"id": 7}}
    stored = {"function": call | {"arguments": json.dumps(call["arguments"])}}
    row = {"messages": [CHAT[0], {"role": "assistant", "tool_calls": [stored]}], "tools": json.dumps(tools)}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (document,) = read_documents(tmp_path / "rows.jsonl")
    theirs, spec = tiny.byte_tokenizer(template), open_checkpoint(checkpoint).tokenizer
    messages = [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}]
    ids = sequences.encode_document(Tokenizer(replace(spec, chat_template=template)), document)
    assert ids == theirs.apply_chat_template(messages, tools=tools, return_dict=False)
    plain = theirs.decode(sequences.encode_document(Tokenizer(spec), document))
    assert "Finds a parcel" in plain and '{"id": 7}' in plain


def test_an_export_is_the_same_job_after_midnight(tmp_path, monkeypatch):
    source = tiny.save_checkpoint(tmp_path, chat_template="{{ strftime_now('%d %b') }}" + tiny.CHATML)
    request, keys, prompts = (
        ExportRequest(model=str(source), chips=(), quantization=QuantizationRequest()),
        set(),
        set(),
    )
    for day in (1, 2):
        monkeypatch.setattr(
            "qnn_llama.text.template.datetime", Mock(now=Mock(return_value=datetime(2030, 1, day)))
        )
        origin = open_origin(request)
        keys.add(origin.key)
        prompts.add(Tokenizer(origin.tokenizer).render(CHAT, False))
    assert (len(keys), len(prompts)) == (1, 2)


def test_narrow_data_adds_to_the_general_text_and_some_is_held_out(checkpoint, tmp_path, monkeypatch):
    rows = [json.dumps({"text": f"<{n}> late parcel " * 4}) for n in range(300)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows + rows[:150]))
    seen, measured = [], []
    run, measure = QuantizationJob.run, exporter.measure
    monkeypatch.setattr(
        QuantizationJob, "run", lambda job, *rest: seen.append(job.passages) or run(job, *rest)
    )
    monkeypatch.setattr(
        exporter, "measure", lambda *given, **options: measured.append(given[2]) or measure(*given, **options)
    )
    monkeypatch.setattr(exporter, "host_problem", lambda: "compiling is left out")
    plain, mixed = (
        summarize(Bundle(qnn_llama.export(checkpoint, soc="SM8650", calib=calib, output=tmp_path / name)))
        for name, calib in (("plain", []), ("mixed", tmp_path / "rows.jsonl"))
    )

    def rows_in(passages):
        return set(re.findall(r"<(\d+)>", " ".join(map(tiny.byte_tokenizer().decode, passages))))

    held_out = [sample.ids for sample in measured[-1]]
    assert set(seen[0]) < set(seen[1]) and rows_in(seen[1][:4])
    assert rows_in(held_out) and not rows_in(held_out) & rows_in(seen[1])
    assert plain["own_quality"] is None and list(quality_lines(plain)) == ["Quality"]
    assert mixed["own_quality"]["tokens"] == sum(map(len, held_out)) and 0 < mixed["own_quality"]["kl"] < 0.01
    assert "your task" in quality_lines(mixed)["Which to believe"]
    again = qnn_llama.export(tmp_path / "mixed", soc="SM8750", output=tmp_path / "again")
    assert summarize(Bundle(again))["own_quality"] == mixed["own_quality"]


@pytest.mark.parametrize(
    ("general", "own", "words"),
    [
        (0.6, 0.01, "other subjects"),
        (0.1, 0.6, "RUINED.*on your data"),
        (0.6, None, "RUINED"),
        (0.1, 0.1, "^None"),
    ],
)
def test_the_verdict_puts_the_users_data_first(general, own, words):
    assert re.search(words, str(warning(*(kl and Quality(1, 1, kl, 1, 1) for kl in (general, own)))))


@pytest.mark.parametrize(("large_tokens", "end"), [(1, 5.0), (30, 8.0)])
def test_8_bit_keys_give_up_a_rare_peak_but_no_channel_that_is_often_large(large_tokens, end):
    recorder, key = RangeRecorder(), Tensor("key", (1, 2, 100, 16), "layers.0.key", "cache")
    for count in (0, large_tokens):
        keys = torch.ones(key.shape)
        keys[0, 0, 1:, 0], keys[0, 1, 1 : 1 + count, 3] = 5, -8
        recorder.observer(Sample((0,) * 100))(key, keys)
    narrow, wide = (choose_encoding(None, recorder.ranges(), key.quantity, t) for t in ("uint8", "uint16"))
    assert narrow.scale * 127 == pytest.approx(end, rel=0.02)
    assert wide.scale * 32767 > 8
