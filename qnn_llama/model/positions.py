"""The graph inputs that say where tokens are: position tables and attention masks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qnn_llama.model.config import ModelConfig
from qnn_llama.model.ports import FIRST_TOKEN, Port, piece_port, query_gain_port, rope_ports
from qnn_llama.model.rope import query_gains, rope_tables
from qnn_llama.model.steps import CacheView, Floats, Step

# So low that softmax gives exactly zero. A quantized mask clips it to the lowest value of its encoding.
MASKED = -1e9
FIRST_TOKEN_GAIN = 1 / 16  # of a damped first token. A power of two, so that every encoding holds it exactly
LONG = ":long"  # ends the name of a table for sequences past Plan.long_positions_after


def position_rows(
    config: ModelConfig, positions: NDArray[np.int64], long: bool, damped: bool = False
) -> dict[Port, Floats]:
    """Those rows of each position table, by the port that takes them."""
    rows: dict[Port, Floats] = {}
    for index, rope in enumerate(config.ropes):
        rows.update(zip(rope_ports(index), rope_tables(rope, positions, long), strict=True))
        if rope.query_growth:
            rows[query_gain_port(index)] = query_gains(rope, positions)
    if damped:
        rows[FIRST_TOKEN] = np.where(positions[:, None], 1, FIRST_TOKEN_GAIN).astype(np.float32)
    return rows


def position_tables(
    config: ModelConfig, context: int, damped: bool = False, piece_slots: int | None = None
) -> dict[str, Floats]:
    """[context, columns] each, so that a runtime only looks rows up and knows no kind of RoPE."""
    tables: dict[str, Floats] = {}
    for long in (False, True) if config.long_rope_after else (False,):
        rows, suffix = position_rows(config, np.arange(context), long, damped), LONG if long else ""
        if piece_slots:
            pieces = np.arange(context)[:, None] // piece_slots
            rows |= {piece_port(n): (pieces == n).astype(np.float32) for n in range(pieces.max() + 1)}
        tables |= {f"{port.source}{suffix}": table for port, table in rows.items()}
    return tables


def ancestry(step: Step) -> NDArray[np.bool_]:
    """[T, T]: whether a row attends to another row of the step. A row of padding sees only itself."""
    follows = np.eye(step.shape.width, dtype=bool)
    for row, parent in enumerate(step.parents or range(-1, len(step.tokens) - 1)):
        if parent >= 0:
            follows[row] |= follows[parent]
    return follows


def attention_mask(follows: NDArray[np.bool_], port: Port, view: CacheView, tokens: int) -> Floats:
    """[1, 1, T, S + T]: zero where a row sees a cache slot or another row. Rows past `tokens` are padding."""
    positions, window, slots = view.length + follows.sum(axis=1) - 1, port.window, port.slots or view.slots
    mask = np.full((len(follows), slots + len(follows)), MASKED, np.float32)
    for row in range(tokens):
        oldest = 0 if window is None else max(0, positions[row] - window + 1)
        if port.slots:
            mask[row, np.arange(oldest, view.length) % slots] = 0
        else:
            mask[row, view.first_slot + oldest : view.first_slot + view.length] = 0
    near = True if window is None else positions[:, None] - positions < window
    mask[:, slots:][follows & near] = 0
    return mask[None, None]


def text_mask(lengths: Sequence[int], window: int | None, both_ways: bool) -> Floats:
    """[1, 1, T, T] for whole texts that lie end to end, each of which sees only itself."""
    texts, rows = np.repeat(np.arange(len(lengths)), lengths), np.arange(sum(lengths))
    back = rows[:, None] - rows
    sees = (texts[:, None] == texts) & (abs(back) < (window or len(rows))) & (both_ways | (back >= 0))
    return np.where(sees, 0, MASKED).astype(np.float32)[None, None]
