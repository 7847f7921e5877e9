"""Qualcomm's libGenie runs what pack writes, on the emulator."""

import json
import shutil

import pytest
import tokenizers

import qnn_llama
from qnn_llama.bundle import Bundle
from qnn_llama.errors import EngineError
from qnn_llama.progress import Progress
from qnn_llama.targets.genie.packing import Pack, PackOptions
from qnn_llama.targets.genie.runtime import generate_text, generate_tokens
from qnn_llama.targets.genie.settings import CONFIG_FILE, generation_note, sampler_config
from qnn_llama.text.spec import Generation
from support import tiny
from support.families import FAMILIES, LONG_ROPE_AFTER
from support.logits import some_ids

pytestmark = pytest.mark.htp
END = 258


def prompt(length):
    return [(7 * position + length) % 256 for position in range(length)]


def packed(bundle, folder, **options):
    Pack(Bundle(bundle), PackOptions(emulator=True, **options)).write(folder, Progress())
    return folder


def greedy(model, ids, count):
    with model.session() as session:
        return [t for t in session.complete(ids, max_new_tokens=count, temperature=0).tokens if t != END]


def assert_greedy_by_sim(bundle, ids, tokens):
    """sim and the emulator round differently, so either may win a near tie."""
    with qnn_llama.load(bundle) as model:
        logits = model.logits(ids + tokens)[len(ids) - 1 : -1, : model.tokenizer.size]
    assert len(tokens) >= 8
    assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() <= 0.05


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Genie doesn't clear all of its buffers, and fresh memory is often zero by luck."""
    monkeypatch.setenv("MALLOC_PERTURB_", "150")


@pytest.fixture(scope="module")
def whole(legible, tmp_path_factory):
    return packed(legible, tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def ours(legible):
    with qnn_llama.load(legible, "htp") as model:
        yield model


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 80])
def test_a_whole_model_gives_our_greedy_tokens(whole, ours, length):
    expected = greedy(ours, prompt(length), 12)
    assert expected
    assert generate_tokens(whole, prompt(length), 12) == expected


def test_genie_samples_as_the_checkpoint_asks(whole, ours, tmp_path):
    generation = Generation(("END",), sampling={"temperature": 5.0, "top_k": 2, "min_p": 0.1})
    folder, ids = shutil.copytree(whole, tmp_path / "pack"), prompt(15)
    config = json.loads((folder / CONFIG_FILE).read_text())
    config["dialog"]["sampler"] = sampler_config(generation, END + 1)
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    tokens = generate_tokens(folder, ids, 12)
    logits = ours.logits(ids + tokens)[len(ids) - 1 : -1, : END + 1]
    assert {int((row > row[token]).sum()) for row, token in zip(logits, tokens, strict=True)} == {0, 1}
    assert "min_p, stop_strings" in generation_note(generation)


def test_a_split_model_with_an_8_bit_cache_gives_our_greedy_tokens(legible, tmp_path):
    split = qnn_llama.export(legible, soc="SM8650", shards=2, output=tmp_path / "split")
    narrow = qnn_llama.export(legible, soc="SM8650", cache_bits=8, output=tmp_path / "narrow")
    folder = packed(split, tmp_path / "pack", cache_bits=8)
    assert len(list(folder.glob("*_of_4.bin"))) == 4  # the embedding, two shards and the head
    with qnn_llama.load(narrow, "htp") as model:
        for length in (5, 41):
            assert generate_tokens(folder, prompt(length), 16) == greedy(model, prompt(length), 16)


def test_it_stops_at_the_models_end_token(whole, legible, ours):
    with qnn_llama.load(legible) as model:  # sim only finds likely prompts: it may tip a near tie otherwise
        prompts = (some_ids(6, seed) for seed in range(2000))
        likely = (ids for ids in prompts if 0 < len(greedy(model, ids, 12)) < 12)
        replies = ((ids, greedy(ours, ids, 12)) for ids in likely)
        ids, expected = next((ids, reply) for ids, reply in replies if 0 < len(reply) < 12)
    assert generate_tokens(whole, ids, 16) == expected


