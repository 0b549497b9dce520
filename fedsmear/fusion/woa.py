"""Whale optimisation: lines 2 to 15 of the fusion paper's Algorithm 1."""

from collections.abc import Callable, Iterator

import numpy as np

from fedsmear.configs.schema import SearchSettings
from fedsmear.fusion.simplex import complete

Objective = Callable[[np.ndarray], np.ndarray]  # weights (candidates, members) to fitness (candidates,)
SPIRAL_SHAPE = 1.0  # the paper's b


def whale_search(
    fit: Objective, members: int, settings: SearchSettings, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the whales and their fitness, at the start and after each iteration.

    A whale's position is all weights but the last, so for a pair it is the paper's w. Each whale draws its
    own r1 and r2, as in Mirjalili and Lewis (2016), and the best one stays where it is.
    """
    count = settings.whales
    whales = rng.dirichlet(np.ones(members), count)  # line 2
    fitness = fit(whales)
    yield whales, fitness
    for t in range(1, settings.woa_iterations + 1):  # line 3
        leader = fitness.argmax()  # line 4
        position = whales[:, :-1]
        best = position[leader]
        a = 2 - 2 * t / settings.woa_iterations  # line 5
        reach = 2 * a * rng.random(position.shape) - a  # A
        pull = 2 * rng.random(position.shape)  # C
        prey = np.where(np.abs(reach) < 1, best, position[rng.integers(count, size=count)])  # lines 7 to 10
        moved = prey - reach * np.abs(pull * prey - position)
        turn = rng.uniform(-1, 1, position.shape)  # line 12: l
        spiral = np.abs(best - moved) * np.exp(SPIRAL_SHAPE * turn) * np.cos(2 * np.pi * turn) + best
        moved = np.where(rng.random((count, 1)) < settings.spiral_probability, spiral, moved)
        whales = np.vstack([whales[leader], complete(moved[1:])])  # line 13
        fitness = fit(whales)
        yield whales, fitness
