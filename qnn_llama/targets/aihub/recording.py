"""What each graph of a bundle takes and gives when `sim` reads real text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from qnn_llama.bundle import Bundle
from qnn_llama.bundle.manifest import Binary, CompiledGraph, find_graph
from qnn_llama.data.documents import held_out
from qnn_llama.model.plan import Call
from qnn_llama.model.ports import Port
from qnn_llama.model.steps import Floats, Step
from qnn_llama.quantizers.calibration.synthetic_images import synthetic_images
from qnn_llama.runner.engines.compiled import input_codes
from qnn_llama.runner.engines.host import Backend, Feed
from qnn_llama.runner.engines.policies import SmartMask
from qnn_llama.runner.engines.pytorch import sim_engine
from qnn_llama.runner.images.tiles import patch_rows
from qnn_llama.targets.aihub.jobs import Codes
from qnn_llama.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Recording:
    binary: Binary
    graph: CompiledGraph
    inputs: Codes  # as the binary takes them, in its order
    outputs: dict[str, Floats]


class _Recorder:
    def __init__(self, backend: Backend, binaries: Sequence[Binary]) -> None:
        self._backend, self._binaries = backend, binaries
        self.cache_encodings, self.close = backend.cache_encodings, backend.close
        self.calls: dict[Call, Recording] = {}

    def run(self, call: Call, feed: Feed) -> Mapping[Port, Floats]:
        (binary, graph), outputs = find_graph(self._binaries, call), self._backend.run(call, feed)
        codes = {  # sim keeps its caches as real numbers, and only adapters as codes
            port.name: input_codes(port, feed(port))
            if port.role == "adapter"
            else port.encoding.encode(feed(port))
            for port in graph.inputs
        }
        by_name = {port.name: value for port, value in outputs.items()}
        self.calls[call] = Recording(binary, graph, codes, by_name)
        return outputs


def sim_calls(bundle: Bundle) -> Iterator[Recording]:
    """One call of every graph, with a token in each row and a prefill's worth of entries in the cache."""
    layout, seen = bundle.layout, set[Call]()
    ids = _text(bundle, 2 * max(shape.width for shape in layout.shapes))
    with closing(sim_engine(bundle)) as engine:
        recorder = engine.backend = _Recorder(engine.backend, bundle.binaries)
        for shape in layout.shapes:
            widest = max(each for each in layout.shapes if each.context == shape.context)
            cached = min(widest.width, shape.context - shape.width)
            rows = tuple(range(shape.width)) if shape.width in layout.head_widths else ()
            with closing(engine.open_cache()) as cache:
                cache.run(Step(widest, SmartMask().view(0, shape.context), ids[:cached]))
                recorder.calls.clear()
                tokens = ids[cached : cached + shape.width]
                cache.run(Step(shape, SmartMask().view(cached, shape.context), tokens, rows))
            yield from (made for call, made in recorder.calls.items() if call not in seen)  # heads repeat
            seen |= recorder.calls.keys()
        if format := bundle.plan.images:
            engine.encode_tile(patch_rows(np.asarray(synthetic_images(format.side)[1]), format))
            yield from (recorder.calls[call] for call in bundle.plan.encoder)


def _text(bundle: Bundle, count: int) -> tuple[int, ...]:
    prose = "\n\n".join(document for document in held_out() if isinstance(document, str))
    return tuple(islice(cycle(Tokenizer(bundle.tokenizer).encode(prose)), count))
