"""The host's work per generated token, with Llama-3.2-1B's shapes at context 4096.

Everything but the graphs runs: planning, drafting, mask and RoPE tables, the cache update, sampling and
detokenizing. The graphs' outputs are made up, and the time taken to make them is left out.
"""

import itertools
import string
from collections.abc import Sequence
from time import process_time

import numpy as np
import tokenizers

from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.layout import Layout, step_shapes
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import LOGITS, Port
from qnn_llama.model.positions import position_tables
from qnn_llama.model.steps import Floats
from qnn_llama.runner.engines.host import Engine, Feed
from qnn_llama.runner.engines.policies import POLICIES
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.model import HostModel
from qnn_llama.text.spec import TokenizerSpec

CONFIG = ModelConfig(
    family="llama",
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_heads=32,
    num_kv_heads=8,
    head_dim=64,
    max_positions=131_072,
    norm_eps=1e-5,
    ropes=(Rope(64, 500_000.0, "llama3", 32.0, 8192),),
    layers=(Layer(),) * 16,
)
LAYOUT = Layout.whole(CONFIG, step_shapes((4096,), 128))
PROMPT_TOKENS, NEW_TOKENS = 3500, 500
SAMPLINGS = {
    "greedy": {},
    "temperature 0.8, top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "and top-k 40, penalty 1.1": {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1},
}


class NoGraphs:
    """Logits are noise with a few peaks, which fall on ids by Zipf's law, as words do."""

    def __init__(self) -> None:
        self.seconds, self.cache_encodings = 0.0, {}
        self._graphs = {g.name: g for stage in LAYOUT.stages for g in LAYOUT.graphs(CONFIG, stage)}
        self._random = np.random.default_rng(0)
        self._noise = self._random.normal(0, 2.5, (16, CONFIG.vocab_size)).astype(np.float32)
        self._embeddings = np.ones((128, CONFIG.hidden_size), np.float32)

    def words(self, *shape: int) -> np.ndarray:
        return self._random.zipf(1.15, shape) % CONFIG.vocab_size

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._embeddings[: len(tokens)].copy()

    def run(self, call: Call, feed: Feed) -> dict[Port, Floats]:
        graph = self._graphs[call.graph]
        width = [feed(graph.ports[tensor.name]) for tensor in graph.inputs][0].shape[2]  # noqa: RUF015
        started = process_time()
        if LOGITS.name in graph.outputs:
            outputs = {LOGITS: self._noise[:width].copy()}
            peaks = np.arange(16, 21, dtype=np.float32)
            np.put_along_axis(outputs[LOGITS], self.words(width, 5), peaks, axis=1)
        else:
            outputs = {graph.ports[name]: np.ones(t.shape, np.float32) for name, t in graph.outputs.items()}
        self.seconds += process_time() - started
        return outputs

    def close(self) -> None:
        pass


def made_up_tokenizer() -> TokenizerSpec:
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    vocabulary = dict(zip(words, range(CONFIG.vocab_size), strict=False))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return TokenizerSpec(tokenizer.to_str())


def measure(model: Model, graphs: NoGraphs, **options: object) -> str:
    with model.session() as session:
        prompt = graphs.words(PROMPT_TOKENS).tolist()
        stream = session.stream_completion(prompt, max_new_tokens=NEW_TOKENS + 1, seed=0, **options)
        next(stream)  # the prefill
        started = process_time() - graphs.seconds
        *_, last = stream
        milliseconds = 1000 * (process_time() - graphs.seconds - started)
    per_call = NEW_TOKENS / last.reply.stats.decode_calls
    return f"{milliseconds / NEW_TOKENS:5.2f} ms a token, at {per_call:.2f} tokens a call"


def main() -> None:
    plan, tables, spec = LAYOUT.plan(CONFIG), position_tables(CONFIG, 4096), made_up_tokenizer()
    for updater in POLICIES:
        graphs = NoGraphs()
        with HostModel(Engine("none", plan, "", graphs, graphs.embed, tables), spec, updater) as model:
            for speculate, (name, sampling) in itertools.product((False, True), SAMPLINGS.items()):
                figures = measure(model, graphs, speculate=speculate, **sampling)
                print(f"{updater:14} {'speculating' if speculate else 'plain':12} {name:27} {figures}")


if __name__ == "__main__":
    main()
