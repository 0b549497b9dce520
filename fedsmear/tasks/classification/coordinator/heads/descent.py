"""Logistic regression, the MLP and the SVM, by L-BFGS on summed losses and gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import minimize

from fedsmear.heads.dense import fourier_basis
from fedsmear.heads.fitted import MODELS, Model
from fedsmear.tasks.classification.coordinator.heads.fitting import Fitting
from fedsmear.tasks.classification.head_requests import WAVES, FourierFeatures, LossGradient

REMEMBERED_STEPS = 30  # a sum costs far more than the coordinator's own arithmetic


def descend(fitting: Fitting, kind: Any, grid: list[float]) -> Iterator[Model]:
    """`grid` holds scikit-learn's C, rising. Each fit starts from the one before."""
    request = LossGradient(member=fitting.member, head=kind, class_weights=fitting.class_weights.tolist())
    shapes, rng, fixed = request.attachment(fitting.plan), fitting.stream(kind), {}
    if kind == "svm":
        fixed = {"waves": fourier_basis(fitting.width, WAVES, rng)}
        fitting.federation.broadcast(FourierFeatures(member=fitting.member), fixed)
    ends = np.cumsum([np.prod(shape) for shape in shapes.values()])
    penalised = np.concatenate([(np.indices(shape)[0] < shape[0] - 1).ravel() for shape in shapes.values()])
    flat = np.concatenate([rng.normal(0, np.sqrt(2 / sum(shape)), shape).ravel() for shape in shapes.values()])
    flat *= kind == "mlp"  # only a hidden layer needs its units to start apart

    def layers(flat: np.ndarray) -> dict[str, np.ndarray]:
        parts = zip(shapes.items(), np.split(flat.astype(np.float32), ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def objective(flat: np.ndarray, c: float) -> tuple[float, np.ndarray]:
        sums, weights = fitting.federation.aggregate(request, layers(flat)), flat * penalised
        gradient = np.concatenate([sums[name].ravel() for name in shapes]) + weights / c
        return (sums["loss"] + weights @ weights / (2 * c)) / fitting.images.sum(), gradient / fitting.images.sum()

    options = {"maxfun": fitting.settings.steps, "maxcor": REMEMBERED_STEPS, "ftol": 1e-7, "gtol": 1e-6}
    # Else a linear head fits a rare class's few images so closely that it misses others. A hidden layer would die.
    evidence = 1.0 if kind == "mlp" else fitting.evidence
    for c in grid:
        flat = minimize(objective, flat, args=(c * evidence,), method="L-BFGS-B", jac=True, options=options).x
        yield MODELS[kind](**fixed, **layers(flat))
