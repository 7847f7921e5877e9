"""A recipe before it is resolved for a model. It is apart from its YAML files, which running a pack doesn't need."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from qnn_llama.model.quantized import Format, NpuDataType


class Rules(BaseModel):
    """A recipe as written: shell-style patterns, of which the last that matches wins."""

    model_config = ConfigDict(extra="forbid", frozen=True)
    weights: dict[str, Format] = {}
    activations: dict[str, NpuDataType] = {}
    widen_above_kl: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    # The share by which the layers' 4-bit matrices may grow, where a finer format saves most KL.
    headroom: float | None = Field(default=None, ge=0, le=1, allow_inf_nan=False)

    @field_validator("weights", "activations", mode="before")
    @classmethod
    def _empty_section(cls, section: Any) -> Any:
        """YAML reads a section whose lines are all commented out as null."""
        return {} if section is None else section
