"""Gaussian naive Bayes, from the class moments."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsmear.configs.heads import HeadSettings
from fedsmear.heads.kind import HeadKind, Needs, NoisedSums, Sums
from fedsmear.heads.model import Model, precise, tensor

LEAST_VARIANCE = 1e-5  # the moments' own rounding


@dataclass(frozen=True)
class Gaussians(Model):
    """For each class, a normal distribution with independent inputs."""

    priors: np.ndarray
    means: np.ndarray  # (classes, inputs)
    variances: np.ndarray

    def forward(self, inputs: Tensor) -> Tensor:
        rows = precise(inputs)
        classes = zip(tensor(self.means, rows), tensor(self.variances, rows), strict=True)
        misfits = [((rows - mean) ** 2 / variance + variance.log()).sum(1) for mean, variance in classes]
        scores = tensor(np.log(np.maximum(self.priors, 1e-300)), rows) - torch.stack(misfits, 1) / 2
        # Features are far from independent, so every probability would be 0 or 1. This changes no decision.
        return (scores / inputs.shape[1] ** 0.5).softmax(1)


class NaiveBayes(HeadKind):
    """Gaussian naive Bayes. It searches what is added to every variance."""

    name, title, position = "naive_bayes", "Naive Bayes", 8
    differs = "It is the pooled method."
    private = "Means are noised, and the classes share one variance a feature."
    model, searched, grid = Gaussians, "smoothing", (1e-9, 0.1)

    def needs(self, settings: HeadSettings, classes: int) -> Needs:
        return {"class_moments": 1}

    def fit(self, sums: Sums, grid: list[float]) -> Iterator[Model]:
        means, variances = sums.class_moments()
        return (Gaussians(sums.priors, means, np.maximum(variances + added, LEAST_VARIANCE)) for added in grid)

    def fit_private(self, sums: NoisedSums) -> Model:
        weights = np.ones(len(sums.units)) if sums.balanced else sums.units
        return Gaussians(weights / weights.sum(), sums.means, np.tile(sums.variance, (len(sums.units), 1)))
