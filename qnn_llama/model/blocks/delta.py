"""Linear attention by the gated delta rule (arXiv 2412.06464), as in Qwen3.5.

Each of H heads keeps a matrix S [K, V]. A token decays it, corrects what it holds for the token's key, and reads it:

    S = S * exp(g);   S = S + k.T @ (beta * (v - k @ S));   output = q @ S

A row of padding gets g = beta = 0, which leaves S as it is. Several tokens go through as one chunk of C rows.
"""

from dataclasses import dataclass
from functools import partialmethod

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import ArrayLike

from qnn_llama.model.blocks import STATE, Scope
from qnn_llama.model.blocks.convolution import causal_convolution
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.graph import Op, Tensor
from qnn_llama.model.ports import VALID, State

_CHUNK = 64  # a chunk's own work grows with the cube of its rows, and each chunk reads and writes S once
_L2_EPSILON = 1e-6
_LOWEST_LOG_DECAY = -20.0  # forgets everything already, and keeps a chunk's sums small
# log(1 + y) / y for y from 0 to 1, to within 2e-6: the coefficients of 1, y, y**2 ...
_LOG_FIT = Chebyshev.interpolate(lambda y: np.log1p(y) / y, 6, (0, 1))
_LOG_SERIES = _LOG_FIT.convert(kind=Polynomial).coef.astype(float).tolist()


def delta_state(config: ModelConfig, index: int) -> State:
    sizes = config.delta
    assert sizes
    shape = (1, sizes.value_heads, sizes.key_size, sizes.value_size)
    return State(f"memory_{index}", index, shape, "replace")


def gated_delta_rule(scope: Scope, normed: Tensor, index: int) -> Tensor:
    graph, config, at = scope.graph, scope.config, f"layers.{index}"
    sizes = config.delta
    assert sizes
    normed = graph.convert(normed, f"{at}.qkv")
    x, z, a, b = (graph.convert(scope.project(normed, index, f"{n}_proj", n), STATE) for n in "xzab")
    keys_size = sizes.key_heads * sizes.key_size
    parts = graph.split(causal_convolution(scope, x, index), [keys_size, keys_size, z.shape[3]], 3)
    # Split first: in float16 the compiler silently gets a split after SiLU wrong.
    queries, keys, values = (scope.activated(part, config.activation, f"{at}.conv") for part in parts)
    queries, keys = (_unit_length(scope, part, index) for part in (queries, keys))
    rule = _Rule(scope, at)
    valid = graph.input(VALID, (1, 1, scope.width, 1), "pattern", STATE)
    beta = rule.times(graph.unary("sigmoid", b, f"{at}.b.sigmoid"), valid, "beta")
    step = _softplus(scope, a, f"{at}.delta_step")
    rate = graph.gain(step, f"{at}.decay", f"{at}.delta_rate", may_overflow=True)
    log_decay = rule.times(_with_number(scope, "maximum", rate, _LOWEST_LOG_DECAY), valid, "log_decay")

    def by_head(rows: Tensor) -> Tensor:
        """To [1, H, T, size]"""
        heads = graph.reshape(rows, (1, scope.width, sizes.value_heads, -1))
        return graph.transpose(heads, (0, 2, 1, 3))

    state = delta_state(config, index)
    if scope.is_dynamic:
        flat = [graph.reshape(rows, (1, 1, scope.width, -1)) for rows in (queries, keys, values)]
        memory = graph.input(state.port("in"), state.shape, f"{at}.delta_memory", STATE)
        read, memory = graph.fused("delta_rule", [*flat, memory, log_decay, beta], [flat[2], memory])
        graph.output(state.port("out"), memory)
        read = graph.reshape(read, (1, scope.width, sizes.value_heads, -1))
    else:
        read = rule.run(state, [*map(by_head, (queries, keys, values, beta, log_decay))])
        read = graph.transpose(read, (0, 2, 1, 3))
    # Queries weren't divided by sqrt(K), which would bring small outputs near float16's least. The norm undoes it.
    epsilon = config.norm_eps * sizes.key_size
    read = graph.rms_norm(read, f"{at}.out_rms", epsilon, f"{at}.read")
    gate = scope.activated(z, "silu", f"{at}.z")
    gated = graph.binary("multiply", graph.reshape(read, z.shape), gate, f"{at}.mixed")
    return scope.project(graph.convert(gated, f"{at}.o"), index, "out_proj", "attn_out")


def _with_number(scope: Scope, op: Op, x: Tensor, number: float) -> Tensor:
    constant = scope.graph.constant(np.full((1, 1, 1, 1), number), x, x.quantity)
    return scope.graph.binary(op, x, constant, x.quantity)


def _softplus(scope: Scope, x: Tensor, quantity: str) -> Tensor:
    """max(x, 0) + log(1 + y), with y = exp(-|x|).

    The HTP's own op is off by about 0.001, which is all of the result for the heads that remember longest.
    """
    graph = scope.graph
    negated = graph.unary("scale", x, quantity, factor=-1.0)
    size = graph.binary("maximum", x, negated, quantity)
    y = graph.unary("exp", graph.unary("scale", size, quantity, factor=-1.0), f"{quantity}_log")
    log = graph.unary("scale", y, y.quantity, factor=_LOG_SERIES[-1])
    for coefficient in _LOG_SERIES[-2::-1]:
        log = graph.binary("multiply", _with_number(scope, "add", log, coefficient), y, y.quantity)
    return graph.binary("add", _with_number(scope, "maximum", x, 0.0), log, quantity)


