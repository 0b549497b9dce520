"""How labs' updates are gathered and combined, and how simulated labs differ."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from fedsmear import plugins
from fedsmear.configs.base import Count, Frozen, Positive, Size

Fraction = Annotated[float, Field(ge=0, le=1)]


class StrategySettings(Frozen):
    """How updates are combined, written in full or as the name alone."""

    name: str = Field("fedavg", pattern=r"^[\w.-]{1,60}$")
    """Also written `strategy=fedprox`. Under DP or compression a preset's gives way to `fedavg`."""
    mu: NonNegativeFloat = 0.01
    """FedProx's pull."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """At the coordinator."""
    server_lr: Positive | None = None
    """The coordinator's rate. Without it, 1, or 0.003 if adaptive."""
    q: float = Field(1, ge=0, le=3)  # beyond that, a small loss would round an update to nothing
    """q-FedAvg's q, at most 3."""
    lipschitz: NonNegativeFloat = 1e-4
    """Its L. AdamW's steps are long, so this is far below the paper's 1 / rate."""
    faulty: Count = 1
    """The poisoned labs to allow for."""
    options: dict[str, float] = {}
    """Numbers for a plugin."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("name")
    @classmethod
    def _in_any_case(cls, name: str) -> str:
        return name if name in plugins.installed("strategies") or name.startswith(plugins.OWN) else name.lower()


class SelectionSettings(Frozen):
    """Which labs train in a round."""

    share: float = Field(1, gt=0, le=1)
    """The share of the labs that trains in a round."""
    by: Literal["random", "size", "loss"] = "random"
    """`random`, `size` or `loss`."""


class ShiftSettings(Frozen):
    """How simulated labs differ. A number is the last lab's strength, rising from none. A list gives each lab's."""

    stain: Fraction | tuple[Fraction, ...] = 0
    """How far the stain is changed, from 0 to 1."""
    focus: Fraction | tuple[Fraction, ...] = 0
    """How blurred images are, likewise."""
    magnification: Fraction | tuple[Fraction, ...] = 0
    """How enlarged they are."""
    label_noise: Fraction | tuple[Fraction, ...] = 0
    """The share of wrong labels."""
    dropout: Fraction | tuple[Fraction, ...] = 0
    """The share of rounds missed."""
    slow: Fraction | tuple[Fraction, ...] = 0
    """The share of steps not taken."""
    poisoned: int = Field(0, ge=0)
    """How many labs are poisoned."""
    poison_scale: float = 10
    """What they multiply their updates by."""

    def strengths(self, name: str, labs: int) -> list[float]:
        """Each lab's strength of one kind of shift."""
        return [self.strength(name, lab, labs) for lab in range(labs)]

    def strength(self, name: str, lab: int, labs: int) -> float:
        """That of one lab, numbered from 0."""
        given: float | tuple[float, ...] = getattr(self, name)
        if isinstance(given, tuple):
            return given[lab]
        return given * lab / (labs - 1) if labs > 1 else given


class RaySettings(Frozen):
    """The resources of labs on Ray."""

    address: str | None = None
    """[The cluster](federation.md#a-ray-cluster), if not this machine."""
    cpus: Size = 1
    """For each lab."""
    gpus: NonNegativeFloat = 0
    """For each lab."""
