"""Embedding models and rerankers on float, against sentence-transformers."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn_llama
from qnn_llama.runner.embedding.batches import batches
from support import tiny
from support.embedders import MAX_TOKENS, MODELS, TEXTS, encoded, expected


@pytest.mark.parametrize("name", MODELS)
def test_float_equals_the_reference(saved, name):
    source = saved(name)
    with qnn_llama.load(source.folder, "float") as model:
        for options in ({}, {"prompt_name": "query"})[: 1 if "ranker" in name else 2]:
            result = encoded(model, **options)
            np.testing.assert_allclose(result.vectors, expected(source.reference, **options), atol=1e-4)
        assert [bool(count) for count in result.cut] == [text.startswith("a very") for text in TEXTS]
        assert max(result.tokens) == MAX_TOKENS and result.vectors.dtype == np.float32


def test_a_pair_is_cut_as_the_tokenizer_cuts_it(saved):
    source, texts = saved("bert ranker"), ["a " * count for count in (1, 21, 22, 23, 24, 44, 45, 90)]
    with qnn_llama.load(source.folder, "float") as model:
        for query in texts:
            ours = encoded(model, texts, query).vectors
            np.testing.assert_allclose(ours, expected(source.reference, texts, query), atol=1e-4)


def test_the_files_of_older_releases_and_a_bare_encoder(saved, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(saved("bert").folder, tmp_path / "model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_cls_token": True}
        | {"pooling_mode_mean_tokens": False},
        "sentence_roberta_config.json": {"max_seq_length": 20, "do_lower_case": False},
    }
    (folder / "sentence_bert_config.json").unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    for removed in ([], [*files, "config_sentence_transformers.json"]):
        for name in removed:
            (folder / name).unlink()
        with qnn_llama.load(folder, "float") as model:
            reference = SentenceTransformer(str(folder), device="cpu")
            np.testing.assert_allclose(encoded(model).vectors, expected(reference), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        ("bert", "1_Pooling/config.json", {"pooling_mode": "max"}, "pools by max"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", "config.json", {"type_vocab_size": 3}, "need"),
        ("bert", "sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ("bert", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "none of its prompts"),
        ("bert", "modules.json", [{"type": "mine.Transformer", "path": ""}], "mine.Transformer"),
        ("bert", "modules.json", [{"type": "x", "path": ""}, {"type": "y", "path": "../z"}], "beside it"),
        ("xlm-roberta", "2_Dense/config.json", {"activation_function": "os.system"}, "os.system"),
        ("bert ranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ("gemma3", "modules.json", None, "can't generate"),
    ],
)
def test_what_would_change_the_result_is_refused(saved, tmp_path, name, file, change, words):
    path = shutil.copytree(saved(name).folder, tmp_path / "model") / file
    content = json.loads(path.read_text())
    path.unlink()
    if change:
        path.write_text(json.dumps(content | change if isinstance(change, dict) else change))
    with pytest.raises(qnn_llama.CheckpointError, match=words):
        qnn_llama.load(tmp_path / "model", "float")


def test_mistakes_say_what_the_model_does(saved, checkpoint):
    with qnn_llama.load(saved("bert").folder, "float") as model:
        with pytest.warns(
            UserWarning, match="1 of 6 texts were cut to the model's 48 tokens, the first at index 4"
        ):
            model.embed(TEXTS)
        assert model.embed([]).shape == (0, 64)
        for call, words in [
            (model.session, "this one embeds"),
            (lambda: model.rerank("a", ["b"]), "can't rerank"),
            (lambda: model.embed("a"), "list of texts"),
            (lambda: model.embed([None]), "isn't text"),
            (lambda: model.embed(["\ud800"]), "surrogate"),
            (lambda: model.embed(["a"], prompt_name="title"), "Choose from query, document"),
        ]:
            with pytest.raises(qnn_llama.UsageError, match=words):
                call()
    with qnn_llama.load(checkpoint, "float") as model, pytest.raises(qnn_llama.UsageError, match="generates"):
        model.embed(["a"])


@given(st.lists(st.integers(1, 40)))
def test_each_text_is_in_one_call_that_holds_it(lengths):
    calls = batches(lengths, 40)
    assert sorted(index for call in calls for index in call) == list(range(len(lengths)))
    used = sorted(sum(lengths[index] for index in call) for call in calls)
    assert max(used, default=0) <= 40 and (len(used) < 2 or used[0] + used[1] > 40)


def test_a_lora_on_a_masked_language_model_and_one_that_adds_a_classifier(saved, tmp_path):
    import peft
    import transformers
    from sentence_transformers import SentenceTransformer

    base = shutil.copytree(saved("xlm-roberta ranker").folder, tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(base)
    tiny.randomized(transformers.AutoModelForMaskedLM.from_config(config)).save_pretrained(base)
    settings = {"r": 4, "target_modules": ["query", "value"], "init_lora_weights": False}
    reference = SentenceTransformer(str(base), device="cpu")
    before = expected(reference)
    reference.add_adapter(peft.LoraConfig(**settings))
    reference.save(str(tmp_path / "lora"), create_model_card=False)
    with qnn_llama.load(tmp_path / "lora", "float") as model:
        np.testing.assert_allclose(ours := encoded(model).vectors, expected(reference), atol=1e-5)
    assert abs(ours - before).max() > 1e-4

    ranker = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    peft.get_peft_model(ranker, peft.LoraConfig(task_type="SEQ_CLS", **settings)).save_pretrained(
        tmp_path / "b"
    )
    with pytest.raises(qnn_llama.CheckpointError, match="merge_and_unload"):
        qnn_llama.load(tmp_path / "b", "float")
    with pytest.raises(qnn_llama.CheckpointError, match="is a folder with"):
        qnn_llama.load(base, "float", tokenizer=base / "tokenizer.json")