def _unit_length(scope: Scope, x: Tensor, index: int) -> Tensor:
    """Queries or keys as [1, T, key heads, repeats * K]: each head once for every value head that it serves."""
    sizes = scope.config.delta
    assert sizes
    graph, at = scope.graph, f"layers.{index}"
    heads = graph.reshape(x, (1, scope.width, sizes.key_heads, sizes.key_size))
    unit = graph.rms_norm(heads, f"{at}.l2", _L2_EPSILON / sizes.key_size, f"{at}.delta_unit")
    return graph.concat([unit] * (sizes.value_heads // sizes.key_heads), 3)


@dataclass(frozen=True)
class _Rule:
    """The recurrence, on q and k [1, H, T, K], v [1, H, T, V], and beta and g [1, H, T, 1]."""

    scope: Scope
    at: str

    def run(self, state: State, inputs: list[Tensor]) -> Tensor:
        graph, width, quantity = self.scope.graph, self.scope.width, f"{self.at}.delta_memory"
        if self.scope.slots:
            memory = graph.input(state.port("in"), state.shape, quantity, STATE)
        else:
            memory = graph.constant(np.zeros(state.shape), inputs[0], quantity)
        sizes, outputs = [min(_CHUNK, width - start) for start in range(0, width, _CHUNK)], []
        for size, *chunk in zip(sizes, *(graph.split(x, sizes, 2) for x in inputs), strict=True):
            output, updated = (self._token if size == 1 else self._chunk)(memory, *chunk)
            memory = memory if self.scope.isolated else updated
            outputs.append(output)
        if self.scope.slots:
            graph.output(state.port("out"), memory)
        return graph.concat(outputs, 2)

    def _token(
        self, memory: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
    ) -> tuple[Tensor, Tensor]:
        memory = self.times(memory, self.exp(g), "memory")
        written = self.times(self.minus(v, self.product(k, memory, "held"), "error"), beta, "written")
        column = self.scope.graph.reshape(k, (*k.shape[:2], -1, 1))
        memory = self.plus(memory, self.times(column, written, "memory"), "memory")
        return self.product(q, memory, "output"), memory

    def _chunk(
        self, memory: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
    ) -> tuple[Tensor, Tensor]:
        graph, size = self.scope.graph, g.shape[2]
        follows = self.pattern((np.eye if self.scope.isolated else np.tri)(size), g)
        # Each decay is summed from its own terms. As a difference of two running sums it would lose its digits.
        terms = self.times(graph.reshape(g, (*g.shape[:2], 1, size)), follows, "log_decay")  # [1, H, C, C]
        between = self.exp(self.product(terms, self.pattern(np.tri(size, k=-1), g), "log_decays"))
        between = self.times(between, follows, "decay")  # from row j to row i
        since_start = self.exp(self.product(terms, self.pattern(np.ones((size, 1)), g), "log_decays"))
        columns = graph.transpose(k, (0, 1, 3, 2))

        def recalled(x: Tensor, name: str) -> Tensor:
            """What the memory from before the chunk holds for each row of x."""
            return self.times(self.product(x, memory, f"un{name}"), since_start, name)

        def overlaps(x: Tensor) -> Tensor:
            return self.times(self.product(x, columns, "overlap"), between, "overlap")

        # What a row writes depends on what the rows before it wrote: a triangular system.
        errors = self.times(self.minus(v, recalled(k, "held"), "error"), beta, "error")
        written = self.product(self._inverse(self.times(overlaps(k), beta, "overlap")), errors, "written")
        output = self.plus(recalled(q, "output"), self.product(overlaps(q), written, "output"), "output")
        kept = self.times(memory, graph.rows(since_start, size - 1, size), "memory")
        faded = self.times(columns, graph.rows(between, size - 1, size), "unit")
        return output, self.plus(kept, self.product(faded, written, "memory"), "memory")

    def _inverse(self, matrix: Tensor) -> Tensor:
        """Of the identity plus what `matrix` has below its diagonal.

        It inverts diagonal blocks of 2, 4, 8 ... rows, each from its two halves. No value gets larger than the
        result's, while the powers of `matrix` that a series would need overflow 16 bits.
        """
        size = matrix.shape[2]
        rows, columns = np.indices((size, size))
        inverse = self.pattern(np.eye(size), matrix)
        for level in range((size - 1).bit_length()):
            lower_left = (rows > columns) & ((rows ^ columns) >> level == 1)
            corner = self.times(matrix, self.pattern(lower_left, matrix), "overlap")
            if level:
                corner = self.product(self.product(inverse, corner, "inverse"), inverse, "inverse")
            inverse = self.minus(inverse, corner, "inverse")
        return inverse

    def pattern(self, values: ArrayLike, beside: Tensor) -> Tensor:
        return self.scope.graph.constant(np.asarray(values)[None, None], beside, "pattern")

    def exp(self, x: Tensor) -> Tensor:
        return self.scope.graph.unary("exp", x, f"{self.at}.delta_decay")

    def product(self, left: Tensor, right: Tensor, name: str) -> Tensor:
        return self.scope.graph.matmul(left, right, f"{self.at}.delta_{name}")

    def _binary(self, op: Op, left: Tensor, right: Tensor, name: str) -> Tensor:
        return self.scope.graph.binary(op, left, right, f"{self.at}.delta_{name}")

    plus = partialmethod(_binary, "add")
    minus = partialmethod(_binary, "subtract")
    times = partialmethod(_binary, "multiply")
