"""What every group of settings is built from."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, le=10**9)]
Steps = Annotated[int, Field(ge=1, le=10**6)]
Positive = Annotated[float, Field(gt=0, le=10**6)]
Weight = Annotated[float, Field(ge=0, le=1000)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
GpuShare = Annotated[float, Field(ge=0.01, le=1)]
Workers = Annotated[int, Field(ge=0, le=4096)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @property
    def unused(self) -> set[str]:
        """The sections and dotted keys that have no effect, given the other settings."""
        return set()

    def in_effect(self, **options: Any) -> dict[str, Any]:
        """`model_dump` without the unused settings."""
        values = self.model_dump(**options)
        for section, _, leaf in (key.rpartition(".") for key in self.unused):
            (values.get(section, {}) if section else values).pop(leaf, None)
        return values
