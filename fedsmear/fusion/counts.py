"""How blends do on validation images, as counts that add up over labs."""

from dataclasses import dataclass

import numpy as np

from fedsmear.configs.schema import Fitness
from fedsmear.fusion.histograms import defined_mean, ratio, roc_auc

FOLDS = 5


@dataclass(frozen=True)
class Counts:
    """The leading axes are (folds, blends); `pooled` drops the first."""

    hits: np.ndarray  # (..., classes): images given this class, rightly
    calls: np.ndarray  # (..., classes): images given this class
    support: np.ndarray  # (..., classes), the same for all blends: images of this class
    histogram: np.ndarray  # (..., scored classes, 2, bins); it may have no bins

    def pooled(self, without: int | None = None) -> "Counts":
        folds = np.arange(len(self.hits)) != without
        return Counts(**{name: value[folds].sum(axis=0) for name, value in vars(self).items()})

    def accuracy(self) -> np.ndarray:
        return np.nan_to_num(ratio(self.hits.sum(axis=-1), self.support.sum(axis=-1)))

    def balanced_accuracy(self) -> np.ndarray:
        return np.nan_to_num(defined_mean(ratio(self.hits, self.support)))

    def f1(self, positive: int | None) -> np.ndarray:
        by_class = ratio(2 * self.hits, self.calls + self.support)
        return np.nan_to_num(defined_mean(by_class) if positive is None else by_class[..., positive])

    def roc_auc(self) -> np.ndarray:
        return np.nan_to_num(defined_mean(roc_auc(self.histogram)), nan=0.5)

    def score(self, fitness: Fitness, positive: int | None) -> np.ndarray:
        if fitness == "accuracy":
            return self.accuracy()
        if fitness == "balanced_accuracy":
            return self.balanced_accuracy()
        if fitness == "f1":
            return self.f1(positive)
        return self.roc_auc() if fitness == "roc_auc" else (self.f1(positive) + self.roc_auc()) / 2

    def objective(self, fitness: Fitness, positive: int | None) -> np.ndarray:
        """The score; for accuracy, F1 breaks ties by adding less than one image's worth."""
        score = self.score(fitness, positive)
        if fitness != "accuracy":
            return score
        return score + self.f1(positive) / (2 * np.maximum(self.support.sum(axis=-1), 1))


def needs_histogram(fitness: Fitness) -> bool:
    return fitness in ("roc_auc", "f1_auc")
