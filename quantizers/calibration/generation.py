"""Text sampled from the float model, to calibrate on: it shows what it knows and how it talks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from qnn_llama.checkpoint import Checkpoint
from qnn_llama.memory import release_freed_memory
from qnn_llama.model.config import EMBEDDING, FINAL_NORM, HEAD
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import AS_CODES, HIDDEN_IN, Port
from qnn_llama.model.positions import position_tables
from qnn_llama.model.pytorch.interpreter import Interpreter
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import Floats, Step, StepShape
from qnn_llama.quantizers.products import QuickWeights, factor
from qnn_llama.quantizers.recipes.recipe import cache_bytes
from qnn_llama.runner.engines.host import Engine, Feed
from qnn_llama.runner.engines.policies import SmartMask
from qnn_llama.runner.engines.pytorch import without_idle_slots
from qnn_llama.runner.engines.sequence import common_prefix

LENGTH = 192  # longer samples cost more for each token, and tend to repeat themselves
_SHAPE = StepShape(1, LENGTH)
# For each batch in turn. The hotter ones bring rare tokens, which text of other kinds is full of.
TEMPERATURES = (0.9, 1.1, 1.0, 1.2)
_RESIDENT_BYTES = 1 << 30  # layers beyond this are read again for every token
_CACHE_BYTES = 2 << 30


def batch_size(checkpoint: Checkpoint) -> int:
    plan = Layout.whole(checkpoint.config, (_SHAPE,)).plan(checkpoint.config)
    each = 2 * cache_bytes(plan, "float16", LENGTH)  # in float32
    return max(1, min(128, _CACHE_BYTES // each))


def drawn_tokens(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    return torch.searchsorted(logits.softmax(1).cumsum(1), draws)[:, 0].clamp(max=logits.shape[1] - 1)


class _SideBySide:
    """A batch of sequences as one wide model, so that an engine runs them all for one read of the weights."""

    def __init__(self, checkpoint: Checkpoint, batch: int, device: torch.device) -> None:
        config, self._checkpoint, self._batch, self._device = checkpoint.config, checkpoint, batch, device
        shards = tuple(Stage("layers", index, index + 1) for index in range(len(config.layers)))
        layout = replace(Layout.whole(config, (_SHAPE,)), shards=shards)
        plan, self.cache_encodings = layout.plan(config), dict[str, Encoding]()
        caches = tuple(replace(cache, heads=batch * cache.heads) for cache in plan.caches)
        states = tuple(replace(state, shape=(batch, *state.shape[1:])) for state in plan.states)
        vocabulary, hidden = batch * plan.vocabulary, batch * plan.hidden_size
        self.plan = replace(plan, vocabulary=vocabulary, hidden_size=hidden, caches=caches, states=states)
        self._row = lru_cache(4096)(lambda token: checkpoint.tensor(EMBEDDING, slice(token, token + 1)))
        self._embedded = torch.empty(0)  # [batch, columns]
        self._graphs = {stage.name: (stage, layout.graphs(config, stage)[0]) for stage in layout.stages}
        self._resident: dict[Stage, QuickWeights] = {}

    def embed(self, tokens: Sequence[int]) -> Floats:
        """One token of each sequence."""
        self._embedded = torch.cat([*map(self._row, tokens)])
        return self._embedded[:, : self._checkpoint.config.hidden_size].reshape(1, -1).numpy()

    def run(self, call: Call, feed: Feed) -> dict[Port, Floats]:
        stage, graph = self._graphs[call.stage]
        ports = [graph.ports[tensor.name] for tensor in graph.inputs]
        shared = without_idle_slots({port: torch.from_numpy(feed(port)).to(self._device) for port in ports})
        carried = (port.name for port in ports if port.role in AS_CODES)
        own = {name: shared.pop(name).unflatten(0, (self._batch, -1)) for name in carried}
        for port in (port for port in ports if port.columns):
            own[port.name] = self._embedded[:, None, None, None, slice(*port.columns or ())].to(self._device)
        own[HIDDEN_IN.name] = shared.pop(HIDDEN_IN.name).view(self._batch, 1, 1, 1, -1)
        interpreter = Interpreter(graph, self._weights(stage))
        outputs = torch.vmap(lambda values: interpreter(shared | values))(own)
        return {graph.ports[name]: value.flatten(0, 1).cpu().numpy() for name, value in outputs.items()}

    def _weights(self, stage: Stage) -> QuickWeights:
        if stage in self._resident:
            return self._resident[stage]
        config, is_head = self._checkpoint.config, stage.kind == "head"
        names = (FINAL_NORM, HEAD) if is_head else config.layer_shapes(stage.start)
        weights = QuickWeights({name: self._checkpoint.tensor(name).to(self._device) for name in names})
        width = factor(torch.empty(0)).itemsize
        if is_head or width * sum(map(config.layer_weights, range(stage.stop))) <= _RESIDENT_BYTES:
            self._resident[stage] = weights
        return weights

    def close(self) -> None:
        self._resident.clear()


def continue_prompts(
    checkpoint: Checkpoint,
    prompts: Sequence[list[int]],
    vocabulary: int,
    device: torch.device,
    advance: Callable[[], None],
    temperature: float = TEMPERATURES[0],
) -> list[list[int]]:
    """Each prompt, continued to at most LENGTH tokens. It advances once for each position but the last."""
    texts = [list(prompt[:LENGTH]) for prompt in prompts]
    shared = min(common_prefix(texts[0], text[:-1]) for text in texts)  # such as a template's system prompt
    alone = _Reader(checkpoint, texts[:1], device)
    for position in range(shared):
        alone.step(position, wants_logits=False)
        advance()
    entries = alone.cache.read(shared) if shared else {}
    del alone
    reader, generator = _Reader(checkpoint, texts, device), torch.Generator()
    copies = {name: np.concatenate([values] * len(texts)) for name, values in entries.items()}
    reader.cache.write(SmartMask().view(shared, LENGTH), copies)
    generator.manual_seed(sum(map(sum, prompts)))
    for position in range(shared, LENGTH - 1):
        due = [number for number, text in enumerate(texts) if len(text) == position + 1]
        logits = reader.step(position, wants_logits=bool(due))
        if due:
            logits = logits.view(len(texts), -1)[due, :vocabulary]
            drawn = drawn_tokens(logits / temperature, generator).tolist()
            for number, token in zip(due, drawn, strict=True):
                texts[number].append(token)
        release_freed_memory()
        advance()
    return texts


class _Reader:
    """Feeds all texts a position at a time."""

    def __init__(self, checkpoint: Checkpoint, texts: list[list[int]], device: torch.device) -> None:
        backend = _SideBySide(checkpoint, len(texts), device)
        tables = position_tables(checkpoint.config, LENGTH)

        def embed(positions: Sequence[int]) -> Floats:
            """A position stands for the token that each text has there."""
            return backend.embed([text[positions[0]] for text in texts])

        self.cache = Engine("float", backend.plan, "", backend, embed, tables).open_cache()

    def step(self, position: int, wants_logits: bool) -> torch.Tensor:
        step = Step(_SHAPE, SmartMask().view(position, LENGTH), (position,), rows=(0,) * wants_logits)
        return torch.from_numpy(self.cache.run(step))
