"""Ports, the inputs and outputs of a graph. They are named here; all other code goes by their role."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

Role = Literal[
    "hidden",
    "mask",
    "position",
    "cache",
    "adapter",
    "logits",
    "pixels",
    "tokens",
    "embedding",
    "entries",
    "state",
    "valid",
]
# Ports that an engine keeps and passes on as quantized codes. The others take and give real numbers.
AS_CODES = frozenset({"cache", "entries", "state", "adapter"})


@dataclass(frozen=True)
class Port:
    name: str
    role: Role
    source: str | None = None  # names the position table, cache, state or adapter tensor that it carries
    layer: int | None = None
    window: int | None = None  # a mask's sliding window
    axis: int | None = None  # the axis of a cache along which its tokens lie
    first_id: int | None = None  # the token id of the first logit
    slots: int | None = None  # of the ring that a mask is for; None for a cache that spans the context
    columns: tuple[int, int] | None = None  # the start and stop of the embedding's columns that it takes


HIDDEN_IN, HIDDEN_OUT = Port("hidden_in", "hidden"), Port("hidden_out", "hidden")
PIXELS = Port("pixels", "pixels")
LOGITS = Port("logits", "logits", first_id=0)
FIRST_TOKEN = Port("first_token_gain", "position", "first_token_gain")
VALID = Port("valid", "valid")  # [1, 1, T, 1]: 1 for a token and 0 for padding


def mask_port(window: int | None, ring: int | None = None) -> Port:
    return Port("mask" if window is None else f"mask_{window}", "mask", window=window, slots=ring)


def embedding_port(layer: int, columns: tuple[int, int]) -> Port:
    return Port(f"embedding_{layer}", "embedding", layer=layer, columns=columns)


def token_port(hidden_size: int) -> Port:
    """The columns of the embedding that enter the first layer."""
    return Port("embedding", "embedding", columns=(0, hidden_size))


def query_gain_port(rope: int) -> Port:
    return Port(f"query_gain_{rope}", "position", f"query_gain_{rope}")


def piece_port(piece: int) -> Port:
    """[1, 1, T, 1]: 1 for a token whose position lies in that piece of a long cache, and else 0."""
    return Port(f"piece_{piece}", "position", f"piece_{piece}")


def rope_ports(rope: int) -> list[Port]:
    """cos and sin, for one of ModelConfig.ropes."""
    return [Port(name, "position", name) for name in (f"cos_{rope}", f"sin_{rope}")]


def adapter_port(source: str) -> Port:
    """For a tensor of an adapter file, such as layers.3.q_proj.lora_a."""
    part, index, _ = source.split(".", 2)
    return Port(source.replace(".", "_"), "adapter", source, int(index) if part == "layers" else None)


@dataclass(frozen=True)
class KvCache:
    """State that an attention layer keeps between steps: a slot for each token's keys, or its values."""

    name: str
    kind: Literal["keys", "values"]
    layer: int
    heads: int
    size: int  # of a head
    axis: int  # of the tokens: keys are stored transposed, ready for the product with the queries
    window: int | None = None  # a token attends to itself and the window - 1 before it
    slots: int | None = None  # the most that it needs for that window

    def ring(self, context: int) -> int | None:
        """Its slots, if they are fewer than the context's. Position p then lies in slot p % slots."""
        return self.slots if self.slots and self.slots < context else None

    def dynamic_form(self) -> "KvCache":
        """As ONNX Runtime's attention takes it: keys like values, and no ring."""
        return replace(self, axis=2, slots=None)

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (self.heads, 1, self.size, tokens) if self.axis == 3 else (self.heads, 1, tokens, self.size)

    def port(self, direction: Literal["in", "out"]) -> Port:
        name = f"{self.kind[0]}_cache_{direction}_{self.layer}"
        return Port(name, "cache", self.name, self.layer, axis=self.axis)

    @property
    def entries_port(self) -> Port:
        """Takes the step's new entries into a later graph, whose layers share this cache."""
        return Port(f"{self.kind[0]}_new_{self.layer}", "entries", self.name, self.layer)


@dataclass(frozen=True)
class State:
    """What a layer keeps between steps in a fixed size. Unlike a cache, it can't forget its latest tokens."""

    name: str
    layer: int
    shape: tuple[int, ...]
    # The output replaces it; or has a row on axis 2 for each token, and it keeps the latest rows.
    update: Literal["replace", "append"]
    kind: ClassVar[str] = "states"

    def port(self, direction: Literal["in", "out"]) -> Port:
        return Port(f"{self.name}_{direction}", "state", self.name, self.layer)
