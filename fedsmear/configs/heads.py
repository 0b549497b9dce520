"""The classifiers that can be put on a backbone's features, and their settings."""

from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from fedsmear.configs.base import Count, Frozen, Positive, Size, Steps
from fedsmear.errors import did_you_mean

DEEPEST_BOOSTED, DEEPEST = 8, 20
MOST_NEIGHBOURS = 10_000


@dataclass(frozen=True)
class Kind:
    title: str
    searched: str  # the one setting that validation chooses
    grid: tuple[float, ...]
    differs: str  # how it departs from the pooled method
    private: str | None = None  # and how under differential privacy, where it has a mechanism
    deepest: int | None = None


BINNED = "Splits lie on shared bin edges."
KINDS = {
    "xgboost": Kind(
        "XGBoost",
        "depth",
        (2, 4),
        "It is XGBoost's histogram method, with bin edges from summed counts.",
        "Splits are drawn at random, favouring features whose noised class means differ. Leaves come from noised sums.",
        DEEPEST_BOOSTED,
    ),
    "decision_tree": Kind("Decision tree", "depth", (3, 5, 8), BINNED, deepest=DEEPEST),
    "random_forest": Kind(
        "Random forest", "depth", (6, 12), f"{BINNED} Images are resampled by Poisson weights.", deepest=DEEPEST
    ),
    "gradient_boosting": Kind("Gradient boosting", "depth", (2, 3), BINNED, deepest=DEEPEST_BOOSTED),
    "adaboost": Kind("AdaBoost", "depth", (1, 2), BINNED, deepest=DEEPEST_BOOSTED),
    "logistic_regression": Kind(
        "Logistic regression",
        "C",
        (0.01, 0.1, 1, 10),
        "It is the pooled method, stopped after heads.steps sums.",
        "It takes privacy.head_rounds steps on clipped, noised gradients, with no penalty.",
    ),
    "mlp": Kind("MLP", "C", (0.03, 0.3), "It is trained by L-BFGS on all images at once, not in small batches."),
    "naive_bayes": Kind(
        "Naive Bayes",
        "smoothing",
        (1e-9, 0.1),
        "It is the pooled method.",
        "Means are noised, and the classes share one variance a feature.",
    ),
    "svm": Kind(
        "SVM", "C", (1, 10, 100), "Random features stand in for the RBF kernel, and the hinge loss is squared."
    ),
    "knn": Kind("kNN", "k", (1, 3, 7, 15), "Its neighbours are means over several patients each, never single images."),
}


class HeadSettings(Frozen):
    """Written in full, or as the list of kinds alone."""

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

    @model_validator(mode="before")
    @classmethod
    def _from_kinds(cls, value: Any) -> Any:
        return value if isinstance(value, dict | HeadSettings) else {"kinds": value}

    @field_validator("kinds", mode="before")
    @classmethod
    def _one_many_or_all(cls, value: Any) -> Any:
        names = [str(name).lower() for name in (value if isinstance(value, list | tuple) else filter(None, [value]))]
        return list(KINDS) if "all" in names else list(dict.fromkeys(names))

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
                    f"there is no head {kind}.{did_you_mean(kind, KINDS)} The heads are {', '.join(KINDS)}"
                )
        for kind, values in self.grid.items():
            deepest, searched = KINDS[kind].deepest, KINDS[kind].searched
            if not values or (searched in ("depth", "k") and any(value % 1 for value in values)):
                raise ValueError(f"the grid of {kind} must list usable values of its {searched}")
            if deepest and max(values) > deepest:
                raise ValueError(f"the depth of {kind} can be at most {deepest}")
            if searched == "k" and max(values) > MOST_NEIGHBOURS:
                raise ValueError(f"the k of {kind} can be at most {MOST_NEIGHBOURS:,}")
        if self.replace_backbones and not self.kinds:
            raise ValueError("heads.frozen and heads.only leave no model. Add heads, such as heads=[xgboost]")
        return self

    @property
    def replace_backbones(self) -> bool:
        return self.frozen or self.only

    def grid_of(self, kind: str) -> list[float]:
        return sorted(set(self.grid.get(kind, KINDS[kind].grid)))

    def check_private(self) -> None:
        able = [name for name, kind in KINDS.items() if kind.private]
        if unable := [kind for kind in self.kinds if kind not in able]:
            raise ValueError(f"There is no private mechanism for {', '.join(unable)}. Use {', '.join(able)}")
        if self.kinds and (self.bottleneck or self.grid):
            raise ValueError(
                f"There is no private mechanism for heads.{'grid' if self.grid else 'bottleneck'}. Drop it"
            )