def test_a_message_gets_the_answer_of_run(whole, legible, ours, pack):
    code, out, err = pack(legible, whole, "--emulator", "--prompt", 'é "$x"\n你', "--max-new-tokens", 10)
    expected = ours.session().chat('é "$x"\n你', max_new_tokens=10, temperature=0).text
    assert (code, out, len(expected)) == (0, expected + "\n", 10)
    assert "already" in err


def test_a_reply_moves_up_through_the_contexts_and_may_fill_the_last(bundle, tmp_path):
    """Its first context is twice its prefill width, which Genie would misread."""
    folder = packed(bundle, tmp_path / "pack")
    assert_greedy_by_sim(bundle, prompt(45), tokens := generate_tokens(folder, prompt(45), 30))
    assert 45 + len(tokens) > 64
    assert_greedy_by_sim(bundle, prompt(240), tokens := generate_tokens(folder, prompt(240), 99))
    assert len(tokens) == 16


SMALL_THETA = {"rope_type": "default", "rope_theta": 2.5}
MODELS = {
    "llama3": (FAMILIES["llama3"], {}),
    "linear": (FAMILIES["llama-biases-gelu-linear"], {"ptq": "16a16w"}),
    "yarn": (FAMILIES["qwen3-yarn"], {}),
    "partial-longrope": (FAMILIES["phi4-mini-longrope"], {"context": LONG_ROPE_AFTER}),
    "fractional-theta": (lambda: tiny.tiny_model(rope_parameters=dict(SMALL_THETA)), {"ptq": "16a4w"}),
    "shard-without-rope": (lambda: tiny.tiny_model("smollm3", no_rope_layer_interval=2), {"shards": 2}),
    "window-of-the-context": (lambda: tiny.tiny_model("gemma2", sliding_window=64), {}),
    "rotated-keys": (tiny.tiny_model, {"cache_bits": 8, "effort": "max"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_genie_computes_the_models_own_positions(name, tmp_path):
    make, options = MODELS[name]
    model = make()
    if model.config.tie_word_embeddings:  # a tied random model only repeats its input
        model.config.tie_word_embeddings = False
        model.lm_head.weight = tiny.tiny_model(seed=1).lm_head.weight
    checkpoint, options = tiny.save_checkpoint(tmp_path / "model", model), {"context": 64} | options
    bundle = qnn_llama.export(checkpoint, soc="SM8650", prefill=8, output=tmp_path / "bundle", **options)
    ids = prompt(options["context"] - 16)
    assert_greedy_by_sim(bundle, ids, generate_tokens(packed(bundle, tmp_path / "pack"), ids, 15))


@pytest.mark.parametrize("template", [None, "{{ bos_token + messages[0].content }}"])
def test_there_is_exactly_one_bos(legible, template, tmp_path):
    checkpoint = shutil.copytree(legible.parent / "checkpoint", tmp_path / "model")
    (checkpoint / "chat_template.jinja").unlink()
    tokenizer = tiny.byte_tokenizer(template)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 257)]
    )
    tokenizer.save_pretrained(checkpoint)
    bundle = qnn_llama.export(checkpoint, soc="SM8650", context=24, prefill=1, output=tmp_path / "bundle")
    folder, text = packed(bundle, tmp_path / "pack"), Pack(Bundle(bundle), PackOptions()).prompt("ab")
    letters = tokenizer.encode("ab", add_special_tokens=False)
    with qnn_llama.load(bundle) as model:
        replies = [model.tokenizer.decode(greedy(model, [257] * n + letters, 10)) for n in range(3)]
    assert len(set(replies)) == 3
    assert generate_text(folder, text, 10) == replies[1]


def test_genies_failures_are_errors(whole, tmp_path):
    with pytest.raises(EngineError, match="doesn't fit"):
        generate_tokens(whole, prompt(95), 1)
    damaged = shutil.copytree(whole, tmp_path / "pack")
    (damaged / "model_part_1_of_1.bin").write_bytes(b"cut")
    with pytest.raises(EngineError, match="Genie failed"):
        generate_tokens(damaged, prompt(4), 1)
    (damaged / "genie_config.json").write_text(json.dumps({"dialog": {}}))
    with pytest.raises(EngineError, match=r"refused genie_config\.json"):
        generate_tokens(damaged, prompt(4), 1)
