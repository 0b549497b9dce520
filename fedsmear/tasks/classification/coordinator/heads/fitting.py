"""What all heads on one backbone share: standardised inputs, class weights and bin edges."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsmear.arrays import shapes_of
from fedsmear.errors import some
from fedsmear.heads.bins import quantile_edges
from fedsmear.heads.scaler import Scaler, mean_and_variance, principal_components
from fedsmear.seeds import stream
from fedsmear.server.client_manager import StudyFailed
from fedsmear.server.federation import Federation
from fedsmear.tasks.classification.head_requests import (
    Bin,
    ClassMoments,
    FeatureMoments,
    FeatureProducts,
    FineCounts,
    Prepare,
)
from fedsmear.tasks.classification.results import EVEN, Balance

LEAST_DEVIATION = 0.004  # below it, the variance is mostly rounding
FEWEST_IMAGES = 5


def check_class_sizes(images: Mapping[str, float]) -> None:
    for name, count in images.items():
        if 0 < count < FEWEST_IMAGES:
            raise StudyFailed(
                f"{name} has {count:g} training images, and sums over fewer than {FEWEST_IMAGES} would show their "
                "features. Add images, ignore the class, or drop the heads."
            )


class Fitting:
    """The labs must already hold the backbone's features."""

    def __init__(
        self, federation: Federation, member: int, held: Collection[str] = (), balance: Balance = EVEN
    ) -> None:
        """`held` are the classes that the census found among the training images."""
        self.federation, self.member, self.plan = federation, member, federation.plan
        self.balance = balance
        self.settings, self.width = self.plan.settings.heads, self.plan.head_inputs(member)
        moments = federation.aggregate(FeatureMoments(member=member))
        self.images = moments["images"]
        check_class_sizes(dict(zip(self.plan.classes, self.images, strict=True)))
        if lost := [
            name for name, count in zip(self.plan.classes, self.images, strict=True) if name in held and not count
        ]:
            raise StudyFailed(
                f"No lab has enough patients with {some(lost)} to sum their features. "
                "Add images, ignore the class, or drop the heads."
            )
        mean, variance = mean_and_variance(self.images.sum(), moments["sums"], moments["squares"])
        self.scaler = Scaler(mean, np.where(variance > LEAST_DEVIATION**2, np.sqrt(variance), 1))
        if self.width < len(mean):
            standardising = {"mean": mean, "scale": self.scaler.scale}
            products = federation.aggregate(FeatureProducts(member=member), standardising)["products"]
            self.scaler = replace(
                self.scaler, projection=principal_components(products / self.images.sum(), self.width)
            )
        federation.broadcast(Prepare(member=member, shapes=shapes_of(vars(self.scaler))), vars(self.scaler))

    @cached_property
    def class_weights(self) -> np.ndarray:
        if not (self.plan.settings.train.balance or self.balance.rare):
            return np.ones(len(self.images))
        return self.images.sum() / np.count_nonzero(self.images) / np.maximum(self.images, 1)

    @property
    def evidence(self) -> float:
        """The share of the images that equal classes would hold. Weights add no evidence about a rare class."""
        held = self.images[self.images > 0]
        return float(held.min() / held.mean()) if self.balance.rare else 1.0

    @property
    def priors(self) -> np.ndarray:
        return self.images * self.class_weights / self.images.sum()

    @cached_property
    def edges(self) -> np.ndarray:
        edges = quantile_edges(self.federation.aggregate(FineCounts(member=self.member))["counts"], self.settings.bins)
        self.federation.broadcast(Bin(member=self.member), {"edges": edges})
        return edges

    @cached_property
    def class_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Means and variances, (classes, inputs)."""
        moments = self.federation.aggregate(ClassMoments(member=self.member))
        return mean_and_variance(self.images[:, None], moments["sums"], moments["squares"])

    def stream(self, kind: str) -> np.random.Generator:
        return stream(self.plan.settings.seed, self.plan.backbones[self.member].name, kind)
