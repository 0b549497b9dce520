"""The exact interval of a share of independent counts."""

import scipy

from fedsmear.report.jackknife import Estimate


def exact(count: int, among: int) -> Estimate:
    """A share with its 95% interval, by Clopper and Pearson."""
    if not among:
        return {"value": None, "low": None, "high": None}
    low, high = scipy.stats.binomtest(int(count), int(among)).proportion_ci()
    return {"value": count / among, "low": float(low), "high": float(high)}
