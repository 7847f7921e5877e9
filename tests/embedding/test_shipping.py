"""Embedding models and rerankers once they are quantized: on each engine, in C, and behind the server."""

import io
import json
from pathlib import Path

import numpy as np
import openai
import pytest

import qnn_llama
from qnn_llama.cli import main
from support.embedders import MODELS, QUERY, TEXTS, encoded, expected
from support.native import compile_c, pack_for_app
from support.serving import send, serving


def assert_near(ours, theirs, share):
    assert np.linalg.norm(ours - theirs) <= share * np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def assert_c_equals_python(runtime, tmp_path_factory):
    run = compile_c(Path(__file__).with_name("app.c"), runtime, tmp_path_factory.mktemp("c"))

    def check(pack):
        with qnn_llama.load(pack) as model:
            reranks = model.plan.pooling.reranks
            result = encoded(model, **{} if reranks else {"prompt_name": "query"})
        values, counts = run(pack, QUERY * reranks, *TEXTS)
        np.testing.assert_allclose(values, result.vectors.ravel(), atol=1e-5)
        assert counts == {"tokens": [*result.tokens], "cut": [*result.cut], "rows": result.rows}
        return model.engine_name

    return check


@pytest.mark.parametrize("name", MODELS)
def test_sim_and_the_cpu_are_near_the_reference_whatever_shares_a_call(saved, exported, name):
    for engine in ("sim", "cpu"):
        with qnn_llama.load(exported(name), engine) as model:
            together = encoded(model).vectors
            assert_near(together, expected(saved(name).reference), 0.04)
            alone = np.concatenate([encoded(model, [text]).vectors for text in TEXTS])
            np.testing.assert_array_equal(together, alone)


@pytest.mark.parametrize("name", MODELS)
def test_c_equals_python_on_the_cpu(exported, name, assert_c_equals_python, tmp_path):
    assert assert_c_equals_python(pack_for_app(exported(name), tmp_path / "pack")) == "cpu"


@pytest.mark.htp
@pytest.mark.parametrize("name", ["bert ranker", "gemma3"])
def test_on_the_emulator(exported, name, assert_c_equals_python, tmp_path):
    verified = qnn_llama.verify(bundle := exported(name, "SM8650"))
    assert [(each.stage, each.status) for each in verified.checks] == [
        (stage, "passed") for stage in ("files", "float", "sim", "htp")
    ]
    assert assert_c_equals_python(pack_for_app(bundle, tmp_path / "pack", emulator=True)) == "npu"


def test_verify_sees_a_mask_that_leaks(exported, monkeypatch):
    assert qnn_llama.verify(exported("bert")).passed
    leaking = lambda lengths, *_: np.zeros((1, 1, sum(lengths), sum(lengths)), np.float32)  # noqa: E731
    monkeypatch.setattr("qnn_llama.runner.embedding.batches.text_mask", leaking)
    assert qnn_llama.verify(exported("bert")).first_failure.stage == "cpu"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_commands(saved, command, tmp_path, monkeypatch):
    source, bundle, rows = saved("qwen3"), tmp_path / "bundle", tmp_path / "rows.jsonl"
    rows.write_text("\n".join(json.dumps({"text": f"note {n * n}"}) for n in range(100)))
    export = ("export", source.folder, "--soc", "cpu", "--context", 40)
    assert command(*export, "--dry-run")[0] == 0
    code, printed, notes = command(*export, "--calib", rows, "-o", bundle)
    assert code == 0 and "On your data" in printed and "embed" in printed and "cut to 40 tokens" in notes
    assert "64 dimensions by lasttoken" in command("show", bundle)[1]

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"\ufeffa\r\n\r\n{'b' * 50}\r\n".encode())))
    _, printed, notes = command("embed", bundle, "--prompt-name", "query", "--json")
    result = json.loads(printed)
    assert (result["tokens"], result["cut"]) == ([8, 7, 40], [0, 0, 17]) and "1 of 3 texts were cut" in notes
    assert_near(result["embeddings"][:2], expected(source.reference, ["a", ""], prompt_name="query"), 0.04)

    for mistake in (
        ("run", bundle, "Hi"),
        ("eval", bundle),
        ("bench", bundle),
        ("pack", bundle, "--for", "genie", "-o", tmp_path / "pack"),
        ("pack", bundle, "--for", "app", "--system", "Hi", "-o", tmp_path / "pack"),
        (*export, "--adapter-rank", 4),
    ):
        code, _, notes = command(*mistake)
        assert code == 1 and "is for a model that generates text" in notes


def test_the_openai_client_embeds(exported):
    with qnn_llama.load(exported("bert")) as model, serving(model) as client:
        result = encoded(model)
        for options in ({}, {"encoding_format": "float"}):
            response = client.embeddings.create(model="tiny", input=TEXTS, **options)
            np.testing.assert_array_equal([each.embedding for each in response.data], result.vectors)
        assert response.usage.prompt_tokens == sum(result.tokens) and response.data[4].cut_tokens
        assert client.get(str(client.base_url.join("/health")), cast_to=object) == {"status": "ok"}
        for options in ({"input": [[1, 2]]}, {"input": []}, {"input": "a", "dimensions": 8}):
            with pytest.raises(openai.BadRequestError):
                client.embeddings.create(model="tiny", **options)
        with pytest.raises(openai.BadRequestError, match="this one embeds"):
            client.completions.create(model="tiny", prompt="a")


def test_the_server_reranks(exported):
    with qnn_llama.load(exported("bert ranker")) as model, serving(model) as client:
        scores, body = encoded(model).vectors[:, 0], {"query": QUERY, "documents": TEXTS, "top_n": 3}
        results = json.load(send(client, json.dumps(body), "/v1/rerank").getresponse())["results"]
    best = [(index, TEXTS[index], scores[index]) for index in np.argsort(-scores)[:3]]
    assert [(each["index"], each["document"]["text"], each["relevance_score"]) for each in results] == best
