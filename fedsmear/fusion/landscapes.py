"""What stands behind the search's objective: rows of probabilities, or a table of summed counts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from scipy.spatial import KDTree

from fedsmear.configs.schema import Fitness
from fedsmear.fusion.counts import Counts, needs_histogram
from fedsmear.fusion.histograms import scored_classes
from fedsmear.fusion.rows import Rows
from fedsmear.fusion.simplex import grid
from fedsmear.fusion.sweep import Sweep, sweep
from fedsmear.fusion.woa import Objective

TABLE_CELLS = 20_000  # grid points x classes: the fewest that come as near to rows as benchmarks/fusion.py asks
TABLE_BINS = 256
TABLE_HISTOGRAMS = 1000  # grid points x scored classes, where the fitness needs ROC-AUC


class Evidence(Protocol):
    """The validation images of all labs. `Rows` is one kind; summed answers are the other."""

    @property
    def classes(self) -> int: ...

    @property
    def positive(self) -> int | None: ...

    def temperature_losses(self, prior: tuple[float, ...] = ()) -> np.ndarray: ...

    def calibrated(self, temperatures: np.ndarray) -> "Evidence": ...

    def counts(self, weights: np.ndarray, bins: int = 0) -> Counts: ...


class Landscape:
    """Fitness over the weights of some of the members."""

    exact = True  # whether `optimum` is the best of all weights, rather than of a grid

    def __init__(self, evidence: Evidence, chosen: Sequence[int], members: int, fitness: Fitness) -> None:
        self.evidence, self.chosen, self.members, self.fitness = evidence, list(chosen), members, fitness

    def objective(self, without_fold: int | None = None) -> Objective:
        raise NotImplementedError

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """The plain score, without the objective's tie-break."""
        return self.evidence.counts(self.among_all(weights)).pooled().score(self.fitness, self.evidence.positive)

    def optimum(self) -> np.ndarray | None:
        """Found by looking everywhere, where that can be done."""
        return None

    def among_all(self, weights: np.ndarray) -> np.ndarray:
        """The weights that the objective really scored, with zero for members that take no part."""
        full = np.zeros((len(weights), self.members))
        full[:, self.chosen] = weights
        return full


class RowLandscape(Landscape):
    evidence: Rows

    def objective(self, without_fold: int | None = None) -> Objective:
        rows = self.evidence.subset(self.evidence.folds != without_fold)
        rows = replace(rows, probabilities=rows.probabilities[:, self.chosen])
        return lambda weights: rows.counts(weights).pooled().objective(self.fitness, rows.positive)


class PairLandscape(Landscape):
    """For two members the staircase is sorted once, and each evaluation is a look-up."""

    evidence: Rows

    def _sweep(self, without_fold: int | None) -> tuple[Sweep, np.ndarray]:
        rows = self.evidence.subset(self.evidence.folds != without_fold)
        first, second = rows.probabilities[:, self.chosen].swapaxes(0, 1)
        steps = sweep(first, second, rows.labels)
        return steps, steps.counts.objective(self.fitness, rows.positive)

    def objective(self, without_fold: int | None = None) -> Objective:
        steps, fitness = self._sweep(without_fold)
        return lambda weights: fitness[steps.step_at(weights[:, 0])]

    def optimum(self) -> np.ndarray:
        steps, fitness = self._sweep(None)
        w = steps.middles()[fitness.argmax()]
        return np.array([w, 1 - w])


def table_size(fitness: Fitness, classes: int, scored: int) -> tuple[int, int]:
    """The most grid points in a table, and its bins."""
    return (TABLE_HISTOGRAMS // scored, TABLE_BINS) if needs_histogram(fitness) else (TABLE_CELLS // classes, 0)


class TableLandscape(Landscape):
    """One table of counts on a public grid. A weight scores as the grid point nearest to it."""

    exact = False

    def __init__(self, evidence: Evidence, chosen: Sequence[int], members: int, fitness: Fitness) -> None:
        super().__init__(evidence, chosen, members, fitness)
        most, bins = table_size(fitness, evidence.classes, len(scored_classes(evidence.classes, evidence.positive)))
        self._grid = grid(len(chosen), most)
        self._tree = KDTree(self._grid)
        self._table = evidence.counts(super().among_all(self._grid), bins)

    def _nearest(self, weights: np.ndarray) -> np.ndarray:
        return self._tree.query(weights)[1]

    def objective(self, without_fold: int | None = None) -> Objective:
        fitness = self._table.pooled(without_fold).objective(self.fitness, self.evidence.positive)
        return lambda weights: fitness[self._nearest(weights)]

    def scores(self, weights: np.ndarray) -> np.ndarray:
        return self._table.pooled().score(self.fitness, self.evidence.positive)[self._nearest(weights)]

    def optimum(self) -> np.ndarray:
        return self._grid[self.objective()(self._grid).argmax()]

    def among_all(self, weights: np.ndarray) -> np.ndarray:
        return super().among_all(self._grid[self._nearest(weights)])


def landscape(evidence: Evidence, chosen: Sequence[int], members: int, fitness: Fitness) -> Landscape:
    if not isinstance(evidence, Rows) or needs_histogram(fitness):
        return TableLandscape(evidence, chosen, members, fitness)
    return (PairLandscape if len(chosen) == 2 else RowLandscape)(evidence, chosen, members, fitness)
