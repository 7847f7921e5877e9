import pytest
import torch

from qnn_llama.checkpoint import open_checkpoint
from qnn_llama.data.documents import built_in_calibration
from qnn_llama.data.sequences import shuffled_passages
from qnn_llama.progress import Progress
from qnn_llama.quantizers.job import QuantizationJob
from qnn_llama.quantizers.recipes.methods import choose_methods
from qnn_llama.quantizers.recipes.recipe import resolve
from qnn_llama.quantizers.recipes.recipe_file import find_scheme
from qnn_llama.text.tokenizer import Tokenizer


@pytest.mark.parametrize(("effort", "same"), [("best", True), ("fast", False)])
def test_only_fast_calibration_depends_on_the_processors_bfloat16(
    checkpoint, tmp_path, monkeypatch, effort, same
):
    opened = open_checkpoint(str(checkpoint))
    tokenizer, recipe = Tokenizer(opened.tokenizer), resolve(opened.config, [find_scheme("16a4w")])
    methods = choose_methods(opened.config, recipe, effort)
    passages = shuffled_passages(opened.config, tokenizer, built_in_calibration(), methods.tokens)

    def ranges(dtype):
        monkeypatch.setattr("qnn_llama.quantizers.products._quickest_type", lambda _: dtype)
        folder = tmp_path / str(dtype)
        folder.mkdir()
        job = QuantizationJob(
            checkpoint=opened, tokenizer=tokenizer, recipe=recipe, methods=methods, passages=passages
        )
        return job.run(folder, folder, Progress()).ranges

    assert (ranges(torch.bfloat16) == ranges(torch.float32)) == same
