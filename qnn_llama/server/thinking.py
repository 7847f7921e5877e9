"""The many ways in which clients turn reasoning on or off, and what each means to a model's template."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from qnn_llama.text.tokenizer import Tokenizer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_SWITCHES = ("enable_thinking", "thinking")  # templates' variables


class Reasoning(BaseModel):
    """OpenRouter's and SGLang's `reasoning`, Anthropic's and DeepSeek's `thinking`, and Ollama's `think`."""

    effort: Effort | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    budget: int | None = Field(None, ge=-1, validation_alias=AliasChoices("max_tokens", "budget_tokens"))
    exclude: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_one_word(cls, given: Any) -> Any:
        return (
            {"enabled" if isinstance(given, bool) else "effort": given}
            if isinstance(given, bool | str)
            else given
        )

    @property
    def on(self) -> bool | None:
        if self.enabled is not None:
            return self.enabled
        word = self.type or self.effort
        return word not in ("disabled", "none") if word else (True if self.budget else None)


class ThinkingFields(BaseModel):
    """Where they disagree, the first of them wins."""

    enable_thinking: bool | None = None
    thinking: Reasoning = Reasoning.model_validate({})
    think: Reasoning = Reasoning.model_validate({})
    reasoning: Reasoning = Reasoning.model_validate({})
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices("thinking_token_budget", "thinking_budget", "thinking_budget_tokens"),
    )
    include_reasoning: bool = True

    @field_validator("reasoning_effort", mode="before")
    @classmethod
    def _empty_is_unset(cls, effort: Any) -> Any:
        return None if effort in ("", "default") else effort

    @model_validator(mode="after")
    def _exclude(self) -> Self:
        self.include_reasoning &= not self.reasoning.exclude
        return self

    def thinking_args(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Those that the template reads."""
        if (on := self._on()) is None:
            return {}
        effort = next((each.effort for each in self._asked() if each.effort not in (None, "none")), "high")
        arguments = dict.fromkeys(_SWITCHES, on) | {"reasoning_effort": effort if on else "none"}
        if (
            on
            and not any(each.effort for each in self._asked())
            and any(map(tokenizer.template_reads, _SWITCHES))
        ):
            del arguments["reasoning_effort"]  # the template's own default stands
        return {name: value for name, value in arguments.items() if tokenizer.template_reads(name)}

    def reasoning_budget(self, tokenizer: Tokenizer) -> int | None:
        """A model that has no switch is turned off by closing its reasoning at once."""
        if (
            self._on() is False
            and tokenizer.conventions.reasoning.expected
            and not self.thinking_args(tokenizer)
        ):
            return 0
        budgets = (self.thinking_token_budget, *(each.budget for each in self._asked()))
        return next((budget for budget in budgets if budget not in (None, -1)), None)

    def _asked(self) -> list[Reasoning]:
        switch, effort = map(
            Reasoning.model_validate, ({"enabled": self.enable_thinking}, {"effort": self.reasoning_effort})
        )
        return [switch, self.thinking, self.think, self.reasoning, effort]

    def _on(self) -> bool | None:
        return next((each.on for each in self._asked() if each.on is not None), None)
