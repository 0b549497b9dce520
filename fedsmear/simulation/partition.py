"""Dealing patients to simulated labs. Here a "group" is a patient, or an image where there are no ids."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedsmear import plugins
from fedsmear.errors import UserError


@dataclass(frozen=True)
class Groups:
    """What a partitioner knows of each group."""

    counts: np.ndarray  # images by group and class
    stains: np.ndarray  # mean colour by group
    test: np.ndarray  # chosen before any partition

    @property
    def main_class(self) -> np.ndarray:
        """Each group's commonest class."""
        return self.counts.argmax(axis=1)


Partitioner = Callable[[Groups, int, float, np.random.Generator], np.ndarray]


def iid(groups: Groups, labs: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Gives every lab an equal share of the groups, with the same mix of classes."""
    return _deal(groups, np.zeros_like(groups.main_class), np.full((1, labs), 1 / labs), rng)


def quantity(groups: Groups, labs: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Gives labs shares of different sizes, by one Dirichlet draw."""
    return _deal(groups, np.zeros_like(groups.main_class), rng.dirichlet(np.full(labs, alpha), 1), rng)


def label(groups: Groups, labs: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Each class is spread by its own Dirichlet draw. A patient goes whole, with their main class."""
    return _deal(groups, groups.main_class, rng.dirichlet(np.full(labs, alpha), groups.counts.shape[1]), rng)


def stain(groups: Groups, labs: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """k-means on mean colour, fitted without the test patients so that every lab has some to train on."""
    from sklearn.cluster import KMeans  # it takes a second to load

    fitted = groups.stains[~groups.test]
    if len(np.unique(fitted, axis=0)) < labs:
        raise UserError(f"The images have fewer than {labs} different stains. Lower labs, or use partition=iid.")
    return KMeans(labs, n_init=10, random_state=int(rng.integers(2**31))).fit(fitted).predict(groups.stains)


PARTITIONERS: dict[str, Partitioner] = {"iid": iid, "quantity": quantity, "label": label, "stain": stain}


def partition(name: str, groups: Groups, labs: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Each group's lab, numbered from 0, by a built-in or plugged-in partitioner."""
    lab_of = np.asarray((PARTITIONERS.get(name) or plugins.load("partitioners", name))(groups, labs, alpha, rng))
    if lab_of.shape != groups.test.shape or lab_of.dtype.kind not in "iu" or not np.isin(lab_of, range(labs)).all():
        raise UserError(f"The partitioner {name} must give each group a lab's number, from 0 to {labs - 1}.")
    return lab_of


def _deal(groups: Groups, kind: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Gives each lab its share of each kind of group, among test groups and among the others alike."""
    lab_of = np.empty(len(kind), dtype=int)
    line = np.lexsort((rng.random(len(kind)), groups.main_class))
    for test in (False, True):
        for index, share in enumerate(shares):
            owed = np.zeros(len(share))
            for group in line[(kind[line] == index) & (groups.test[line] == test)]:
                owed += share
                lab_of[group] = owed.argmax()
                owed[lab_of[group]] -= 1
    for lab in range(shares.shape[1]):
        sizes = np.bincount(lab_of[~groups.test], minlength=shares.shape[1])
        if not sizes[lab]:  # a lab may lack a class, but needs something to train on
            lab_of[rng.choice(np.flatnonzero(~groups.test & (lab_of == sizes.argmax())))] = lab
    return lab_of
