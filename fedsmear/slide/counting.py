"""Counting parasites as the WHO's methods do: MM-SOP-09 for the density, and MM-SOP-08 for a negative film."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsmear.fusion.boxes import CLASS, SCORE
from fedsmear.models.detector.roles import Roles
from fedsmear.report.binomial import exact
from fedsmear.slide.verdict import Count, Verdict

USUAL_WHITE_CELLS, USUAL_RED_CELLS = 8000, 5_000_000  # in a microlitre
RED_CELLS_TO_COUNT = 5000
WHITE_CELLS_TO_COUNT, WHITE_CELLS_IF_FEW, FEW_PARASITES = 200, 500, 100
FIELDS_FOR_A_NEGATIVE = 100  # of a thick film
INSIDE = 0.9  # of a parasite's box, for a red cell to be its host


def is_gametocyte(name: str | None) -> bool:
    """Whether a class or a stage is the sexual one, which is reported but not counted."""
    return bool(re.search("(?i)gametocyt", name or ""))


def hosts_of(boxes: np.ndarray, roles: Roles) -> np.ndarray:
    """For a parasite that is boxed within a red cell, that cell's row, and for any other box its own.

    Some sets box the infected cell. Others box both the parasite and its red cell, which must not count twice.
    """
    hosts, red = np.arange(len(boxes)), np.flatnonzero(np.isin(boxes[:, CLASS], roles.red_cells))
    cells = boxes[red, :4]
    for index in np.flatnonzero(np.isin(boxes[:, CLASS], roles.parasites)) if len(red) else ():
        box = boxes[index, :4]
        shared = (np.minimum(cells[:, 2:], box[2:]) - np.maximum(cells[:, :2], box[:2])).clip(0).prod(axis=1)
        if shared.max() >= INSIDE * (box[2:] - box[:2]).prod():
            hosts[index] = red[shared.argmax()]
    return hosts


def count_field(boxes: np.ndarray, roles: Roles, sexual: np.ndarray | None = None, sure: float = np.inf) -> Count:
    """The count of one field's decided boxes (boxes, 6). `sexual` marks gametocytes, and `sure` is a rule's threshold.

    A red cell counts once, however many parasites it holds. With only a gametocyte, it is one of the other cells.
    """
    parasite, red, white = (np.isin(boxes[:, CLASS], own) for _, own in roles)
    objects = hosts_of(boxes, roles)

    def distinct(chosen: np.ndarray) -> int:
        return len(set(objects[chosen]))

    called = distinct(parasite if sexual is None else parasite & ~sexual)
    against = distinct(parasite | red) - called if roles.red_cells else distinct(white)
    return Count(called, against, distinct(parasite & (boxes[:, SCORE] >= sure)), images=1)


@dataclass(frozen=True)
class Film:
    """What is counted against what, and so the unit and the WHO's method."""

    unit: str | None  # none, if the classes allow no parasitaemia
    malaria: bool = True
    thick: bool = False

    @classmethod
    def of_cells(cls, malaria: bool) -> Self:
        """For cells that were cut out of a film."""
        return cls("percent of red cells" if malaria else "percent of cells", malaria)

    @classmethod
    def of_fields(cls, roles: Roles) -> Self:
        """For fields, which are of a thick film if no red cells are boxed."""
        if roles.parasites and roles.red_cells:
            return cls.of_cells(True)
        unit = "parasites per microlitre" if roles.parasites and roles.white_cells else None
        return cls(unit, bool(roles.parasites), thick=not roles.red_cells)

    def examined(self, count: Count) -> int:
        """A thin film's cells, or a thick film's white cells."""
        return count.against if self.thick else count.called + count.against

    def in_unit(self, share: float | None, white_cells: float | None = None) -> float | None:
        """A share of `called + against` in the film's unit. `white_cells` is the patient's own, in a microlitre."""
        if share is None or not self.unit or (self.thick and share >= 1):
            return None
        # Given their total, two Poisson counts are binomial, so the odds bound their ratio.
        return round(float((white_cells or USUAL_WHITE_CELLS) * share / (1 - share) if self.thick else 100 * share), 4)

    def per_microlitre(self, share: float | None, white_cells: float | None = None) -> int | None:
        """The density of parasites, for a thin film too."""
        if share is None or not self.malaria or (value := self.in_unit(share, white_cells)) is None:
            return None
        return round(value if self.thick else share * USUAL_RED_CELLS)

    def as_counted(self, count: Count, white_cells: float | None = None) -> tuple[float | None, ...]:
        """The uncorrected value and its exact 95% interval (Clopper and Pearson), or Nones with nothing to count by."""
        if not self.examined(count):
            return None, None, None
        shares = exact(count.called, count.called + count.against)
        return tuple(self.in_unit(shares[key], white_cells) for key in ("value", "low", "high"))

    def notes(self, count: Count, verdict: Verdict, white_cells: float | None = None) -> list[str]:
        """What was assumed, and where less was examined than the WHO's methods ask."""
        if not self.malaria:
            return []
        notes, examined, cells = [], self.examined(count), "white cells" if self.thick else "red cells"
        asked = WHITE_CELLS_IF_FEW if count.called < FEW_PARASITES else WHITE_CELLS_TO_COUNT
        asked = asked if self.thick else RED_CELLS_TO_COUNT
        if self.unit and examined < asked:
            notes.append(f"The WHO's method counts against {asked:,} {cells}, and this count has {examined:,}.")
        if verdict.result == "negative" and not self.thick:
            notes.append(
                f"The WHO calls a slide negative only after {FIELDS_FOR_A_NEGATIVE} fields of a thick film. "
                "This is a thin film, which shows far less blood."
            )
        elif verdict.result == "negative" and count.images < FIELDS_FOR_A_NEGATIVE:
            notes.append(
                f"The WHO calls a thick film negative only after {FIELDS_FOR_A_NEGATIVE} fields, "
                f"and this result rests on {count.images}."
            )
        if not self.thick:
            notes += [f"Per microlitre, {USUAL_RED_CELLS:,} red cells are assumed."] * bool(verdict.share)
        elif self.unit and white_cells:
            notes.append(f"The patient's own count of {white_cells:,.0f} white cells per microlitre is used.")
        elif self.unit:
            notes.append(f"No white-cell count was given, so {USUAL_WHITE_CELLS:,} per microlitre is assumed.")
        return notes
