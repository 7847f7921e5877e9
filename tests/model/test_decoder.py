import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.model.blocks import Scope
from qnn_llama.model.decoder import layers_graph
from qnn_llama.model.layout import even_spans
from qnn_llama.model.pytorch.interpreter import FloatWeights, Interpreter


@pytest.mark.parametrize("width", [1, 5])
def test_the_form_that_is_compiled_computes_what_the_simulated_form_does(checkpoint, width):
    source = open_checkpoint(checkpoint)
    weights = FloatWeights({name: source.tensor(name) for name in source.config.weight_shapes()})
    together, apart = (
        layers_graph("g", Scope(source.config, width, 8, heads_apart=a), range(2)) for a in (False, True)
    )
    generator = torch.Generator().manual_seed(0)
    inputs = {tensor.name: torch.randn(tensor.shape, generator=generator) for tensor in together.inputs}
    assert len(apart.nodes) > len(together.nodes)
    assert {t.encoding_name for t in apart.tensors()} == {t.encoding_name for t in together.tensors()}
    torch.testing.assert_close(Interpreter(apart, weights)(inputs), Interpreter(together, weights)(inputs))


@given(st.integers(1, 300_000), st.integers(1, 40), st.sampled_from([1, 64]))
def test_spans_cover_everything_once_and_evenly(count, parts, multiple):
    spans = even_spans(count, parts, multiple)
    assert [start for start, _ in spans] + [count] == [0] + [stop for _, stop in spans]
    assert len(spans) == min(parts, -(-count // multiple))
    assert all(
        start % multiple == 0 and 0 < stop - start < count / parts + 2 * multiple for start, stop in spans
    )
