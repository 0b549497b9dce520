"""The delete-one-patient jackknife over counts that add up, and its 95% intervals.

A patient's influence on a score is the score of the totals less that patient, minus the score of the totals. The
squared influences sum to the score's variance, and that sum adds up over labs. So an interval costs one number.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import scipy

FEWEST_PATIENTS = 3  # below this, an interval would show a certainty that is not there
SPREAD_BINS = 128  # a variance needs fewer score bins than a value does
SIGNIFICANT_BITS = 6  # of a released variance, which moves an interval's width by under 1%
CELLS_AT_ONCE = 2**18
Tally = Mapping[str, np.ndarray]
Estimate = dict[str, float | None]


@dataclass(frozen=True)
class ByPatient:
    """An array of counts for each patient, stored as sparse rows (patients, cells)."""

    shape: tuple[int, ...]
    rows: "scipy.sparse.csr_array"

    @classmethod
    def of(
        cls, shape: tuple[int, ...], patients: int, patient: np.ndarray, cell: np.ndarray, values: np.ndarray | float
    ) -> "ByPatient":
        """Adds each value to its patient's flat cell. The three arrays are broadcast together."""
        patient, cell, entries = (part.ravel() for part in np.broadcast_arrays(patient, cell, values))
        return cls(
            shape, scipy.sparse.csr_array((entries.astype(np.float64), (patient, cell)), shape=(patients, prod(shape)))
        )

    @classmethod
    def dense(cls, arrays: np.ndarray) -> "ByPatient":
        """Stores dense arrays (patients, ...)."""
        return cls(arrays.shape[1:], scipy.sparse.csr_array(arrays.reshape(len(arrays), prod(arrays.shape[1:]))))

    def __len__(self) -> int:
        return int(self.rows.shape[0])

    def __getitem__(self, index: int) -> "ByPatient":
        """One place along the first axis of every patient's array."""
        size = prod(self.shape[1:])
        return ByPatient(self.shape[1:], self.rows[:, index * size : (index + 1) * size])

    def total(self) -> np.ndarray:
        """The sum over patients."""
        return np.asarray(self.rows.sum(axis=0)).reshape(self.shape)

    def coarse(self) -> "ByPatient":
        """The same counts with the last axis merged into SPREAD_BINS bins."""
        entries, shape = self.rows.tocoo(), (*self.shape[:-1], SPREAD_BINS)
        return self.of(shape, len(self), entries.row, entries.col // (self.shape[-1] // SPREAD_BINS), entries.data)


Counts = Mapping[str, ByPatient]


def coarse(histogram: np.ndarray) -> np.ndarray:
    """A total with its last axis merged into SPREAD_BINS bins."""
    return histogram.reshape(*histogram.shape[:-1], SPREAD_BINS, -1).sum(axis=-1)


def tally(counts: Counts, patients: float) -> dict[str, np.ndarray]:
    """The totals over patients. `patients` is the number of them to report, which a lab may have blurred."""
    return {name: own.total() for name, own in counts.items()} | {"patients": np.array(float(patients))}


def left_out(score: Callable[..., np.ndarray], *pairs: tuple[np.ndarray, ByPatient]) -> np.ndarray:
    """A score (1 + patients, ...): of the totals, then of the totals less each patient.

    `score` takes one array for each pair of a total and its counts, with a leading axis added.
    """
    # Patients with equal counts are scored once. Without ids every image is a patient, and most are alike.
    rng = np.random.default_rng(0)
    fingerprints = np.sum([own.rows @ rng.random(own.rows.shape[1]) for _, own in pairs], axis=0)
    _, distinct, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    step = max(1, CELLS_AT_ONCE // sum(total.size for total, _ in pairs))
    with np.errstate(all="ignore"):  # the totals may be made up, and then need not hold these patients
        scores = [score(*(total[None] for total, _ in pairs))]
        for start in range(0, len(distinct), step):
            chosen = distinct[start : start + step]
            rests = (total - own.rows[chosen].toarray().reshape(-1, *own.shape) for total, own in pairs)
            scores.append(score(*(np.maximum(rest, 0) for rest in rests)))
    return np.concatenate(scores)[np.append(0, 1 + inverse)]


def variance(scores: np.ndarray) -> np.ndarray:
    """The summed squares of the influences in `left_out`'s scores. One that is undefined counts as none.

    Squares are taken about the full score, with no factor (n - 1) / n: a lab knows neither the mean nor n.
    """
    with np.errstate(all="ignore"):
        influences = np.nan_to_num(scores[1:] - scores[0]).clip(-1, 1)
    return np.asarray((influences**2).sum(axis=0))


def released(spread: Callable[[Tally], Tally], counts: Counts, attached: Tally) -> dict[str, np.ndarray]:
    """A lab's variances as they may leave it: about the totals attached, or with none about its own.

    The coordinator chooses the totals. So each variance is bounded and has few digits, and cannot be made to carry
    many patients' counts.
    """
    patients = len(next(iter(counts.values())))
    totals = {name: np.nan_to_num(total.astype(np.float64)).clip(0, 2**31) for name, total in attached.items()}
    variances = spread(totals or tally(counts, patients))
    if not attached and patients < FEWEST_PATIENTS:  # they get no interval, and their squares would tell them apart
        return {name: np.zeros_like(own) for name, own in variances.items()}
    return {name: _few_digits(np.minimum(own, 1)) for name, own in variances.items()}


def _few_digits(values: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fraction, SIGNIFICANT_BITS)), exponent - SIGNIFICANT_BITS))


def estimate(value: float, squares: float, patients: float, lowest: float = 0, linear: bool = False) -> Estimate:
    """A score between `lowest` and 1 with its 95% interval: Student's t, on the logit scale unless `linear`.

    With `lowest` at -1, that scale is Fisher's z.
    """
    if np.isnan(value) or not squares >= 0 or patients < FEWEST_PATIENTS:
        return {"value": None if np.isnan(value) else float(value), "low": None, "high": None}
    reach = scipy.special.stdtrit(patients - 1, 0.975) * np.sqrt(squares) * np.array([-1, 1])
    width = 1 - lowest
    share = (value - lowest) / width
    if linear or not squares or not 1e-9 < share < 1 - 1e-9:
        low, high = np.clip(value + reach, lowest, 1)
    else:
        low, high = lowest + width * scipy.special.expit(
            scipy.special.logit(share) + reach / (width * share * (1 - share))
        )
    return {"value": float(value), "low": float(min(low, value)), "high": float(max(high, value))}
