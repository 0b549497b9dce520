"""From a field's boxes to a parasite load. The intervals cover counting alone, not the detector's mistakes."""

from dataclasses import astuple, dataclass

import numpy as np
from scipy.stats import binomtest

from fedsmear.fusion.boxes import CLASS
from fedsmear.models.detector.roles import Roles

WHITE_CELLS_A_MICROLITRE = 8000
INSIDE = 0.9  # of a parasite's box, for a red cell to be its host


@dataclass(frozen=True)
class Load:
    """Two counts: infected and other red cells in a thin film, or parasites and white cells in a thick one."""

    found: int = 0
    against: int = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(self.found + other.found, self.against + other.against)


def unit_of(roles: Roles) -> str | None:
    """The unit of the parasitaemia that these classes allow, if any."""
    if roles.parasites and roles.red_cells:
        return "percent of red cells"
    return "parasites per microlitre" if roles.parasites and roles.white_cells else None


def load_of(boxes: np.ndarray, roles: Roles) -> Load:
    """The counts in one field's boxes (boxes, 6)."""
    parasites, red, white = (boxes[np.isin(boxes[:, CLASS], own), :4] for _, own in roles)
    if not roles.red_cells:
        return Load(len(parasites), len(white))
    # Some sets box the infected cell. Others box the parasite within a red cell, which must not count twice.
    hosts, alone = set(), 0
    for box in parasites:
        shared = (np.minimum(red[:, 2:], box[2:]) - np.maximum(red[:, :2], box[:2])).clip(0).prod(axis=1)
        if shared.max(initial=0) >= INSIDE * (box[2:] - box[:2]).prod():
            hosts.add(shared.argmax())
        else:
            alone += 1
    return Load(len(hosts) + alone, len(red) - len(hosts))


def estimate(load: Load, roles: Roles) -> tuple[float | None, ...]:
    """The value and its exact 95% interval (Clopper and Pearson), or Nones where there is nothing to count against."""
    found, against = astuple(load)
    if not unit_of(roles) or not (found + against if roles.red_cells else against):
        return None, None, None
    shares = np.array([found / (found + against), *binomtest(found, found + against).proportion_ci()])
    # Given their total, two Poisson counts are binomial, so the odds bound their ratio.
    values = 100 * shares if roles.red_cells else WHITE_CELLS_A_MICROLITRE * shares / (1 - shares)
    return tuple(values.round(4).tolist())
