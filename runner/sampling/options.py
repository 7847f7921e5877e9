"""What a user asks of a reply."""

import secrets
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from qnn_llama.errors import UsageError
from qnn_llama.runner.sampling.distribution import Sampling
from qnn_llama.text.messages import Tools
from qnn_llama.text.spec import Generation
from qnn_llama.text.tool_calls import parameters_of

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
    tool_choice: str | dict[str, Any] | None = None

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

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "auto", "none")

    @property
    def most_calls(self) -> int | None:
        return 1 if self.must_call and self.tool_choice != "required" else None

    def callable(self, tools: Tools) -> dict[str, Any]:
        """The schemas of the tools that tool_choice lets a reply call, by their names."""
        schemas, choice = parameters_of(tools or []), self.tool_choice
        if self.most_calls:
            function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
            wanted = function.get("name") if isinstance(function, dict) else None
            schemas = {name: schema for name, schema in schemas.items() if name == wanted}
        if self.must_call and not schemas:
            raise UsageError(
                "No tool in tools matches tool_choice. Give tools, and auto, none, required or one's name."
            )
        if self.must_call and (self.regex is not None or self.choice is not None):
            raise UsageError("A reply that must be a call can't follow a regex or choice. Leave one out.")
        return schemas

    def sampling(self) -> Sampling:
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p, seed=seed
        )
