"""What makes a model one that embeds or reranks: how a text enters it, and how its rows become one vector."""

from dataclasses import dataclass
from typing import Literal

FIRST_TEXT, SECOND_TEXT = -1, -2  # their places in a template
DenseActivation = Literal["none", "tanh", "sigmoid"]


@dataclass(frozen=True)
class Prompt:
    """It goes before a text."""

    name: str
    text: str
    unpooled: int = 0  # the rows at the start that pooling then leaves out


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """After the last layer a runtime norms each row, pools the rows, and applies the dense layers."""

    template: tuple[tuple[int, int], ...]  # a token or a text's place, each with its token type
    max_tokens: int
    prompts: tuple[Prompt, ...] = ()
    default_prompt: str | None = None
    # The embedding's rows for position 0 and for token type 0, if those are added to a token's own.
    added_rows: tuple[int, int] | None = None
    both_ways: bool = False  # a token also sees those after it
    centred: bool = False  # a layer norm, and not an RMS norm
    norm_eps: float
    mode: Literal["mean", "cls", "lasttoken"]
    dense: tuple[DenseActivation, ...]  # the first has the final norm's weight and bias
    normalize: bool = False
    dimensions: int  # that are kept, at the end

    @property
    def reranks(self) -> bool:
        return any(token == SECOND_TEXT for token, _ in self.template)

    @property
    def frame_tokens(self) -> int:
        return sum(token >= 0 for token, _ in self.template)

    def embedding_rows(self, ids: tuple[int, ...], types: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Lists of the embedding's rows, whose sum enters the first layer."""
        if self.added_rows is None:
            return [ids]
        position, kind = self.added_rows
        return [ids, tuple(range(position, position + len(ids))), tuple(kind + each for each in types)]


def dense_names(index: int) -> tuple[str, str]:
    """Of its float32 weight [out, in] and bias [out]."""
    return f"dense_{index}.weight", f"dense_{index}.bias"
