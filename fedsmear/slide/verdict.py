"""A patient's result and parasitaemia, from counts of cells and a model's rule."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from fedsmear.models.patient_rule import PatientRule
from fedsmear.slide.calls import Calls

Result = Literal["positive", "negative", "undecided"]
FAR_FEWER = 0.25  # of the cells that validation patients had
FEWEST_CELLS = 10  # where their number is not known
MOST_MARKED = 0.25  # of a patient's images
DOUBTFUL = 0.995  # of healthy patients stay within a count of calls. Beyond it nobody is negative
PLACES_A_FIELD = 1000  # stand for the cells that a detector of parasites alone does not count
NO_RULE = "This model has no rule for patients. Choose one on your own labelled patients with `fedsmear calibrate`."


@dataclass(frozen=True)
class Count:
    """What a model found in some of a patient's blood. Counts add up."""

    called: int = 0  # infected cells, or in a thick film parasites, that parasitaemia counts
    against: int = 0  # the other cells of a thin film, or a thick film's white cells
    sure: int = 0  # called objects whose score reaches the rule's threshold, gametocytes included
    images: int = 0  # cells for a classifier, fields for a detector
    unfamiliar: int = 0  # of those images
    blurred: int = 0  # likewise: out of focus
    sure_in_marked: int = 0  # of the sure objects, those in unfamiliar or blurred images

    def __add__(self, other: "Count") -> "Count":
        return Count(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True)
class Verdict:
    """A patient's result. Figures are shares of `called + against`, corrected for the model's errors."""

    result: Result
    reason: str  # a sentence in a laboratory's words: why it is undecided, or what it rests on
    share: float | None = None
    low: float | None = None  # of the 95% interval
    high: float | None = None
    rules_out: float | None = None  # for a negative


@lru_cache(4096)
def judge(count: Count, rule: PatientRule | None) -> Verdict:
    """The result for one patient's whole count. Where the rule's error rates may not hold, there are no figures."""
    if rule is None:
        return Verdict("undecided", NO_RULE)
    if rule.against == "fields":
        verdict = _judge(replace(count, against=PLACES_A_FIELD * count.images), rule)
        return Verdict(verdict.result, verdict.reason)
    return _judge(count, rule)


def _judge(count: Count, rule: PatientRule) -> Verdict:
    for marked, why in ((count.blurred, "out of focus"), (count.unfamiliar, "unfamiliar to the model")):
        if marked and count.blurred + count.unfamiliar > MOST_MARKED * count.images and marked >= count.unfamiliar:
            return Verdict("undecided", f"{marked:,} of {count.images:,} images are {why}.")
    cells, thick = count.called + count.against, rule.against != "cells"
    if not cells:
        return Verdict("undecided", "No cells were found.")
    called, sure = Calls(rule.called, cells, thick), Calls(rule.sure, cells, thick)
    share, low, high = called.estimate(count.called)
    if cells < fewest_cells(rule):
        return Verdict("undecided", _too_few(count, rule), share, low, high)
    limit = sure.limit(rule.specificity)
    found = f"{count.sure:,} sure call{'s' * (count.sure != 1)}"
    usual = f"the {limit:,} that {100 * rule.specificity:g}% of healthy patients stay within"
    if count.sure - count.sure_in_marked > limit:
        return Verdict("positive", f"{found}: more than {usual}.", share, low, high)
    if count.sure > limit:
        why = f"{found}, but {count.sure_in_marked:,} in images that are unfamiliar or out of focus."
    elif count.called > called.limit(max(DOUBTFUL, rule.specificity)):
        why = f"{count.called:,} calls are too many for a healthy patient, but only {count.sure:,} of them are sure."
    elif (detected := sure.detection_limit(rule.specificity)) == 1:
        why = "The model's errors are too large, or too little known, to rule out an infection in these cells."
    else:
        return Verdict("negative", f"{found}: no more than {usual}.", 0.0, 0.0, high, max(high, detected))
    return Verdict("undecided", why, share, low, high)


def fewest_cells(rule: PatientRule) -> float:
    """How many cells a result needs."""
    return FAR_FEWER * rule.usual_cells if rule.usual_cells else FEWEST_CELLS


def _too_few(count: Count, rule: PatientRule) -> str:
    unit, size = ("fields", PLACES_A_FIELD) if rule.against == "fields" else ("cells", 1)
    usual = f": the rule was chosen on patients with about {rule.usual_cells / size:,.0f}" if rule.usual_cells else ""
    return f"Too few {unit} were examined ({(count.called + count.against) // size:,}){usual}."
