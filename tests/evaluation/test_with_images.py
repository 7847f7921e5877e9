"""Rows with images in --calib and in eval --task, and the image encoder in verify."""

import base64
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.bundle.weights import load_weights, save_weights
from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.data.documents import DataFile
from qnn_llama.evaluation.verify.encoder_check import EncoderCheck
from qnn_llama.htp.emulator import Emulator
from qnn_llama.model.pytorch import interpreter
from qnn_llama.pipeline.origins import open_origin
from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest
from qnn_llama.progress import Progress
from support.vision import asking, photo, reference_inputs, save_seeing_model

ANSWER = {"role": "assistant", "content": "Red."}
IMAGE, TEXT = {"type": "image"}, {"type": "text", "text": "What?"}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def write_rows(path, *rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def origin(model, rows):
    return open_origin(
        ExportRequest(model=str(model), chips=(), quantization=QuantizationRequest(calib=(rows,)))
    )


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A folder with the model and two photos, and the model and its processor in transformers."""
    folder = tmp_path_factory.mktemp("seeing")
    for seed in (0, 1):
        photo(40, 30, seed).save(folder / f"{seed}.png")
    return folder, *save_seeing_model(folder / "model", "smolvlm", size={"longest_edge": 32})


@pytest.fixture(scope="module")
def exported(seeing):
    folder = seeing[0]
    rows = write_rows(folder / "train.jsonl", {"question": "What?", "answer": "Red.", "image": "0.png"})
    sizes = {"context": 64, "prefill": 16}
    return qnn_llama.export(folder / "model", soc="SM8650", calib=rows, output=folder / "bundle", **sizes)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user({"type": "image", "image": "a.png"}, TEXT), ANSWER]},
        {"messages": [user({"type": "image_url", "image_url": {"url": "a.png"}}, TEXT), ANSWER]},
        {"messages": [user(IMAGE | {"text": None}, TEXT), ANSWER], "images": [{"path": "a.png"}]},
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}, ANSWER], "image": "a.png"},
        {"question": "What?", "answer": "Red.", "image": "a.png"},
    ],
)
def test_images_as_data_sets_name_them(tmp_path, row):
    file = DataFile(write_rows(tmp_path / "rows.jsonl", row), images=True)
    assert list(file) == [(user(IMAGE | {"image": str(tmp_path / "a.png")}, TEXT), ANSWER)] and not file.notes


def test_calibration_sees_the_processors_ids_and_pixels(seeing, checkpoint):
    folder, _, processor = seeing
    url = "data:image/png;base64," + base64.b64encode((folder / "1.png").read_bytes()).decode()
    row = {"messages": [user({"type": "image_url", "image_url": {"url": url}}, TEXT), ANSWER]}
    rows = write_rows(folder / "rows.jsonl", *[row] * 20)
    answer = ANSWER | {"content": [{"type": "text", "text": "Red."}]}
    expected = reference_inputs(processor, [*asking("What?"), answer], [photo(40, 30, 1)])
    made = origin(folder / "model", rows)
    own = [each for each in made._job.image_samples if list(each.ids) == expected["input_ids"][0].tolist()]
    assert len(own) == 16 < len(made._job.image_samples) and "16 of your images" in " ".join(made.notes)
    pixels = expected["pixel_values"][0, -1].permute(1, 2, 0)
    np.testing.assert_allclose(own[0].tiles[0] / 127.5 - 1, pixels, atol=1e-5)
    assert "images in --calib aren't used" in " ".join(origin(checkpoint, rows).notes)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "What?", "image": "gone.png"}, "gone.png can't be read"),
        ({"prompt": "What?", "image": "https://example.com/a.png"}, "Nothing is fetched"),
        ({"prompt": "<image><image>", "image": "0.png"}, "mark 2 images"),
        ({"messages": [user(IMAGE, TEXT)]}, "names no file"),
    ],
)
def test_an_image_that_isnt_there_is_refused(seeing, row, words):
    with pytest.raises(qnn_llama.UsageError, match=words):
        origin(seeing[0] / "model", write_rows(seeing[0] / "bad.jsonl", row))


@pytest.mark.htp
def test_a_task_with_images_gets_transformers_answers(seeing, exported):
    folder, model, processor = seeing
    rows = []
    for seed in (0, 1):
        inputs = reference_inputs(processor, asking("What?"), [photo(40, 30, seed)])
        new = model.generate(**inputs, max_new_tokens=6, suppress_tokens=range(len(processor.tokenizer), 288))
        answer = processor.decode(new[0, inputs["input_ids"].shape[1] :])
        rows.append({"question": "What?", "answer": answer, "image": f"{seed}.png"})
    assert rows[0]["answer"] != rows[1]["answer"]
    task = write_rows(folder / "test.jsonl", *rows)
    assert qnn_llama.evaluate_task(exported, task, max_new_tokens=6).float_score == 1


@pytest.mark.htp
def test_verify_names_an_encoder_graph_that_is_wrong(exported, monkeypatch):
    execute, (call,) = Emulator.execute, Bundle(exported).plan.encoder
    assert [
        (check.stage, check.status) for check in qnn_llama.verify(exported).checks if "enc" in check.stage
    ] == [(f"encoder {stage}", "passed") for stage in ("float", "sim", "htp")]

    def rows_reversed(emulator, binary, graph, codes):
        outputs = execute(emulator, binary, graph, codes)
        return [outputs[0][:, :, ::-1]] if graph.name == call.graph else outputs

    monkeypatch.setattr(Emulator, "execute", rows_reversed)
    assert qnn_llama.verify(exported).first_failure.graphs == (call.graph,)


@pytest.mark.htp
def test_verify_locates_a_damaged_encoder_weight(exported, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "copy")
    weights, name = load_weights(file := copy / "weights/encoder_2.safetensors"), "encoder.2.down_proj.weight"
    save_weights(file, weights | {name: replace(weights[name], codes=weights[name].codes[::-1])})
    failure = qnn_llama.verify(copy, "sim").first_failure
    assert (failure.stage, failure.location) == ("encoder sim", "encoder block 2")


@pytest.mark.parametrize("kind", ["smolvlm", "llava"])
def test_the_float_encoder_is_compared_with_transformers(tmp_path, kind, monkeypatch):
    save_seeing_model(tmp_path, kind)
    check = EncoderCheck(None, open_checkpoint(tmp_path), Progress())
    with torch.no_grad():
        assert check.against_transformers().status == "passed"
        monkeypatch.setitem(interpreter._PLAIN_KERNELS, "softmax", torch.sigmoid)
        assert check.against_transformers().status == "failed"
