"""The engines that the contract suite runs on."""

import pytest

ENGINES = ["float", "sim", pytest.param("htp", marks=pytest.mark.htp)]


def open_model(name, request):
    """A Model on that engine with the shapes of the `bundle` fixture. `request` reaches other fixtures."""
    import qnn_llama

    if name == "float":  # needs no compiler, so it runs on any host
        return qnn_llama.load(request.getfixturevalue("checkpoint"), "float", context=(64, 256), prefill=32)
    return qnn_llama.load(request.getfixturevalue("bundle"), name)
