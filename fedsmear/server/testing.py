"""The two passes of a test round: totals, and then the variances of their scores over patients."""

from fedsmear.arrays import Arrays
from fedsmear.protocol.request import Request
from fedsmear.server.federation import Federation


def sums_of_all(federation: Federation, tally: Request, spread: Request) -> Arrays:
    """Both passes over all labs."""
    totals = federation.aggregate(tally)
    return totals | federation.aggregate(spread, totals)


def sums_of_each(federation: Federation, tally: Request, spread: Request) -> dict[str, Arrays | None]:
    """Both passes at each lab that answers alone. If the second fails, the scores stand without intervals."""
    totals = federation.collect(tally)
    variances = federation.collect(spread) if any(totals.values()) else {}
    return {lab: own and {**own, **(variances.get(lab) or {})} for lab, own in totals.items()}
