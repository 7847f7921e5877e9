import pytest

import qnn_llama
from support import tiny


@pytest.mark.parametrize(("trained", "expected"), [(96, 96), (512, 512), (4096, 1024)])
def test_the_default_context_ends_where_training_did(trained, expected, tmp_path):
    checkpoint = tiny.save_checkpoint(tmp_path, tiny.tiny_model(max_position_embeddings=trained))
    with qnn_llama.load(checkpoint, "float") as model:
        session = model.session()
        session.feed([1] * expected)
        with pytest.raises(qnn_llama.ContextOverflow):
            session.feed([1])
