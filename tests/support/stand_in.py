"""A model whose graphs are hashes, for the host engine and for runner/native/examples/stand-in/hash.rs."""

import gzip
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qnn_llama.bundle import CONTINUATIONS_FILE, pack
from qnn_llama.bundle.adapters import Adapters
from qnn_llama.bundle.manifest import Binary, CompiledGraph, CompiledPort, Draft, Traffic, file_records
from qnn_llama.bundle.pack import TABLES_FILE
from qnn_llama.bundle.weights import save_arrays, save_weights
from qnn_llama.model.config import EMBEDDING, DeltaSizes, Layer, ModelConfig, Rope
from qnn_llama.model.layout import Layout, Stage, even_spans, step_shapes
from qnn_llama.model.ports import HIDDEN_IN
from qnn_llama.model.positions import position_tables
from qnn_llama.model.quantized import Encoding, Matrix
from qnn_llama.quantizers.calibration.continuations import Continued, save_continuations
from qnn_llama.runner.engines.compiled import CompiledBackend
from qnn_llama.runner.engines.host import Engine
from qnn_llama.targets.app.packing import finish_pack
from qnn_llama.text.tokenizer import Tokenizer

FINGERPRINT, EMBEDDING_FILE = "hash", "embedding_0.safetensors"
LONG_ROPE = Rope(
    2,
    kind="longrope",
    original_max_position_embeddings=9,
    short_factor=(1.5,),
    long_factor=(4.0,),
    attention_factor=1.2,
)


def small_config(vocabulary=96, second_rope=LONG_ROPE):
    """Two RoPE tables, a layer with none, and two sliding windows."""
    layers = (Layer(0), Layer(1, window=3), Layer(None, window=7))
    return ModelConfig("hash", vocabulary, 8, 8, 4, 2, 4, 512, 1e-5, (Rope(4), second_rope), layers)


def stateful_config(vocabulary=96, last="delta"):
    """Both kinds of state, around a layer of attention."""
    layers = (Layer(None, mixer="convolution"), Layer(0), Layer(None, mixer=last))
    return replace(small_config(vocabulary), layers=layers, conv_taps=4, delta=DeltaSizes(1, 2, 4, 2))


def sharing_config(vocabulary=96):
    """A ring that a later shard reads too, caches of two shapes, and embeddings for each layer."""
    layers = (Layer(0, window=5), Layer(None, head_dim=8), Layer(0, window=5, shares=0))
    return replace(small_config(vocabulary), layers=layers, per_layer_size=2, output_norms=True)


def random_table(config, kind):
    random, shape = np.random.default_rng(0), (config.vocab_size, config.embedding_size)
    scales = random.uniform(0.5, 2, shape[0]).astype(np.float32)
    if kind == "float16":
        return Matrix(random.normal(size=shape).astype(np.float16), scales, 16)
    bits = {"int16": 16, "int8": 8}.get(kind, 4)
    codes = random.integers(-(1 << bits - 1), 1 << bits - 1, shape, np.int16 if bits == 16 else np.int8)
    blocks = random.integers(1, 17, (shape[0], 2)).astype(np.uint8) if kind == "blocks" else None
    return Matrix(codes, scales / (1 << bits - 1), bits, blocks)


