"""How the kept checkpoints' boxes become one answer."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import Field

from fedsmear.configs.base import Frozen
from fedsmear.fusion.boxes import CLASS, SCORE, joined, surviving, weighted
from fedsmear.models.detector.roles import Roles

Source = Literal["best", "last", "transfer"]
Method = Literal["best", "last", "joined", "weighted", "transfer"]
USUAL_THRESHOLD = 0.25
ONE_OBJECT = 0.7  # the overlap from which boxes of two classes are one object


class Combination(Frozen):
    """Which checkpoints give boxes, how those are merged, and each class's threshold."""

    method: Method
    weight: float = Field(0.5, ge=0, le=1)  # of `best`, in weighted box fusion
    thresholds: tuple[float, ...] = ()  # by class

    @property
    def sources(self) -> tuple[Source, ...]:
        """The checkpoints that it needs."""
        if self.method == "joined" or self.method == "weighted":
            return ("best", "last")
        return (self.method,)

    def boxes(self, found: Mapping[Source, np.ndarray]) -> np.ndarray:
        """The merged boxes (boxes, 6) at every score, for precision-recall curves."""
        parts = [found[source] for source in self.sources]
        if len(parts) == 1:
            return parts[0]
        return joined(*parts) if self.method == "joined" else weighted(parts[0], parts[1], self.weight)

    def decided(self, boxes: np.ndarray, roles: Roles) -> np.ndarray:
        """What is counted: one box an object. An infected cell is also a red cell, so a parasite class wins."""
        boxes = boxes[boxes[:, SCORE] >= np.array(self.thresholds)[boxes[:, CLASS].astype(int)]]
        return surviving(boxes, boxes[:, SCORE] + np.isin(boxes[:, CLASS], roles.parasites), ONE_OBJECT)
