"""Means and paired differences over seeds, with Student's t intervals."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import mean, stdev
from typing import Any

import scipy

from fedsmear.report.table import Table

Row = Mapping[str, Any]
Methods = Mapping[str, Mapping[int, Row]]  # each method's runs, by seed
MOST_CROSSED = 6  # with more methods, each is compared with the first only


class Mean(float):
    """A mean over seeds. A table shows it with `margin`, half its 95% interval, which one seed does not give."""

    margin: float | None = None

    def __format__(self, form: str) -> str:
        margin = f" ± {self.margin:{form}}" if form and self.margin is not None else ""
        return format(float(self), form) + margin


def t_interval(values: Sequence[float]) -> dict[str, Any]:
    """The values' mean with its 95% interval, and the two-sided p-value of a mean of 0."""
    found = dict.fromkeys(("mean", "sd", "low", "high", "p")) | {"seeds": len(values)}
    if len(values) < 2:
        return found | {"mean": values[0] if values else None}
    middle, deviation, student = mean(values), stdev(values), scipy.stats.t(len(values) - 1)
    error = deviation / len(values) ** 0.5
    margin = float(student.ppf(0.975)) * error
    # Equal differences, which a few test images easily give, would pass for certainty.
    p = 2 * float(student.sf(abs(middle) / error)) if deviation > 1e-12 else None
    return found | {"mean": middle, "sd": deviation, "low": middle - margin, "high": middle + margin, "p": p}


def intervals(methods: Methods, scores: Sequence[str], caption: str) -> Table:
    """A row for each method and score, over the seeds at which the score is defined."""
    rows = (
        {"method": name, "score": score} | t_interval(list(_known(runs, score).values()))
        for name, runs in methods.items()
        for score in scores
    )
    columns = ("method", "score", "seeds", "mean", "sd", "low", "high")
    return Table(columns, (row for row in rows if row["seeds"]), caption)


def means(methods: Methods, scores: Sequence[str], caption: str) -> Table:
    """A row for each method, and a column for each score."""

    def cell(runs: Mapping[int, Row], score: str) -> Mean | None:
        if (found := t_interval(list(_known(runs, score).values())))["mean"] is None:
            return None
        shown = Mean(found["mean"])
        shown.margin = None if found["high"] is None else found["high"] - shown
        return shown

    rows = ((name, len(runs), *(cell(runs, score) for score in scores)) for name, runs in methods.items())
    return Table(("method", "seeds", *scores), rows, caption)


def paired(methods: Methods, scores: Sequence[str], caption: str) -> Table:
    """Each method less each earlier one, over the seeds that both have."""

    def rows() -> Iterator[dict[str, Any]]:
        first, *others = names = list(methods)
        crossed = len(names) <= MOST_CROSSED
        for against, name in combinations(names, 2) if crossed else ((first, other) for other in others):
            for score in scores:
                own, other = _known(methods[name], score), _known(methods[against], score)
                if differences := [own[seed] - other[seed] for seed in own if seed in other]:
                    found = t_interval(differences)
                    yield {"method": name, "against": against, "score": score, "difference": found["mean"]} | found

    return Table(("method", "against", "score", "seeds", "difference", "low", "high", "p"), rows(), caption)


def _known(runs: Mapping[int, Row], score: str) -> dict[int, float]:
    return {seed: row[score] for seed, row in runs.items() if row.get(score) is not None}
