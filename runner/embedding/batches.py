"""Several texts in one call of a static graph, with a mask between them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.ports import Port
from qnn_llama.model.positions import text_mask
from qnn_llama.model.steps import Floats, StepShape
from qnn_llama.runner.embedding.framing import Framed
from qnn_llama.runner.engines.host import Engine


def batches(lengths: Sequence[int], width: int) -> list[list[int]]:
    """The texts of each call: it takes the longest that still fits, until none does."""
    waiting: list[list[int]] = [[] for _ in range(width + 1)]  # by length
    for index in reversed(range(len(lengths))):
        waiting[lengths[index]].append(index)
    calls, left = [], len(lengths)
    while left:
        call, room = list[int](), width
        for length in range(width, 0, -1):
            while length <= room and waiting[length]:
                call.append(waiting[length].pop())
                room -= length
        calls.append(call)
        left -= len(call)
    return calls


def run_batch(engine: Engine, texts: Sequence[Framed]) -> tuple[list[Floats], int]:
    """The last layer's rows for each text, and how many rows the call had with its padding."""
    plan, lengths = engine.plan, [len(text.ids) for text in texts]
    assert plan.pooling
    step = plan.step(StepShape(sum(lengths), plan.steps[0].context))
    width = sum(lengths) if plan.dynamic else step.width
    padded = lengths + [1] * (width - sum(lengths))  # a row of padding sees only itself
    positions, both_ways = np.concatenate([*map(np.arange, padded)]), plan.pooling.both_ways
    hidden = np.zeros((1, 1, width, plan.hidden_size), np.float32)
    for parts in zip(*(plan.pooling.embedding_rows(text.ids, text.types) for text in texts), strict=True):
        hidden[0, 0, : sum(lengths)] += engine.embed([row for part in parts for row in part])

    def feed(port: Port) -> NDArray[np.float32]:
        if port.role == "mask":
            return text_mask(padded, port.window, both_ways)
        return engine.tables[str(port.source)][positions][None, None] if port.role == "position" else hidden

    with engine.lock:
        for call in step.calls:
            *_, hidden = (
                hidden,
                *engine.backend.run(call, feed).values(),
            )  # a chain's later calls give nothing
        rows = hidden.reshape(width, -1)[: sum(lengths)].copy()
    return np.split(rows, np.cumsum(lengths)[:-1]), width
