"""The federated validation round, from rows of probabilities or from sums alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsmear.fusion.choose import choose_fusion
from fedsmear.fusion.counts import Counts
from fedsmear.fusion.landscapes import Evidence
from fedsmear.fusion.rows import Rows, folds_by_position
from fedsmear.protocol.requests import BlendCounts, TemperatureLosses, ValidationRows
from fedsmear.server.balance import EVEN, Balance
from fedsmear.server.checkpoint import Checkpoint
from fedsmear.server.federation import Federation
from fedsmear.server.predictions import have_labs_predict


@dataclass(frozen=True)
class SummedEvidence:
    """Stands where `Rows` would, and has the labs do the counting."""

    federation: Federation
    temperatures: tuple[float, ...] = ()

    @property
    def classes(self) -> int:
        return len(self.federation.plan.classes)

    @property
    def positive(self) -> int | None:
        return self.federation.plan.positive

    def temperature_losses(self, prior: tuple[float, ...] = ()) -> np.ndarray:
        return self.federation.aggregate(TemperatureLosses(prior=prior))["losses"]

    def calibrated(self, temperatures: np.ndarray) -> "SummedEvidence":
        return replace(self, temperatures=tuple(temperatures.tolist()))

    def counts(self, weights: np.ndarray, bins: int = 0) -> Counts:
        request = BlendCounts(temperatures=self.temperatures, blends=len(weights), bins=bins)
        return Counts(**self.federation.aggregate(request, {"weights": weights}))


def _rows(federation: Federation) -> Rows | None:
    """None if any lab withholds its rows: weights chosen on the others alone would not suit it."""
    answers = [answer for answer in federation.collect(ValidationRows(), needs_all=True).values() if answer]
    if len(answers) < len(federation.plan.labs):
        return None
    return Rows(
        probabilities=np.concatenate([answer["probabilities"] for answer in answers]),
        labels=np.concatenate([answer["labels"] for answer in answers]).astype(int),
        folds=np.concatenate([folds_by_position(len(answer["labels"])) for answer in answers]),
        positive=federation.plan.positive,
    )


def validate_and_fuse(federation: Federation, checkpoint: Checkpoint, balance: Balance = EVEN) -> dict[str, Any]:
    have_labs_predict(federation, checkpoint, "validation")
    settings = federation.plan.settings
    rows = _rows(federation) if settings.validation != "counts" else None
    evidence: Evidence = rows or SummedEvidence(federation)
    fusion = choose_fusion(evidence, settings.fusion, settings.seed, balance.prior, bool(balance.scarce))
    return {"validation": "probabilities" if rows else "counts"} | fusion.model_dump(mode="json")
