"""The tiny Llama in Meta's layout."""

import torch

from support.checkpoints import edit_json

PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32, "norm_eps": 1e-6}
NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(("gate", "down", "up"), 1)},
}


def meta_state(model):
    state = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # channels i and i + 8 of a head become neighbours
            tensor = tensor[[h + i + j for h in range(0, len(tensor), 16) for i in range(8) for j in (0, 8)]]
        for theirs, metas in NAMES.items():
            name = name.replace(theirs, metas)
        state[name] = tensor
    return state


def save_meta(folder, model, files=1, embedding_axis=0, **params):
    for index in range(files):
        shard = {"rope.freqs": torch.ones(8)}
        for name, tensor in meta_state(model).items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            shard[name] = tensor.chunk(files, axis)[index].clone() if tensor.ndim == 2 else tensor
        torch.save(shard, folder / f"consolidated.{index:02}.pth")
    edit_json(folder / "params.json", **(PARAMS | {"vocab_size": -1} | params))
    return folder