@dataclass
class HashModel:
    """It writes its embedding and tables into `folder`, which `write_pack` makes a pack."""

    folder: Path
    config: ModelConfig
    activations: str = "uint16"
    cache: str = "uint8"
    embedding: str = "int8"
    contexts: tuple = (20, 48)
    prefill: int = 5
    adapter_rank: int = 0
    narrowest: int = 1  # export leaves out width 1 to fit the NPU
    chained: bool = False  # a shard's hidden output has the encoding of the next one's input
    draft: "HashModel | None" = None  # in the folder draft
    table_of: tuple = ()  # ids, which it gets a table of continuations for

    def __post_init__(self):
        config = self.config
        shards = (Stage("layers", 0, 2), Stage("layers", 2, len(config.layers)))
        heads = tuple(Stage("head", *span) for span in even_spans(config.vocab_size, 2, 32))
        self.layout = Layout(
            tuple(
                shape for shape in step_shapes(self.contexts, self.prefill) if shape.width >= self.narrowest
            ),
            shards,
            heads,
            adapter_rank=self.adapter_rank,
        )
        self.binaries = tuple(self._binary(stage) for stage in self.layout.stages)
        self.plan, self.tables = self.layout.plan(config), position_tables(config, max(self.contexts))
        self.seconds = {route.name: len(route.name) / 64 for route in self.plan.steps + self.plan.heads}
        self.table = random_table(config, self.embedding)
        self.folder.mkdir(exist_ok=True, parents=True)
        if self.table_of:
            self._write_continuations()
        save_weights(self.folder / EMBEDDING_FILE, {EMBEDDING: self.table})
        save_arrays(self.folder / TABLES_FILE, self.tables)
        self.adapters = Adapters(self.folder, FINGERPRINT)

    def _write_continuations(self):
        random, ids = np.random.default_rng(0), np.array(self.table_of)
        chances = random.dirichlet(np.ones(len(ids)), 30)
        text = Continued(random.choice(ids, 30), np.tile(ids, (30, 1)), chances)
        save_continuations(self.folder / CONTINUATIONS_FILE, [text])

    def add_adapter(self, name, seed):
        ports = [p for binary in self.binaries for p in binary.graphs[0].inputs if p.role == "adapter"]
        random = np.random.default_rng(seed)
        self.adapters.save(
            name, {p.source: random.integers(0, 256, p.shape, p.encoding.dtype) for p in ports}, {}
        )

    def write_pack(self, tokenizer, system=None):
        """With `system`, its saved session must be in the folder already."""
        for name in (pack.MANIFEST, pack.CHECKSUM):
            (self.folder / name).unlink(missing_ok=True)
        for binary in self.binaries:
            (self.folder / binary.file).write_text("no context binary")
        (self.folder / pack.TOKENIZER_FILE).write_bytes(gzip.compress(tokenizer.tokenizer_json.encode(), 1))
        if self.draft:
            self.draft.write_pack(tokenizer)
        files = {
            name: each for name, each in file_records(self.folder).items() if not name.startswith("adapters/")
        }
        manifest = pack.PackManifest(
            name="hash",
            fingerprint=FINGERPRINT,
            qairt_version="2.51",
            emulator=True,
            plan=self.plan,
            binaries=self.binaries,
            chips={"SM8650": pack.PackedChip(75, 57, ("SM8650",), self.seconds)},
            embedding=(EMBEDDING_FILE,),
            chat=Tokenizer(tokenizer).chat,
            system=system,
            files=files,
            draft=self.draft and Draft("hash", 0.1),
        )
        finish_pack(self.folder, manifest)
        return self.folder

    def host_engine(self):
        backend = CompiledBackend(self.binaries, hash_graph, None)
        data = (self.embed, self.tables, self.binaries, self.adapters)
        return Engine("hash", self.plan, FINGERPRINT, backend, *data, estimated_seconds=self.seconds)

    def embed(self, tokens):
        return self.table.rows(np.asarray(tokens)).real()

    def _binary(self, stage):
        """The real decoder's ports."""
        graphs = []
        for graph in self.layout.graphs(self.config, stage):
            inputs = tuple(self._port(graph.ports[tensor.name], tensor.shape) for tensor in graph.inputs)
            outputs = tuple(
                self._port(graph.ports[name], tensor.shape) for name, tensor in graph.outputs.items()
            )
            traffic = Traffic(1000 * len(graph.name), stage.stop, 0, 0)
            graphs.append(CompiledGraph(graph.name, inputs, outputs, traffic))
        return Binary("SM8650", stage, f"{stage.name}.bin", False, tuple(graphs), 0.0)

    def _port(self, port, shape):
        if port.role == "state":
            encoding = Encoding("float16") if port.layer else Encoding.covering(-2, 3, self.activations)
        elif port.role in ("cache", "entries"):
            reach = 1 + port.layer + port.source.startswith("keys") / 2
            encoding = Encoding.covering(-reach, reach, self.cache, symmetric=True)
        else:  # the hidden input is narrower than the output, so that the engine has to round and to clip
            ranges = {"hidden": (-2, 1.9), "logits": (-9, 7), "mask": (-100, 0), "position": (-1.2, 1.2)}
            ranges |= dict.fromkeys(("adapter", "embedding", "valid"), (-0.9, 1.1))
            narrow = port == HIDDEN_IN and not self.chained
            encoding = Encoding.covering(*((-1.3, 1.7) if narrow else ranges[port.role]), self.activations)
        return CompiledPort(**vars(port), shape=shape, encoding=encoding)


def hash_graph(binary, graph, inputs, favourites=()):
    """Every output byte depends on every input byte. If there are `favourites`, only they get high logits."""
    state, outputs = 0, []
    for codes in inputs:
        data = np.frombuffer(codes.tobytes(), np.uint8)
        state = (state * 31 + int((data * _mix(0, len(data))).sum())) % 2**32
    for port in graph.outputs:
        state, dtype = state * 31 % 2**32, np.dtype(port.encoding.dtype)
        data = (_mix(state, int(np.prod(port.shape)) * dtype.itemsize) >> 24).astype(np.uint8)
        high = data[dtype.itemsize - 1 :: dtype.itemsize]
        if dtype == np.float16:
            high &= 0xBF
        elif port.role == "logits" and favourites:
            favoured = np.tile(np.isin(binary.stage.span, favourites), len(high) // len(binary.stage.span))
            high[:] = np.where(favoured, high | 0xC0, high >> 2)
        outputs.append(data.view(dtype).reshape(port.shape))
    return outputs


def _mix(first, count):
    x = (np.arange(count, dtype=np.uint32) + np.uint32(first) + np.uint32(1)) * np.uint32(2654435761)
    return (x ^ x >> 15) * np.uint32(2246822519) | 1
