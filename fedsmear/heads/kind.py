"""What a head declares, and the sums over the labs from which it may learn."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from fedsmear.arrays import Arrays
from fedsmear.configs.heads import KINDS, HeadSettings
from fedsmear.configs.privacy import PrivacySettings
from fedsmear.heads.forest import Forest
from fedsmear.heads.model import Model

# How often a head asks each request at most, by the request's kind. A lab refuses what no head of its plan needs.
Needs = Mapping[
    Literal["class_moments", "fine_counts", "bin", "histograms", "lift", "loss_gradient", "cell_patients", "cell_sums"],
    int,
]
NoisedNeeds = Mapping[Literal["logistic_gradient", "leaf_sums"], int]

INPUT_LENGTH = 3.0  # of a private head's typical input, against the 1 that feeds a bias
PRIVATE_DEPTH = 3  # of a private tree


class Sums(Protocol):
    """Exact sums over all labs' training images. A head's inputs are one backbone's features, standardised."""

    settings: HeadSettings
    width: int  # of the inputs
    images: np.ndarray  # by class
    class_weights: np.ndarray  # what one image of each class counts for
    priors: np.ndarray  # each class's share of all weight
    evidence: float  # where a class is rare, the share of the images that equal classes would hold; else 1
    scarce: bool  # whether validation holds too few images of a rare class to choose by
    has_real_labs: bool  # which count no small group, so that a count of 0 need not be empty

    def stream(self, name: str) -> np.random.Generator:
        """Random numbers from the study's seed."""

    def class_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Means and variances (classes, width). It needs `class_moments`, once."""

    def edges(self) -> np.ndarray:
        """The edges (width, bins - 1) of the histograms' bins. It needs `fine_counts` and `bin`, once."""

    def histograms(self, head: str, forest: Forest, **where: Any) -> tuple[np.ndarray, float]:
        """Histograms (nodes, channels, inputs, bins), and the finished trees' validation loss. Each node counts."""

    def lift(self, waves: np.ndarray) -> None:
        """Has the labs keep random Fourier features of their inputs."""

    def loss_gradient(self, head: str, layers: Arrays) -> Arrays:
        """The training `loss` of these layers, and its gradient under each layer's name."""

    def cell_patients(self, cells: Arrays) -> np.ndarray:
        """The number of patients in each cell, given the class `means` and each cell's `directions` and `classes`."""

    def cell_sums(self, cells: Arrays) -> Arrays:
        """For each cell, its `patients` and the `sums` of their mean inputs."""


class NoisedSums(Protocol):
    """Sums under differential privacy. All heads share one draw of the moments."""

    privacy: PrivacySettings
    balanced: bool  # whether the classes count equally
    units: np.ndarray  # by class
    means: np.ndarray  # (classes, width)
    variance: np.ndarray  # (width), within a class

    def stream(self, name: str) -> np.random.Generator:
        """Random numbers from the study's seed."""

    def logistic_gradient(self, number: int, head: np.ndarray) -> np.ndarray:
        """In round `number`, the clipped gradients of weights (classes, width + 1)."""

    def leaf_sums(self, number: int, forest: Forest, splits: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """In round `number`, gradients and positive hessians (leaves, boosted classes) in a full tree's leaves."""


class HeadKind:
    """One kind of head. Defining a subclass with a `name`, in a module of this package, registers it.

    The settings' checks, the rows on the approval page and what a private study refuses are all derived from it.
    """

    name: str  # in `heads=[...]`
    title: str  # in the report
    differs: str  # how it departs from the pooled method
    private: str | None = None  # and how under differential privacy, if it has `fit_private`
    model: type[Model]
    searched: str  # the one setting that validation chooses
    grid: tuple[float, ...]  # its values, unless `heads.grid` lists others
    most: int | None = None  # if given, they are whole numbers up to this
    position: int = 100  # in `heads=all`
    as_xgboost_json: bool = False  # whether a bundle keeps its trees in XGBoost's format

    def __init_subclass__(cls) -> None:
        if bool(cls.private) == (cls.fit_private is HeadKind.fit_private):
            raise TypeError(f"{cls.__name__} must have both `private` and `fit_private`, or neither")
        if "name" in vars(cls):
            KINDS.add(cls.name, cls())

    def difference(self, settings: HeadSettings, width: int) -> str:
        """`differs`, with anything that these settings add to it."""
        return self.differs

    def needs(self, settings: HeadSettings, classes: int) -> Needs:
        """The most sums of each kind that `fit` asks for."""
        return {}

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Model]:
        """Yields a model for each value of the searched setting. The values rise."""
        raise NotImplementedError

    def needs_private(self, privacy: PrivacySettings) -> NoisedNeeds:
        """The draws of each kind that `fit_private` asks for."""
        return {}

    def fit_private(self, sums: NoisedSums) -> Model:
        """Fits one model under differential privacy."""
        raise NotImplementedError

    def check_grid(self, values: Sequence[float]) -> None:
        """Raises a ValueError for values of the searched setting that it cannot use."""
        if not values or (self.most and any(value % 1 for value in values)):
            raise ValueError(f"the grid of {self.name} must list usable values of its {self.searched}")
        if self.most and max(values) > self.most:
            raise ValueError(f"the {self.searched} of {self.name} can be at most {self.most:,}")


HEAD_KINDS: Mapping[str, HeadKind] = KINDS  # with the type that the settings, a layer below, cannot name
