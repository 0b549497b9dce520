"""Algorithm 1 of the fusion paper: whale optimisation, then a genetic algorithm."""

from dataclasses import dataclass

import numpy as np

from fedsmear.configs.schema import SearchSettings
from fedsmear.fusion.ga import genetic_search
from fedsmear.fusion.woa import Objective, whale_search


@dataclass(frozen=True)
class SearchResult:
    best: np.ndarray  # (tied, members): all weights found with the top fitness, the most even first
    path: list[tuple[str, np.ndarray]]  # the stage and the leader after each iteration


def woa_ga(fit: Objective, members: int, settings: SearchSettings, rng: np.random.Generator) -> SearchResult:
    path = []
    for whales, whale_fitness in whale_search(fit, members, settings, rng):
        path.append(("WOA", whales[whale_fitness.argmax()]))
    for population, fitness in genetic_search(fit, whales, whale_fitness, settings, rng):
        path.append(("GA", population[fitness.argmax()]))
    best = np.unique(population[fitness == fitness.max()], axis=0)  # lines 23 and 24
    return SearchResult(best[np.argsort(np.square(best).sum(axis=1), kind="stable")], path)
