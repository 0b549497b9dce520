"""The genetic algorithm: lines 16 to 22 of the fusion paper's Algorithm 1."""

from collections.abc import Iterator

import numpy as np

from fedsmear.configs.schema import SearchSettings
from fedsmear.fusion.simplex import project
from fedsmear.fusion.woa import Objective

SMALLEST_MUTATION = 1e-3  # as a share of the largest


def genetic_search(
    fit: Objective, whales: np.ndarray, whale_fitness: np.ndarray, settings: SearchSettings, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the population and its fitness after each generation."""
    size = settings.population
    elite = min(settings.elite, size - 1)
    sampled = np.append(whale_fitness.argmax(), rng.integers(len(whales), size=size - 1))  # line 16
    population, fitness = whales[sampled], whale_fitness[sampled]
    for _ in range(settings.generations):  # line 17
        one, other = rng.integers(size, size=(2, 2, size - elite))  # line 18: tournaments of two
        mothers, fathers = population[np.where(fitness[one] >= fitness[other], one, other)]
        eta = rng.random((size - elite, 1))
        children = eta * mothers + (1 - eta) * fathers  # line 19
        # Line 20. Accuracy is a staircase with a narrow top step, so each child draws its own sigma:
        # some leap to another region, and some feel along the step beside their parents.
        sigma = settings.mutation * SMALLEST_MUTATION ** (rng.random((size - elite, 1)) ** 2)
        children = project(children + sigma * rng.standard_normal(children.shape))
        kept = np.argpartition(-fitness, elite - 1)[:elite]  # line 21
        population = np.vstack([population[kept], children])
        fitness = np.concatenate([fitness[kept], fit(children)])
        yield population, fitness
