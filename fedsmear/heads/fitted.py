"""A finished head, and the named arrays that it is sent and kept as."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from fedsmear.arrays import Arrays, prefixed, under
from fedsmear.heads.kind import HEAD_KINDS
from fedsmear.heads.model import Model, tensor, try_out
from fedsmear.heads.scaler import Scaler

LEAST = 1e-4  # trees and neighbours rule classes out altogether, which no correction could undo


def model_from(kind: str, arrays: Arrays, width: int, classes: int) -> Model:
    """Builds a head's model. A malformed one raises here, so that it cannot later fail on only some images."""
    model = HEAD_KINDS[kind].model(**arrays)
    model.check(width, classes)
    return model


def scaler_from(arrays: Arrays, features: int) -> Scaler:
    """Builds a scaler, and raises if it is malformed."""
    scaler = Scaler(**arrays)
    try_out(scaler, features, scaler.width, "features")
    return scaler


@dataclass(frozen=True)
class Fitted:
    """A head's model, with the scaler that gives it its inputs."""

    kind: str
    scaler: Scaler
    model: Model
    correction: np.ndarray | None = None  # of its logits, by `adapt`: (classes, features + 1), with the bias last

    def forward(self, features: Tensor) -> Tensor:
        """Probabilities (rows, classes) for a backbone's features."""
        probabilities = self.model.forward(self.scaler.forward(features))
        if self.correction is None:
            return probabilities
        change = tensor(self.correction, features)
        return (probabilities.clamp(min=LEAST).log() + features @ change[:, :-1].T + change[:, -1]).softmax(1)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """`forward`, on arrays."""
        return self.forward(tensor(features)).double().numpy()

    def corrected(self, change: np.ndarray) -> Self:
        """The head with `change` added to its correction."""
        return replace(self, correction=change if self.correction is None else self.correction + change)

    def arrays(self) -> dict[str, np.ndarray]:
        """All its arrays, under names that begin with its kind."""
        own = prefixed("scaler/", vars(self.scaler)) | prefixed("model/", vars(self.model))
        return prefixed(f"{self.kind}/", own if self.correction is None else own | {"correction": self.correction})

    @classmethod
    def of(cls, kind: str, arrays: Arrays, features: int, classes: int) -> Self:
        """Reads what `arrays` gave, and raises if it is malformed."""
        scaler = scaler_from(under(f"{kind}/scaler/", arrays), features)
        correction = arrays.get(f"{kind}/correction")
        if correction is not None and correction.shape != (classes, features + 1):
            raise ValueError("its correction does not fit")
        return cls(kind, scaler, model_from(kind, under(f"{kind}/model/", arrays), scaler.width, classes), correction)
