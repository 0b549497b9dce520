"""A finished head, and the named arrays that it is sent and kept as."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsmear.arrays import Arrays, prefixed, under
from fedsmear.heads.kind import HEAD_KINDS
from fedsmear.heads.model import Model, try_out
from fedsmear.heads.scaler import Scaler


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

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """Probabilities (rows, classes) for a backbone's features."""
        return self.model.probabilities(self.scaler(features))

    def arrays(self) -> dict[str, np.ndarray]:
        """All its arrays, under names that begin with its kind."""
        return prefixed(f"{self.kind}/scaler/", vars(self.scaler)) | prefixed(f"{self.kind}/model/", vars(self.model))

    @classmethod
    def of(cls, kind: str, arrays: Arrays, features: int, classes: int) -> Self:
        """Reads what `arrays` gave, and raises if it is malformed."""
        scaler = scaler_from(under(f"{kind}/scaler/", arrays), features)
        return cls(kind, scaler, model_from(kind, under(f"{kind}/model/", arrays), scaler.width, classes))
