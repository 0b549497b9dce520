"""How labs' updates are gathered and combined, and how simulated labs differ."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from fedsmear import plugins
from fedsmear.configs.base import Count, Frozen, Positive, Size

Fraction = Annotated[float, Field(ge=0, le=1)]


class StrategySettings(Frozen):
    """Written in full, or as the name alone."""

    name: str = Field("fedavg", pattern=r"^[\w.-]{1,60}$")
    mu: NonNegativeFloat = 0.01
    momentum: float = Field(0.5, ge=0, lt=1)
    server_lr: Positive | None = None
    q: float = Field(1, ge=0, le=3)  # beyond that, a small loss would round an update to nothing
    lipschitz: NonNegativeFloat = 1e-4
    faulty: Count = 1
    options: dict[str, float] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("name")
    @classmethod
    def _in_any_case(cls, name: str) -> str:
        return name if name in plugins.installed("strategies") else name.lower()


class SelectionSettings(Frozen):
    share: float = Field(1, gt=0, le=1)
    by: Literal["random", "size", "loss"] = "random"


class ShiftSettings(Frozen):
    """A number is the last lab's strength, rising evenly from none at the first. A list gives each lab's."""

    stain: Fraction | tuple[Fraction, ...] = 0
    focus: Fraction | tuple[Fraction, ...] = 0
    magnification: Fraction | tuple[Fraction, ...] = 0
    label_noise: Fraction | tuple[Fraction, ...] = 0
    dropout: Fraction | tuple[Fraction, ...] = 0
    slow: Fraction | tuple[Fraction, ...] = 0
    poisoned: int = Field(0, ge=0)
    poison_scale: float = 10

    def strengths(self, name: str, labs: int) -> list[float]:
        given = getattr(self, name)
        if isinstance(given, tuple):
            return list(given)
        return [given * lab / (labs - 1) for lab in range(labs)] if labs > 1 else [given]


class RaySettings(Frozen):
    address: str | None = None
    cpus: Size = 1
    gpus: NonNegativeFloat = 0
