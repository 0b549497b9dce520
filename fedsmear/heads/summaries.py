"""The heads that are summaries of the training rows: naive Bayes, and nearest neighbours over prototypes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

LEAST_VOTE = 0.01


@dataclass(frozen=True)
class Gaussians:
    priors: np.ndarray
    means: np.ndarray  # (classes, inputs)
    variances: np.ndarray

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        misfits = [
            ((inputs - mean) ** 2 / variance + np.log(variance)).sum(axis=1)
            for mean, variance in zip(self.means, self.variances, strict=True)
        ]
        scores = np.log(np.maximum(self.priors, 1e-300)) - np.column_stack(misfits) / 2
        # Features are far from independent, so every probability would be 0 or 1. This changes no decision.
        return softmax(scores / np.sqrt(inputs.shape[1]), axis=1)

    @property
    def parameters(self) -> int:
        return self.priors.size + self.means.size + self.variances.size


@dataclass(frozen=True)
class Prototypes:
    centres: np.ndarray  # (prototypes, inputs)
    votes: np.ndarray  # (prototypes, classes)
    neighbours: np.ndarray  # (1)

    def __post_init__(self) -> None:
        if len(self.votes) != len(self.centres):
            raise ValueError("its prototypes are malformed")

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        rows, centres = inputs.astype(np.float64), self.centres.astype(np.float64)
        squares = np.square(rows).sum(axis=1)[:, None] - 2 * rows @ centres.T + np.square(centres).sum(axis=1)
        nearest = np.argsort(squares, axis=1)[:, : int(self.neighbours[0])]
        closeness = np.maximum(np.take_along_axis(squares, nearest, axis=1), 1e-12) ** -0.5
        votes = np.einsum("rn,rnc->rc", closeness / closeness.sum(axis=1, keepdims=True), self.votes[nearest])
        return (votes + LEAST_VOTE) / (votes + LEAST_VOTE).sum(axis=1, keepdims=True)

    @property
    def parameters(self) -> int:
        return self.centres.size
