"""The heads that learn by gradient: logistic regression, the MLP and the SVM."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax, softmax


@dataclass(frozen=True)
class Linear:
    weights: np.ndarray  # (inputs + 1, classes), with the bias last

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        return softmax(_affine(inputs, self.weights).astype(np.float64), axis=1)

    @property
    def parameters(self) -> int:
        return self.weights.size


@dataclass(frozen=True)
class Perceptron:
    """With tanh units: the gradient of a ReLU that fires for one image alone would be that image's features."""

    hidden: np.ndarray
    weights: np.ndarray

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        return Linear(self.weights).probabilities(np.tanh(_affine(inputs, self.hidden)))

    @property
    def parameters(self) -> int:
        return self.hidden.size + self.weights.size


@dataclass(frozen=True)
class KernelMachine:
    waves: np.ndarray  # random, and never trained
    weights: np.ndarray

    def probabilities(self, inputs: np.ndarray) -> np.ndarray:
        # Margins of 1 are doubled to bring them within reach of the temperatures.
        return Linear(2 * self.weights).probabilities(fourier_features(inputs, self.waves))

    @property
    def parameters(self) -> int:
        return self.weights.size


def _affine(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return inputs @ weights[:-1] + weights[-1]


def fourier_basis(width: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """For the kernel exp(-|x - y|^2 / width), by Rahimi and Recht's random Fourier features."""
    frequencies = rng.normal(0, np.sqrt(2 / width), (width, count))
    return np.vstack([frequencies, rng.uniform(0, 2 * np.pi, count)]).astype(np.float32)


def fourier_features(inputs: np.ndarray, waves: np.ndarray) -> np.ndarray:
    return np.cos(_affine(inputs, waves)) * np.float32(np.sqrt(2 / waves.shape[1]))


def loss_and_gradients(
    layers: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray, hinge: bool
) -> tuple[float, list[np.ndarray]]:
    """Summed over the rows: log loss, or the squared hinge of each class against the rest."""
    entering = [inputs]
    for layer in layers[:-1]:
        entering.append(np.tanh(_affine(entering[-1], layer)))
    scores = _affine(entering[-1], layers[-1]).astype(np.float64)
    truth = np.eye(scores.shape[1])[labels]
    if hinge:
        signs = 2 * truth - 1
        shortfall = np.maximum(1 - signs * scores, 0)
        losses, slopes = shortfall**2, -2 * signs * shortfall
    else:
        logs = log_softmax(scores, axis=1)
        losses, slopes = -truth * logs, np.exp(logs) - truth
    slopes, gradients = (slopes * weights[:, None]).astype(np.float32), list[np.ndarray]()
    for layer, rows in zip(layers[::-1], entering[::-1], strict=True):
        gradients.insert(0, np.vstack([(slopes.T @ rows).T, slopes.sum(axis=0)]))
        if rows is not inputs:
            slopes = (slopes @ layer[:-1].T) * (1 - rows**2)
    return float(weights @ losses.sum(axis=1)), gradients
