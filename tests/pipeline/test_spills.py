import pytest

import qnn_llama
from qnn_llama.progress import Progress


class Notes(Progress):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


@pytest.mark.htp
@pytest.mark.parametrize(("context", "spills"), [(256, False), (32768, True)])
def test_export_says_when_a_graph_spills_much(bundle, tmp_path, context, spills):
    notes = Notes()
    qnn_llama.export(bundle, soc="SM8650", context=context, prefill=64, output=tmp_path / "a", progress=notes)
    warnings = [text for text in notes.texts if "spills" in text]
    assert len(warnings) == spills and all(
        "prefill_w64" in text and "narrower --prefill" in text for text in warnings
    )
