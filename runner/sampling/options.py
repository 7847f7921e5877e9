"""What a user asks of a reply."""

import secrets
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.distribution import Sampling
from qnn_llama.text.spec import Generation

MAX_LOGPROBS = 20
CONSTRAINTS = ("json_schema", "choice", "regex")
_StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=1024)], ...],
    BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop or ()),
    Field(max_length=64),
]


class Options(BaseModel):
    """The keyword arguments of chat, stream and complete."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0.0, ge=0)
    top_k: int = Field(0, ge=0, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int | None = None
    stop: _StopStrings = ()
    json_schema: dict[str, Any] | None = None
    speculate: bool = True
    choice: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(None, min_length=1)
    regex: str | None = Field(None, min_length=1)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-1e9, le=1e9)]] = {}
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    reasoning_budget: int | None = Field(None, ge=0)
    skip_special_tokens: bool = True

    @classmethod
    def parse(cls, options: dict[str, Any], model: Generation | None = None) -> "Options":
        """An option that is left out, or None, takes the `model`'s setting if it has one."""
        model = model or Generation()
        given = {
            name: value
            for name, value in options.items()
            if value is not None or name not in cls.model_fields
        }
        if len(constraints := [name for name in CONSTRAINTS if name in given]) > 1:
            raise UsageError(f"A reply can't follow both {constraints[0]} and {constraints[1]}. Give one.")
        try:
            parsed = cls.model_validate(model.sampling | given)
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if name not in cls.model_fields:
                raise UsageError(f"{name} isn't an option. Use {', '.join(cls.model_fields)}.") from None
            source = (
                ""
                if name in given
                else " It comes from the model's generation_config.json, so give your own."
            )
            raise UsageError(f"{name} can't be {problem['input']!r:.80}. {problem['msg']}.{source}") from None
        added = {"stop": parsed.stop + model.stop, "logit_bias": model.logit_bias | parsed.logit_bias}
        return parsed.model_copy(update=added)

    @property
    def constrained(self) -> bool:
        return any(getattr(self, name) is not None for name in CONSTRAINTS)

    def sampling(self) -> Sampling:
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p, seed=seed
        )
