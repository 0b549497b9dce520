"""The exact sums from which the heads on one backbone learn."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedsmear.arrays import Arrays, shapes_of
from fedsmear.errors import some
from fedsmear.heads.bins import quantile_edges
from fedsmear.heads.forest import Forest
from fedsmear.heads.kind import Sums
from fedsmear.heads.model import Model
from fedsmear.heads.scaler import Scaler, mean_and_variance, principal_components
from fedsmear.seeds import stream
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.federation import Federation
from fedsmear.tasks.classification.head_requests import (
    Bin,
    CellPatients,
    CellSums,
    ClassMoments,
    FeatureMoments,
    FeatureProducts,
    FineCounts,
    FourierFeatures,
    HeadLosses,
    Histograms,
    LossGradient,
    OnFeatures,
    Prepare,
)
from fedsmear.tasks.classification.results import EVEN, Balance

LEAST_DEVIATION = 0.004  # below it, the variance is mostly rounding
FEWEST_IMAGES = 5


def check_class_sizes(images: Mapping[str, float]) -> None:
    """Stops the study if a class has so few training images that sums over it would show them."""
    for name, count in images.items():
        if 0 < count < FEWEST_IMAGES:
            raise StudyFailed(
                f"{name} has {count:g} training images, and sums over fewer than {FEWEST_IMAGES} would show their "
                "features. Add images, ignore the class, or drop the heads."
            )


class Fitting(Sums):
    """Asks the labs for exact sums over one backbone's features, which they must already hold."""

    def __init__(
        self, federation: Federation, member: int, held: Collection[str] = (), balance: Balance = EVEN
    ) -> None:
        """`held` are the classes that the census found among the training images."""
        self.federation, self.member, self.plan = federation, member, federation.plan
        self.settings, self.width = self.plan.settings.heads, self.plan.head_inputs(member)
        self.scarce, self.has_real_labs, self._prior = bool(balance.scarce), federation.has_real_labs, balance.prior
        self._moments: Arrays = {}
        self._edges: np.ndarray | None = None
        moments = self._sum(FeatureMoments)
        self.images = images = moments["images"]
        by_name = dict(zip(self.plan.classes, images, strict=True))
        check_class_sizes(by_name)
        if lost := [name for name, count in by_name.items() if name in held and not count]:
            raise StudyFailed(
                f"No lab has enough patients with {some(lost)} to sum their features. "
                "Add images, ignore the class, or drop the heads."
            )
        balanced = images.sum() / np.count_nonzero(images) / np.maximum(images, 1)
        self.class_weights = balanced if self.plan.settings.train.balance or balance.rare else np.ones(len(images))
        self.priors = images * self.class_weights / images.sum()
        self.evidence = float(images[images > 0].min() / images[images > 0].mean()) if balance.rare else 1.0
        mean, variance = mean_and_variance(images.sum(), moments["sums"], moments["squares"])
        self.scaler = Scaler(mean, np.where(variance > LEAST_DEVIATION**2, np.sqrt(variance), 1))
        if self.width < len(mean):
            products = self._sum(FeatureProducts, {"mean": mean, "scale": self.scaler.scale})["products"]
            self.scaler = replace(self.scaler, projection=principal_components(products / images.sum(), self.width))
        federation.broadcast(Prepare(member=member, shapes=shapes_of(vars(self.scaler))), vars(self.scaler))

    def stream(self, name: str) -> np.random.Generator:
        return stream(self.plan.settings.seed, self.plan.backbones[self.member].name, name)

    def class_moments(self) -> tuple[np.ndarray, np.ndarray]:
        self._moments = self._moments or self._sum(ClassMoments)
        return mean_and_variance(self.images[:, None], self._moments["sums"], self._moments["squares"])

    def edges(self) -> np.ndarray:
        if self._edges is None:
            self._edges = quantile_edges(self._sum(FineCounts)["counts"], self.settings.bins)
            self.federation.broadcast(Bin(member=self.member), {"edges": self._edges})
        return self._edges

    def histograms(self, head: str, forest: Forest, **where: Any) -> tuple[np.ndarray, float]:
        where |= {"shapes": shapes_of(vars(forest)), "class_weights": self.class_weights.tolist(), "prior": self._prior}
        request = Histograms(member=self.member, head=head, **where)
        total = self.federation.aggregate(request, vars(forest))
        total["histograms"] *= request.step
        return total["histograms"], float(total.get("validation_loss", np.inf))

    def lift(self, waves: np.ndarray) -> None:
        self.federation.broadcast(FourierFeatures(member=self.member), {"waves": waves})

    def loss_gradient(self, head: str, layers: Arrays) -> Arrays:
        return self._sum(LossGradient, layers, head=head, class_weights=self.class_weights.tolist())

    def cell_patients(self, cells: Arrays) -> np.ndarray:
        return self._sum(CellPatients, cells, cells=len(cells["classes"]))["patients"]

    def cell_sums(self, cells: Arrays) -> Arrays:
        return self._sum(CellSums, cells, cells=len(cells["classes"]))

    def validate(self, head: str, model: Model) -> dict[str, float]:
        """A model's validation loss at its best temperature, and its accuracy."""
        total = self._sum(HeadLosses, vars(model), head=head, shapes=shapes_of(vars(model)), prior=self._prior)
        images = max(float(total["images"]), 1)
        return {"loss": total["losses"].min() / images, "accuracy": float(total["right"] / images)}

    def _sum(self, request: type[OnFeatures], attached: Arrays | None = None, **fields: Any) -> Arrays:
        return self.federation.aggregate(request(member=self.member, **fields), attached)
