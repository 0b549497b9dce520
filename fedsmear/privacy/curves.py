"""The Gaussian curve that bounds a study: the one currency in which a patient's studies are added up."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy

from fedsmear.privacy.accounting import Release, gaussian_delta

SLACK_SHARE = 1e-3  # of a study's delta
ORDERS = np.unique(np.concatenate([[1.01, 1.25, 1.5, 1.75, 2.5], np.geomspace(2, 1024, 48).round()]))
QUANTILES = -38 * np.linspace(1, 0, 3000) ** 3  # of a test's rate of false alarms, from about 0 up to a half
LARGEST_MU = 64


@dataclass(frozen=True)
class Curve:
    """A bound at every epsilon: delta is at most that of mu-Gaussian DP (Dong, Roth and Su 2022), plus `slack`."""

    mu: float = math.inf  # where none is known
    slack: float = 0.0

    def then(self, other: "Curve") -> "Curve":
        """The bound on both together."""
        return Curve(math.hypot(self.mu, other.mu), self.slack + other.slack)

    def for_group(self, size: int) -> "Curve":
        """The bound for one person whom a study took for `size` patients.

        A test's power, as a function of its false alarms, is composed with itself. It is concave, so slacks come out.
        """
        if size == 1 or self.mu == math.inf:
            return self
        return Curve(
            size * self.mu,
            sum(float(scipy.special.ndtr(scipy.special.ndtri(self.slack) + step * self.mu)) for step in range(size)),
        )

    def epsilon(self, delta: float) -> float:
        """The least epsilon at this delta."""
        mu, rest = self.mu, delta - self.slack
        if not mu:
            return 0.0
        if rest <= 0 or mu == math.inf:
            return math.inf
        if gaussian_delta(mu, 0) <= rest:
            return 0.0
        return float(
            scipy.optimize.brentq(lambda epsilon: gaussian_delta(mu, epsilon) - rest, 0, mu * (mu + 40), xtol=1e-12)
        )


@cache
def curve_of(releases: tuple[Release, ...], delta: float) -> Curve:
    """The curve of a study with this delta. It is exact where no release is sampled."""
    names = {split for release in releases for split in release.splits}
    splits = [[each for each in releases if split in each.splits] for split in names]
    # Sampling never weakens a release, so this holds in any case.
    unsampled = math.sqrt(max((sum(each.count / each.trusted_noise**2 for each in own) for own in splits), default=0))
    if all(release.sample_rate == 1 for release in releases):
        return Curve(unsampled)
    by_split = [np.sum([_divergences(each) for each in own], axis=0) for own in splits]
    converted = from_renyi(np.max(by_split, axis=0), SLACK_SHARE * delta)
    return converted if converted.mu < unsampled else Curve(unsampled)


def _divergences(release: Release) -> np.ndarray:
    """A release's Rényi divergence at each of `ORDERS`, in either direction (Mironov, Talwar and Zhang 2019)."""
    from opacus.accountants.analysis.rdp import compute_rdp

    return np.asarray(
        compute_rdp(
            q=release.sample_rate, noise_multiplier=release.trusted_noise, steps=release.count, orders=list(ORDERS)
        )
    )


def from_renyi(divergences: np.ndarray, slack: float) -> Curve:
    """A curve that bounds every mechanism with at most these Rényi divergences at `ORDERS`, in both directions.

    A test's verdict is a coin, whose two laws can diverge no more than the mechanism's. So mu suffices if each test
    with more power than the curve allows would diverge more. A step of the grid is judged by its most false alarms
    and its least power, which covers the tests in between. Those with over half false alarms mirror the others.
    """
    orders, most = ORDERS[:, None], ((ORDERS - 1) * divergences)[:, None]
    alarms = np.stack([scipy.special.log_ndtr(QUANTILES), scipy.special.log_ndtr(-QUANTILES)])[:, None]

    def suffices(mu: float) -> bool:
        power = slack + np.append(0, scipy.special.ndtr(QUANTILES[:-1] + mu))
        possible = power < 1
        one, other = np.stack([np.log(power[possible]), np.log1p(-power[possible])])[:, None], alarms[..., possible]
        forth, back = (np.logaddexp(*(orders * p + (1 - orders) * q)) for p, q in ((one, other), (other, one)))
        return bool(np.all((one[0] > other[0]) & (np.maximum(forth, back) > most).any(axis=0)))

    unsafe, safe = 1e-4, float(LARGEST_MU)
    if not suffices(safe):
        return Curve()
    while safe > 1.002 * unsafe:
        middle = math.sqrt(safe * unsafe)
        unsafe, safe = (unsafe, middle) if suffices(middle) else (middle, safe)
    return Curve(safe, slack)
