"""The settings of the heads: the classifiers that can be put on a backbone's features."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from fedsmear.configs.base import ADDED, Count, Frozen, Positive, Size, Steps
from fedsmear.errors import did_you_mean
from fedsmear.registry import Registry

# Each `HeadKind`, by name. Reading it imports torch, so settings that name no head must not read it.
KINDS = Registry[str, Any]("fedsmear.heads")


def all_kinds() -> list[str]:
    """The names that `heads=all` stands for. A plan's digest covers their order."""
    return sorted(KINDS, key=lambda name: (KINDS[name].position, name))


class HeadSettings(Frozen):
    """Which heads to fit, and how. It may be written as the list of kinds alone."""

    kinds: tuple[str, ...] = ()
    """A list of [heads](heads.md), or `all`. Also written `heads=[xgboost]`."""
    frozen: bool = False
    """The backbones are not fine-tuned, and only heads are members."""
    only: bool = False
    """The backbones are fine-tuned, but only heads are members."""
    bottleneck: Count | None = None
    """The number of principal components to keep."""
    grid: dict[str, tuple[Positive, ...]] = {}
    """Values in place of a head's own, such as `heads.grid.svm=[1,100]`."""
    bins: int = Field(64, ge=2, le=256)
    """For each feature, in trees."""
    rounds: Steps = 100
    """Of boosting."""
    rate: Positive = 0.2
    """Of boosting."""
    patience: Count | None = 10
    """Boosting rounds without a better validation loss. `null` never stops."""
    forest_size: Size = 60
    """Trees in the random forest."""
    min_leaf: Count = 5
    """Images in a leaf. XGBoost has its own rule, a summed hessian of 1."""
    steps: Steps = 80
    """Sums for each L-BFGS fit."""
    prototype_patients: int = Field(5, ge=3, le=1_000_000)
    """The fewest patients behind one of kNN's neighbours."""
    rounds_at_once: Annotated[Size, ADDED] = 1
    """The most rounds of XGBoost or gradient boosting that [share their sums](heads.md#boosting-in-fewer-sums)."""

    @model_validator(mode="before")
    @classmethod
    def _from_kinds(cls, value: Any) -> Any:
        return value if isinstance(value, dict | HeadSettings) else {"kinds": value}

    @field_validator("kinds", mode="before")
    @classmethod
    def _one_many_or_all(cls, value: Any) -> Any:
        names = [str(name).lower() for name in (value if isinstance(value, list | tuple) else filter(None, [value]))]
        return all_kinds() if "all" in names else list(dict.fromkeys(names))

    @field_validator("grid", mode="before")
    @classmethod
    def _one_or_many(cls, grid: Any) -> Any:
        if not isinstance(grid, dict):
            return grid
        return {kind: values if isinstance(values, list | tuple) else [values] for kind, values in grid.items()}

    @model_validator(mode="after")
    def _known(self) -> Self:
        for kind in (*self.kinds, *self.grid):
            if kind not in KINDS:
                raise ValueError(
                    f"there is no head {kind}.{did_you_mean(kind, KINDS)} The heads are {', '.join(all_kinds())}"
                )
        for kind, values in self.grid.items():
            KINDS[kind].check_grid(values)
        if self.replace_backbones and not self.kinds:
            raise ValueError("heads.frozen and heads.only leave no model. Add heads, such as heads=[xgboost]")
        return self

    @property
    def replace_backbones(self) -> bool:
        """Whether only the heads are members of the ensemble."""
        return self.frozen or self.only

    def grid_of(self, kind: str) -> list[float]:
        """The values, rising, among which validation chooses a head's searched setting."""
        return sorted(set(self.grid.get(kind, KINDS[kind].grid)))

    def check_private(self) -> None:
        """Raises a ValueError for what has no mechanism under differential privacy."""
        if unable := [kind for kind in self.kinds if not KINDS[kind].private]:
            able = [kind for kind in all_kinds() if KINDS[kind].private]
            raise ValueError(f"There is no private mechanism for {', '.join(unable)}. Use {', '.join(able)}")
        if self.kinds and (self.bottleneck or self.grid):
            raise ValueError(
                f"There is no private mechanism for heads.{'grid' if self.grid else 'bottleneck'}. Drop it"
            )
