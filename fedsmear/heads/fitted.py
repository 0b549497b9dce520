"""A finished head, and the named arrays that it is sent and kept as."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsmear.arrays import Arrays, prefixed, under
from fedsmear.heads.dense import KernelMachine, Linear, Perceptron
from fedsmear.heads.forest import Forest, VotingForest
from fedsmear.heads.scaler import Scaler
from fedsmear.heads.summaries import Gaussians, Prototypes

Model = Forest | Linear | Perceptron | KernelMachine | Gaussians | Prototypes
MODELS: dict[str, type[Model]] = {
    "xgboost": Forest,
    "decision_tree": VotingForest,
    "random_forest": VotingForest,
    "gradient_boosting": Forest,
    "adaboost": Forest,
    "logistic_regression": Linear,
    "mlp": Perceptron,
    "naive_bayes": Gaussians,
    "svm": KernelMachine,
    "knn": Prototypes,
}


def model_from(kind: str, arrays: Arrays, width: int, classes: int) -> Model:
    """A malformed model raises here, on made-up rows, so that it cannot later fail on some images and not others."""
    model = MODELS[kind](**arrays)
    if isinstance(model, Forest):
        model.check(width)
        if {arrays[name].dtype for name in ("roots", "feature", "left")} != {np.dtype("<i4")}:
            raise ValueError("its trees are malformed")
        shapes = {name: array.shape[1:] for name, array in arrays.items()} | {"base": model.base.shape}
        if shapes != dict.fromkeys(arrays, ()) | dict.fromkeys(("base", "value"), (classes,)):
            raise ValueError("it does not fit the classes")
    if any(model.probabilities(np.zeros((rows, width), np.float32)).shape != (rows, classes) for rows in (0, 1, 2)):
        raise ValueError("it does not fit the classes")
    return model


def scaler_from(arrays: Arrays, features: int) -> Scaler:
    scaler = Scaler(**arrays)
    if any(scaler(np.ones((rows, features), np.float32)).shape != (rows, scaler.width) for rows in (0, 1, 2)):
        raise ValueError("it does not fit the features")
    return scaler


@dataclass(frozen=True)
class Fitted:
    kind: str
    scaler: Scaler
    model: Model

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return self.model.probabilities(self.scaler(features))

    def arrays(self) -> dict[str, np.ndarray]:
        return prefixed(f"{self.kind}/scaler/", vars(self.scaler)) | prefixed(f"{self.kind}/model/", vars(self.model))

    @classmethod
    def of(cls, kind: str, arrays: Arrays, features: int, classes: int) -> Self:
        scaler = scaler_from(under(f"{kind}/scaler/", arrays), features)
        return cls(kind, scaler, model_from(kind, under(f"{kind}/model/", arrays), scaler.width, classes))

    def importance(self) -> np.ndarray | None:
        """Each input's share of the trees' gain, or of the size of the linear weights."""
        if isinstance(self.model, Forest):
            amounts = self.model.importance(self.scaler.width)
        elif isinstance(self.model, Linear):
            amounts = self.model.weights[:-1].std(axis=1)
        else:
            return None
        return amounts / amounts.sum() if amounts.any() else None
