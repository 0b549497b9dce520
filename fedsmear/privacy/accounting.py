"""How much noise a study needs, and what epsilon it then has.

Every release is a Gaussian mechanism on contributions of length at most 1. A patient lies in exactly one split,
chosen without looking at data, so releases compose within a split and the study's epsilon is the largest of them.
Shared noise is accounted as that same Gaussian: see `mechanism.py`.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import scipy

SHARED_GRID_BITS = 24  # shared noise is added to whole steps of 6e-8 of one unit's greatest influence


@dataclass(frozen=True)
class Release:
    """`count` noised sums of one kind."""

    name: str
    splits: tuple[str, ...]
    count: int
    share: float  # of its splits' budget, in mu squared
    sample_rate: float = 1.0
    noise_multiplier: float = math.inf  # the standard deviation that each lab adds, over the clipping norm
    meaning: str = ""  # in plain words
    shared_among: int | None = None  # with shared noise, the fewest honest labs whose parts are in any opened sum

    @property
    def trusted_noise(self) -> float:
        """The standard deviation that the guarantee counts on: one lab's own, or the honest labs' parts together."""
        return self.noise_multiplier * math.sqrt(self.shared_among or 1)

    def shared_by(self, labs: int) -> "Release":
        """The same release, with its noise cut into equal parts for so many honest labs."""
        return replace(self, noise_multiplier=self.trusted_noise / math.sqrt(labs), shared_among=labs)

    def stored(self) -> dict[str, Any]:
        """The release under the keys of metrics.json and audit.json."""
        return {name.removesuffix("_multiplier"): value for name, value in vars(self).items() if value is not None}


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The exact delta of a Gaussian mechanism with sensitivity over noise `mu` (Balle and Wang 2018, Theorem 8)."""
    return float(
        scipy.special.ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + scipy.special.log_ndtr(-mu / 2 - epsilon / mu))
    )


def gaussian_mu(epsilon: float, delta: float) -> float:
    """The largest sensitivity over noise at which a Gaussian mechanism has this epsilon and delta."""
    # Shaved, so that rounding in the root finder can only err towards more noise.
    return float(scipy.optimize.brentq(lambda mu: gaussian_delta(mu, epsilon) - delta, 1e-9, 1e3, xtol=1e-14)) * (
        1 - 1e-9
    )


def epsilon_of(releases: Sequence[Release], delta: float) -> float:
    """The releases' epsilon at `delta`: composed within each split, and the largest of those."""
    splits = {split for release in releases for split in release.splits}
    return max(_composed([release for release in releases if split in release.splits], delta) for split in splits)


def _composed(releases: Sequence[Release], delta: float) -> float:
    # Unsampled Gaussian releases are together exactly one Gaussian release (Dong, Roth and Su 2022).
    mu = math.sqrt(sum(release.count / release.trusted_noise**2 for release in releases if release.sample_rate == 1))
    sampled = [(each.trusted_noise, each.sample_rate, each.count) for each in releases if each.sample_rate < 1]
    if not sampled:
        if not mu or gaussian_delta(mu, 0) <= delta:
            return 0.0
        return float(
            scipy.optimize.brentq(lambda epsilon: gaussian_delta(mu, epsilon) - delta, 0, mu * (mu + 20), xtol=1e-12)
        )
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = sampled + ([(1 / mu, 1.0, 1)] if mu else [])
    with warnings.catch_warnings(action="ignore"):  # it takes log(0) for an unsampled release, harmlessly
        return float(accountant.get_epsilon(delta, eps_error=min(0.02, 0.02 * max(mu, 0.05))))


@cache
def with_noise(releases: tuple[Release, ...], epsilon: float, delta: float) -> tuple[Release, ...]:
    """The releases, with the least noise at which they together have this epsilon."""
    mu = gaussian_mu(epsilon, delta)
    unsampled = tuple(
        replace(release, noise_multiplier=math.sqrt(release.count / release.share) / mu) for release in releases
    )

    def scaled(factor: float) -> tuple[Release, ...]:
        return tuple(
            replace(each, noise_multiplier=each.noise_multiplier * factor) if each.sample_rate < 1 else each
            for each in unsampled
        )

    if all(release.sample_rate == 1 for release in releases):
        return unsampled
    # Sampling never weakens a release, so a factor of 1 is safe. Below a noise of 0.5 the accountant is unreliable.
    sampled_splits = {split for release in releases if release.sample_rate < 1 for split in release.splits}
    unsafe, safe = min(1, 0.5 / min(each.noise_multiplier for each in unsampled if each.sample_rate < 1)), 1.0
    while safe > 1.005 * unsafe:
        middle = math.sqrt(safe * unsafe)
        touched = [[each for each in scaled(middle) if split in each.splits] for split in sampled_splits]
        if all(_composed(together, delta) <= epsilon for together in touched):
            safe = middle
        else:
            unsafe = middle
    return scaled(safe)
