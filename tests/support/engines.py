"""The engines that tests run on. Those of this machine pass the contract suite."""

import pytest

HOST_ENGINES = ["float", "sim", pytest.param("htp", marks=pytest.mark.htp)]
ENGINES = [*HOST_ENGINES, pytest.param("adb", marks=[pytest.mark.htp, pytest.mark.adb])]


def open_model(name, request):
    """A Model on that engine with the shapes of the `bundle` fixture. `request` reaches other fixtures."""
    import qnn_llama

    if name == "float":  # needs no compiler, so it runs on any host
        return qnn_llama.load(request.getfixturevalue("checkpoint"), "float", context=(64, 256), prefill=32)
    return qnn_llama.load(request.getfixturevalue("bundle"), name)
