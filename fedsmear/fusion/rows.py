"""Rows of probabilities and a label. A lab counts its own; a coordinator may be given everyone's."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsmear.fusion.calibration import temperature_losses, with_temperature
from fedsmear.fusion.counts import FOLDS, Counts
from fedsmear.fusion.histograms import bin_of, scored_classes

CELLS_A_CHUNK = 250_000  # blends x rows held at once, so that they stay in the processor's cache


def folds_by_position(count: int) -> np.ndarray:
    """Rows are shuffled before they are counted or sent, so no fold needs to be named."""
    return np.arange(count) % FOLDS


@dataclass(frozen=True)
class Rows:
    probabilities: np.ndarray  # (rows, members, classes)
    labels: np.ndarray
    folds: np.ndarray
    positive: int | None

    @property
    def classes(self) -> int:
        return self.probabilities.shape[2]

    def temperature_losses(self, prior: tuple[float, ...] = ()) -> np.ndarray:
        return temperature_losses(self.probabilities, self.labels, np.array(prior or 0.0))

    def calibrated(self, temperatures: np.ndarray) -> "Rows":
        return replace(self, probabilities=with_temperature(self.probabilities, temperatures[:, None]))

    def counts(self, weights: np.ndarray, bins: int = 0) -> Counts:
        """For each row of `weights` (blends, members)."""
        settled, contested = self._by_agreement
        hits, calls = contested._decisions(weights)
        settled_hits, settled_calls = settled
        return Counts(hits + settled_hits, calls + settled_calls, self._support, self._histogram(weights, bins))

    def subset(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.probabilities[chosen], self.labels[chosen], self.folds[chosen], self.positive)

    @cached_property
    def _by_agreement(self) -> tuple[tuple[np.ndarray, np.ndarray], "Rows"]:
        """Where all members agree so does every blend, so those rows are counted once."""
        choices = self.probabilities.argmax(axis=2)
        agreed = (choices == choices[:, :1]).all(axis=1)
        return self.subset(agreed)._decisions(np.eye(1, choices.shape[1])), self.subset(~agreed)

    @cached_property
    def _support(self) -> np.ndarray:
        cells = np.bincount(self.folds * self.classes + self.labels, minlength=FOLDS * self.classes)
        return cells.reshape(FOLDS, 1, self.classes)

    def _chunks(self, weights: np.ndarray) -> list[np.ndarray]:
        return np.array_split(weights, min(len(weights), 1 + len(weights) * len(self.labels) // CELLS_A_CHUNK))

    def _decisions(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_class = np.ascontiguousarray(self.probabilities.transpose(2, 1, 0))
        cells = FOLDS * self.classes * 2
        parts = []
        for chunk in self._chunks(weights):
            best = chunk @ by_class[0]
            decided = np.zeros(best.shape, dtype=np.int16)
            for index in range(1, self.classes):
                blended = chunk @ by_class[index]
                np.maximum(decided, (blended > best) * np.int16(index), out=decided)
                np.maximum(best, blended, out=best)
            cell = 2 * decided + (decided == self.labels) + self.folds * self.classes * 2
            cell += np.arange(len(chunk))[:, None] * cells
            parts.append(np.bincount(cell.ravel(), minlength=len(chunk) * cells))
        table = np.concatenate(parts).reshape(len(weights), FOLDS, self.classes, 2).swapaxes(0, 1)
        return table[..., 1], table.sum(axis=-1)

    def _histogram(self, weights: np.ndarray, bins: int) -> np.ndarray:
        scored = scored_classes(self.classes, self.positive)
        histogram = np.zeros((FOLDS, len(weights), len(scored), 2, bins), dtype=np.int64)
        for place, index in enumerate(scored if bins else []):
            offset = (2 * self.folds + (self.labels == index)) * bins
            for blend, mix in enumerate(weights):
                cell = offset + bin_of(self.probabilities[:, :, index] @ mix, bins)
                histogram[:, blend, place] = np.bincount(cell, minlength=FOLDS * 2 * bins).reshape(FOLDS, 2, bins)
        return histogram
