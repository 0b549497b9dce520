"""The exact interval of a share of independent counts."""

import scipy

from fedsmear.report.jackknife import Estimate


def exact(count: int, among: int) -> Estimate:
    """A share with its 95% interval, by Clopper and Pearson."""
    if not among:
        return {"value": None, "low": None, "high": None}
    low = scipy.special.betaincinv(count, among - count + 1, 0.025) if count else 0
    high = scipy.special.betaincinv(count + 1, among - count, 0.975) if count < among else 1
    return {"value": count / among, "low": float(low), "high": float(high)}
