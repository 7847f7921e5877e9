"""transformers' settings for each layer, as `Layer`s and the kinds of RoPE that they use."""

from qnn_llama.checkpoint.config.families import Family
from qnn_llama.checkpoint.config.rope_settings import read_rope
from qnn_llama.checkpoint.config.settings import Settings, positive
from qnn_llama.model.config import Layer, Rope

_OWN_SIZES = {
    "head_dim": "head_dim",
    "num_kv_heads": "num_key_value_heads",
    "intermediate_size": "intermediate_size",
}


def read_layers(
    settings: Settings, family: Family, head_dim: int
) -> tuple[tuple[Rope, ...], tuple[Layer, ...]]:
    count, window = positive(settings, "num_hidden_layers"), positive(settings, "sliding_window")
    windows = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    kinds = settings.get("layer_types") or ["sliding_attention" if window else "full_attention"] * count
    # Despite its name, no_rope_layers has a 1 for each layer that does use RoPE.
    turning = settings.get("no_rope_layers") or [1] * count
    ropes: dict[Rope, int] = {}
    layers = []
    for index, (kind, turns) in enumerate(zip(kinds, turning[:count], strict=True)):
        if kind in family.mixers:
            layers.append(Layer(None, mixer=family.mixers[kind]))
            continue
        if kind not in windows:
            raise ValueError(
                f"layer_types has {kind!r}, where only {' or '.join([*windows, *family.mixers])} can be"
            )
        own = settings["per_layer"].get(index, {})
        if others := own.keys() - _OWN_SIZES.values():
            raise ValueError(f"per_layer_config may set only sizes, and sets {', '.join(sorted(others))}")
        sizes = {ours: positive(own, theirs) for ours, theirs in _OWN_SIZES.items()}
        parameters = dict(settings["rope_parameters"].get(kind, settings["rope_parameters"]))
        if parameters["rope_type"] == "default" and not family.partial_rope:  # its own code turns whole heads
            parameters.pop("partial_rotary_factor", None)
        size = sizes["head_dim"] or head_dim
        rope = read_rope(parameters, size, settings, family.rope_extras)
        if rope.dim != size and not family.partial_rope:
            raise ValueError(f"{settings['model_type']} models have no partial_rotary_factor")
        number = ropes.setdefault(rope, len(ropes)) if turns else None
        layers.append(Layer(number, windows[kind], shares=_shared_layer(settings, kinds, index), **sizes))
    if not any(layer.mixer == "attention" for layer in layers):
        raise NotImplementedError("no attention layer at all")
    return tuple(ropes), tuple(layers)


def _shared_layer(settings: Settings, kinds: list[str], index: int) -> int | None:
    """The last layers may attend to the keys and values of the last layer of their kind that has its own."""
    owners = range(len(kinds) - (settings.get("num_kv_shared_layers") or 0))
    if index in owners:
        return None
    alike = [owner for owner in owners if kinds[owner] == kinds[index]]
    if not alike:
        raise ValueError(
            f"num_kv_shared_layers leaves no {kinds[index]} layer with keys and values of its own"
        )
    return alike[-1]
